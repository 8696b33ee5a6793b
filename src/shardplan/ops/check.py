"""Tests rules by running them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.errors import InputError
from shardplan.ops.compare import MESHES, Comparison
from shardplan.ops.traced_call import TracedCall
from shardplan.sharding.layout import Mesh
from shardplan.sharding.registry import rule_for
from shardplan.trace.trees import map_tree, tree_leaves


def check_rule(
    function: Callable[..., Any], *example_args: Any, meshes: Sequence[Mesh] = MESHES
) -> dict[str, int]:
    """Run every strategy of every op in `function(*example_args)` on shards, in this process, and
    compare outputs and gradients with the unsharded op's.

    Every floating-point tensor among the arguments is given a gradient, unless some of them
    already require one.

    Returns:
        For each op, how many ways of splitting it were compared.

    Raises:
        WrongRuleError: a strategy gives another result.
        InputError: an op has no rule, or the examples are too small to split it.
    """
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        function = function.apply
    compared: Counter[str] = Counter()
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        traced = TracedCall(function, _with_gradients(example_args), {})
        for op, tensors in traced.run():
            if rule_for(op) is None:
                raise InputError(f"{op.name} has no rule to check. Give it one with register_rule.")
            comparison = Comparison(op, tensors, traced.sizes, traced.objects)
            for strategy, mesh in comparison.strategies(meshes):
                comparison.check(strategy, mesh)
                compared[op.name] += bool(strategy.axes)
    if not compared.total():
        raise InputError(
            "Nothing could be split, so nothing was checked. Give examples of size 3 or more in "
            "each dim that the rule names."
        )
    return dict(compared)


def _with_gradients(args: Sequence[Any]) -> list[Any]:
    if any(tensor.requires_grad for tensor in tree_leaves(list(args), Tensor).values()):
        return list(args)
    return map_tree(
        list(args), Tensor, lambda _, x: x.detach().requires_grad_(x.is_floating_point())
    )
