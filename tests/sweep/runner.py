"""Checks one sample: the traced graph against eager, then each op's strategies."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardplan.compat.torch_private import schema
from shardplan.errors import TraceError
from shardplan.ir.graph import Op, Operand, TensorType, map_arguments
from shardplan.ir.sizes import BATCH, Sizes
from shardplan.ops.compare import (
    MESHES,
    Comparison,
    WrongRuleError,
    difference,
    gradients,
    magnitude,
    tolerance_for,
)
from shardplan.ops.traced_call import TracedCall, run_ops
from shardplan.program.chunking import chunked
from shardplan.sharding.kernels.calls import Objects, tensors_in
from shardplan.sharding.registry import BUILT_IN, rule_for, rule_names
from shardplan.sharding.signature import Strategy
from shardplan.trace.discovery import MakeBatch, discover_inputs
from shardplan.trace.inputs import dtype_name
from shardplan.trace.tracer import trace
from shardplan.trace.trees import tree_leaves

_WEIGHTS = {"_grouped_mm": "mat2", "_weight_norm": "v", "experts": "up"}
_CHANNELS = ("c", "g", "kv", "group")


class Sample(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class Sweep:
    counts: Counter[str] = field(default_factory=Counter)
    split_with_gradients: set[str] = field(default_factory=set)
    """The cases in which a split op's outputs and gradients were compared."""
    rules_run: set[str] = field(default_factory=set)
    without_rule: dict[str, str] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    mismatches: list[str] = field(default_factory=list)

    def add(self, name: str, samples: Iterable[Sample]) -> None:
        torch.manual_seed(0)
        seen: set[str] = set()
        for sample in samples:
            try:
                traced = TracedCall(*sample)
            except TraceError as error:
                self.refused[name] = str(error).splitlines()[0]
                self.counts["samples refused"] += 1
                continue
            self.counts["samples"] += 1
            self._check(name, traced, seen)

    def add_untraced(self, operator: Any, *args: Any, **kwargs: Any) -> None:
        """Check an op's rule as `infer_sharding` meets it, where a trace would hold other ops."""
        tensors: list[Tensor] = []

        def numbered(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            tensors.append(leaf)
            return Operand(len(tensors) - 1)

        declared = schema(operator).arguments
        given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
        bound = {
            a.name: map_arguments(given.get(a.name, a.default_value), numbered) for a in declared
        }
        inputs, outputs = (
            tuple(TensorType(tuple(x.shape), dtype_name(x.dtype), x.requires_grad) for x in side)
            for side in (tensors, tensors_in(operator(*args, **kwargs)))
        )
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        op = Op(str(operator), bound, inputs, outputs, random=is_random)
        self._check_strategies(Comparison(op, tensors, {}, {}))

    def add_model(
        self, model: nn.Module, make_batch: MakeBatch, seq_len: int | None, loss_chunks: int = 1
    ) -> None:
        """Check a graph with symbolic sizes, on another batch size than it was traced with."""
        traced = trace(model, discover_inputs(make_batch, 4, seq_len))
        graph = chunked(traced.graph, loss_chunks) if loss_chunks > 1 else traced.graph
        batch = tree_leaves(make_batch(5, seq_len), Tensor)
        values = {
            **{value: batch[name] for name, value in graph.inputs.items()},
            **{value: model.get_parameter(name) for name, value in graph.parameters.items()},
            **{value: model.get_buffer(name) for name, value in graph.buffers.items()},
            **{value: traced.constants[name] for name, value in graph.constants.items()},
        }
        sizes = {**traced.inputs.sizes, BATCH: 5}
        steps = list(run_ops(graph, [graph.loss], values, sizes, traced.objects))
        self._check_ops(type(model).__name__, steps, sizes, traced.objects, set())

    def _check(self, name: str, traced: TracedCall, seen: set[str]) -> None:
        steps = list(traced.run())
        was_split = self._check_ops(name, steps, traced.sizes, traced.objects, seen)
        if was_split and all(rule_for(op) for op, _ in steps):
            self.split_with_gradients.add(name)
        # Eager leaves an `empty` tensor uninitialised.
        if not any(op.random for op, _ in steps) and "empty" not in name:
            self.counts["graphs compared with eager"] += 1
            if problem := _against_eager(traced):
                self.mismatches.append(f"{name}: in {[op.text for op, _ in steps]}, {problem}")

    def _check_ops(
        self,
        name: str,
        steps: list[tuple[Op, list[Tensor]]],
        sizes: Sizes,
        objects: Objects,
        seen: set[str],
    ) -> bool:
        """Returns whether the outputs and gradients of some split op were compared."""
        compared = False
        for op, tensors in steps:
            if rule_for(op) is None:
                self.without_rule[op.name] = name
            elif op.text not in seen:
                seen.add(op.text)
                comparison = Comparison(op, tensors, sizes, objects)
                was_split = self._check_strategies(comparison)
                has_gradient = any(output.requires_grad for output in comparison.outputs)
                compared |= was_split and has_gradient and not comparison.is_random
        return compared

    def _check_strategies(self, comparison: Comparison) -> bool:
        self.rules_run.add(next(name for name in rule_names(comparison.op) if name in BUILT_IN))
        was_split = False
        try:
            for strategy, mesh in comparison.strategies(MESHES):
                comparison.check(strategy, mesh)
                was_split |= bool(strategy.axes)
                self.counts["strategies"] += bool(strategy.axes)
                if mesh == MESHES[0] and strategy.axes and _may_be_empty(comparison.op, strategy):
                    comparison.check(strategy, mesh, empty_shards=True)
                    self.counts["strategies with empty shards"] += 1
        except WrongRuleError as error:
            self.mismatches.append(str(error))
        return was_split


def _may_be_empty(op: Op, strategy: Strategy) -> bool:
    """Whether the split factor could be a batch or a sequence, and not a count of channels."""
    weight = op.args.get(_WEIGHTS.get(op.kind, "weight"))
    if isinstance(weight, Operand) and strategy.inputs[weight.index].axes:
        return False
    # torch 2.11's CPU attention crashes on no heads, which no plan gives a rank.
    heads = ("heads", "kv", "group", "h") if torch.__version__ < "2.12" else ()
    is_attention = op.kind == "scaled_dot_product_attention"
    return not any(map(strategy.is_split, (*_CHANNELS, *heads * is_attention)))


def _against_eager(traced: TracedCall) -> str | None:
    graph, model = traced.graph, traced.model
    outputs = [traced.values[value] for value in graph.outputs]
    buffers = {name: traced.values[graph.updates.get(name, v)] for name, v in graph.buffers.items()}
    buffers = {name: tensor.clone() for name, tensor in buffers.items()}
    parameters = list(model.parameters())
    weights = [torch.randn_like(x) if x.requires_grad else None for x in outputs]
    got = {"output": outputs, "gradient": gradients(outputs, weights, parameters)}
    eager = model()
    wanted = {"output": eager, "gradient": gradients(eager, weights, parameters)}
    got["buffer"] = [x.to(model.get_buffer(name).dtype) for name, x in buffers.items()]
    wanted["buffer"] = [model.get_buffer(name) for name in buffers]
    tolerance = tolerance_for([*tree_leaves(model.arguments, Tensor).values(), *eager])
    for role, tensors in wanted.items():
        for number, pair in enumerate(zip(got[role], tensors, strict=True)):
            if problem := difference(*pair, tolerance, magnitude(tensors)):
                return f"{role} {number} {problem}"
    return None
