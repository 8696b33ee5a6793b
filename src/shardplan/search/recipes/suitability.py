"""Whether a recipe's context and expert parallelism suit the model."""

from shardplan.config.model import Recipe
from shardplan.ir.sizes import Sizes, evaluate, product
from shardplan.program.degrees import lay_out
from shardplan.search.problem import Problem
from shardplan.search.recipes.candidates import Candidate
from shardplan.sharding.layout import smallest_part
from shardplan.sharding.signature import Strategy


def why_unsuited(problem: Problem, recipe: Recipe) -> str | None:
    if recipe.cp == recipe.ep == 1:
        return None
    mesh = tuple(recipe.mesh_shape)
    chosen = dict.fromkeys(Candidate(recipe, mesh, 1).decisions(problem).strategies)
    heavy = [strategy for strategy in chosen if strategy.signature.rule.heavy]
    return _against_experts(recipe, heavy) or _against_context(recipe, heavy, problem.sizes(1))


def _against_experts(recipe: Recipe, heavy: list[Strategy]) -> str | None:
    layers = [strategy for strategy in heavy if strategy.signature.rule.senders]
    if recipe.ep > 1 and not layers:
        return (
            f"recipe.ep = {recipe.ep}, but this model has no experts that tokens can be sent to; "
            "those are the layers that use transformers' experts interface. Remove ep."
        )
    for layer in layers:
        if layer.exchange_axes != lay_out(recipe, tuple(recipe.mesh_shape)).expert:
            count = evaluate(layer.signature.op.shape("up")[0], {})
            if count % recipe.ep:
                return (
                    f"recipe.ep = {recipe.ep} does not divide the model's {count} experts. Use a "
                    "divisor."
                )
            return (
                f"recipe.ep = {recipe.ep} takes ranks that cannot share out the tokens that reach "
                "this model's experts. Use a smaller ep."
            )
    return None


def _against_context(recipe: Recipe, heavy: list[Strategy], sizes: Sizes) -> str | None:
    if recipe.cp == 1:
        return None
    mesh = tuple(recipe.mesh_shape)
    context_axes, signatures = (
        lay_out(recipe, mesh).context,
        [strategy.signature for strategy in heavy],
    )
    lengths = [evaluate(s.sizes[factor], sizes) for s in signatures for factor in s.length_factors]
    if not lengths:
        return (
            f"recipe.cp = {recipe.cp}, but this model has no sequence of varying length to split. "
            "Remove cp."
        )
    if not smallest_part(min(lengths), mesh, context_axes):
        return (
            f"recipe.cp = {recipe.cp} would leave a rank none of the {min(lengths)} positions of "
            "the sequence. Use a smaller cp."
        )
    for strategy in heavy:
        rule = strategy.signature.rule
        is_whole = rule.queries and not set(context_axes) <= set(strategy.axes)
        if is_whole and recipe.cp_attention == "all-to-all":
            heads = product(rule.sizes[name] for name in rule.heads)
            return (
                f'recipe.cp_attention = "all-to-all" cannot share {heads} attention heads evenly '
                f'among cp = {recipe.cp} x tp = {recipe.tp} ranks. Use "gather", or a smaller cp.'
            )
    return None
