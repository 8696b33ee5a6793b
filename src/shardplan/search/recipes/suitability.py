"""Whether a recipe suits the model, and the trainer that is to run it."""

from shardplan.config.model import Recipe
from shardplan.config.target_checks import beyond_target
from shardplan.ir.sizes import Sizes, evaluate, product
from shardplan.program.degrees import lay_out
from shardplan.search.cuts import block_edges
from shardplan.search.problem import Problem
from shardplan.search.recipes.candidates import Candidate
from shardplan.sharding.layout import smallest_part
from shardplan.sharding.signature import Strategy


def why_unsuited(problem: Problem, recipe: Recipe) -> str | None:
    if reason := against_target(problem, recipe):
        return reason
    if recipe.cp == recipe.ep == 1:
        return None
    mesh = tuple(recipe.mesh_shape)
    chosen = dict.fromkeys(Candidate(recipe, mesh, 1).decisions(problem).strategies)
    heavy = [strategy for strategy in chosen if strategy.signature.rule.heavy]
    return _against_experts(recipe, heavy) or _against_context(recipe, heavy, problem.sizes(1))


def against_target(problem: Problem, recipe: Recipe) -> str | None:
    config, shapes = problem.config, problem.architecture
    name, target = config.train.target, config.train.other_trainer
    if target is None:
        return None
    if beyond := beyond_target(name, target, recipe):
        return str(beyond)
    if shapes is None:
        return None
    # Causal context parallelism gives each rank two parts of the sequence, to balance the load.
    parts = (2 * recipe.cp if recipe.cp > 1 else 1) * (recipe.tp if recipe.sequence_parallel else 1)
    trading = recipe.cp if recipe.cp_attention == "all-to-all" else 1
    multiples = {
        "the key heads": (shapes.key_heads, recipe.tp * trading),
        "the MLP's width": (shapes.mlp, recipe.tp),
        "batch.seq_len": (config.batch.seq_len or parts, parts),
    }
    for what, (size, divisor) in multiples.items():
        if size % divisor:
            return (
                f"With this tp and cp, {name} needs {what} ({size}) to be a multiple of {divisor}."
            )
    if (recipe.dp_shard * recipe.cp * recipe.tp) % recipe.ep:
        return f"{name} takes ep from dp_shard x cp x tp. Use a divisor of that."
    if shapes.experts and recipe.tp > 1 and not recipe.sequence_parallel:
        return f"With experts and tp, {name} needs recipe.sequence_parallel = true."
    if recipe.pp > 1 and shapes.tied and not target.ties_across_stages:
        return f"{name} cannot run a model with tied embeddings in pipeline stages. Remove pp."
    if recipe.pp > 1 and len(block_edges(problem.factorings.on((1,)))) - 1 != shapes.layers:
        return f"Some of this model's layers are unlike all others, so {name} gets no pp for it."
    return None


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
