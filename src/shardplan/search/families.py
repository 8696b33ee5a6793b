"""The hand recipes that suit a cluster, a mesh or a config."""

import math
from collections.abc import Iterable, Iterator

from shardplan.config.model import Recipe
from shardplan.config.values import MAX_MESH_AXES
from shardplan.errors import InputError
from shardplan.ir.sizes import Sizes, evaluate, product
from shardplan.search.problem import Problem, divisors
from shardplan.search.recipes import Roles, recipe_decisions
from shardplan.sharding.layout import Mesh, group_size, real_axes, smallest_part
from shardplan.sharding.registry import has_trait
from shardplan.sharding.signature import Strategy

_LONG_SEQUENCE = 16_384


def families(problem: Problem) -> dict[str, list[Roles]]:
    """Per baseline, the degrees to try."""
    cluster = problem.config.cluster
    devices, node = cluster.devices, cluster.devices_per_node
    widths = [n for n in divisors(devices) if n > 1 and (node % n == 0 or n == 2 * node)]
    # Past two nodes, tensor parallelism is a last resort for a batch smaller than the cluster.
    widths += [
        n for n in divisors(devices) if problem.config.batch.global_size % (devices // n) == 0
    ][:1]
    groups = [
        n for n in divisors(devices) if 1 < n < devices and (n % node == 0 or devices <= node)
    ]
    widths = [n for n in dict.fromkeys(widths) if n > 1]
    recipes: dict[str, list[dict[str, int]]] = {
        "DDP": [{"dp_replicate": devices, "zero_stage": 1}],
        "ZeRO-1": [{"zero_stage": 1}],
        "FSDP": [{}],
        "HSDP": [{"dp_replicate": devices // n} for n in groups],
        "FSDP x TP": [{"tp": n} for n in widths],
        "FSDP x TP + SP": [{"tp": n, "sequence_parallel": True} for n in widths],
        **_with_context(problem),
        **_with_experts(problem),
    }
    return {name: list(_suitable(problem, options)) for name, options in recipes.items()}


def _with_context(problem: Problem) -> dict[str, list[dict[str, int]]]:
    """Context parallelism can win only where a sample is long, and costs planning time."""
    config = problem.config
    devices, node = config.cluster.devices, config.cluster.devices_per_node
    needed = devices // math.gcd(devices, config.batch.global_size)
    if (config.batch.seq_len or 0) < _LONG_SEQUENCE:
        return {}
    sharing = [n for n in divisors(devices) if n > 1 and n % needed == 0][:2]
    return {
        "FSDP x CP": [{"cp": n} for n in sharing],
        "FSDP x CP x TP + SP": [
            {"cp": n // tp, "tp": tp, "sequence_parallel": True}
            for n in sharing
            for tp in divisors(math.gcd(n, node))[1:]
            if tp < n
        ],
    }


def _with_experts(problem: Problem) -> dict[str, list[dict[str, int]]]:
    cluster = problem.config.cluster
    layers = {node.op for node in problem.graph.nodes if has_trait(node.op, "experts")}
    most = math.gcd(cluster.devices, *(evaluate(op.shape("up")[0], {}) for op in layers))
    if not layers or most == 1:
        return {}
    inside = math.gcd(most, cluster.devices_per_node)
    sizes = [n for n in dict.fromkeys([inside, most]) if n > 1]
    return {
        "FSDP x EP": [{"ep": n} for n in sizes],
        "FSDP x TP + SP x EP": [
            {"ep": n, "tp": inside, "sequence_parallel": True} for n in sizes if inside > 1
        ],
    }


def _suitable(problem: Problem, options: Iterable[dict[str, int]]) -> Iterator[Roles]:
    """Each recipe that suits the model, with `dp_shard` over the ranks that are left."""
    for option in options:
        taken = math.prod(option.get(name, 1) for name in ("dp_replicate", "cp", "tp"))
        shard = problem.config.cluster.devices // taken
        recipe = Recipe.model_validate({**option, "dp_shard": shard})
        if len(recipe.axes) <= MAX_MESH_AXES and not _unsuited(problem, recipe):
            yield Roles.of(recipe)


def recipes_on(mesh: Mesh) -> Iterator[Roles]:
    """The recipes that can be laid on a given mesh."""
    axes = real_axes(mesh)
    for tensor_axis in (None, *axes[-1:]):
        data = tuple(axis for axis in axes if axis != tensor_axis)
        for first in range(len(data) + 1):
            for stage in (3, 1) if data[first:] else (1,):
                for sequence in (False, True) if tensor_axis is not None else (False,):
                    yield Roles(mesh, data[first:], tensor_axis, sequence, stage)


def configured(problem: Problem) -> Roles:
    recipe = problem.config.recipe
    assert recipe is not None
    if reason := _unsuited(problem, recipe):
        raise InputError(reason)
    return Roles.of(recipe)


def _unsuited(problem: Problem, recipe: Recipe) -> str | None:
    """Why a recipe's context or expert parallelism does not suit the model, if it does not."""
    if recipe.cp == recipe.ep == 1:
        return None
    roles = Roles.of(recipe)
    factored, cost_model = problem.factorings.on(roles.mesh), problem.cost_model(roles.mesh, 1)
    chosen = dict.fromkeys(recipe_decisions(factored, roles, 1, cost_model).strategies)
    heavy = [strategy for strategy in chosen if strategy.signature.rule.heavy]
    return _expert_obstacle(recipe, heavy) or _context_obstacle(recipe, heavy, cost_model.sizes)


def _expert_obstacle(recipe: Recipe, heavy: list[Strategy]) -> str | None:
    layers = [strategy for strategy in heavy if strategy.signature.rule.senders]
    if recipe.ep > 1 and not layers:
        return (
            f"recipe.ep = {recipe.ep}, but this model has no experts that tokens can be sent to; "
            "those are the layers that use transformers' experts interface. Remove ep."
        )
    for layer in layers:
        if layer.exchange_axes != Roles.of(recipe).expert_axes:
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


def _context_obstacle(recipe: Recipe, heavy: list[Strategy], sizes: Sizes) -> str | None:
    if recipe.cp == 1:
        return None
    roles, signatures = Roles.of(recipe), [strategy.signature for strategy in heavy]
    lengths = [evaluate(s.sizes[factor], sizes) for s in signatures for factor in s.length_factors]
    if not lengths:
        return (
            f"recipe.cp = {recipe.cp}, but this model has no sequence of varying length to split. "
            "Remove cp."
        )
    if not smallest_part(min(lengths), roles.mesh, roles.context_axes):
        return (
            f"recipe.cp = {recipe.cp} would leave a rank none of the {min(lengths)} positions of "
            "the sequence. Use a smaller cp."
        )
    for strategy in heavy if recipe.cp_attention == "all-to-all" else ():
        rule = strategy.signature.rule
        if rule.queries and not set(roles.context_axes) <= set(strategy.axes):
            heads = product(rule.sizes[name] for name in rule.heads)
            return (
                f'recipe.cp_attention = "all-to-all" cannot share {heads} attention heads evenly '
                f'among cp = {recipe.cp} x tp = {recipe.tp} ranks. Use "gather", or a smaller cp.'
            )
    return None


def degrees(roles: Roles) -> list[str]:
    """As a `[recipe]` would give them."""
    mesh = roles.mesh
    shard = group_size(mesh, [axis for axis in roles.shard_axes if axis in roles.data_axes])
    named = {
        "dp_replicate": group_size(mesh, roles.data_axes) // shard,
        "dp_shard": shard,
        "cp": group_size(mesh, roles.context_axes),
        "tp": 1 if roles.tensor_axis is None else mesh[roles.tensor_axis],
        "ep": group_size(mesh, roles.expert_axes),
    }
    return [f"{name}={degree}" for name, degree in named.items() if degree > 1]
