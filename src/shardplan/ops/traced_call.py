"""Traces a call of a function on example tensors, and runs the graph on them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.ir.graph import Graph, Op
from shardplan.ir.sizes import BATCH, Symbolic
from shardplan.sharding.kernels.calls import Objects, call
from shardplan.trace.inputs import Inputs
from shardplan.trace.tracer import trace
from shardplan.trace.trees import map_tree, tree_leaves


class ExampleCall(nn.Module):
    """Holds a call's tensors as parameters and buffers, which the tracer stands in for."""

    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        super().__init__()
        self.function, self.arguments = function, arguments
        self.names: dict[int, str] = {}
        for tensor in tree_leaves(arguments, Tensor).values():
            name = self.names.setdefault(id(tensor), f"argument{len(self.names)}")
            if tensor.requires_grad:
                self.register_parameter(name, nn.Parameter(tensor.detach()))
            else:
                self.register_buffer(name, tensor.clone())

    def forward(self) -> list[Tensor]:
        def own(_: str, tensor: Tensor) -> Tensor:
            return getattr(self, self.names[id(tensor)]).to(tensor.dtype)

        args, kwargs = map_tree(self.arguments, Tensor, own)
        return list(tree_leaves(self.function(*args, **kwargs), Tensor).values())


class TracedCall:
    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.model = ExampleCall(function, [list(args), dict(kwargs)])
        traced = trace(self.model, Inputs({}, {BATCH: 2}), loss=lambda *_: torch.zeros(()))
        self.graph, self.objects = traced.graph, traced.objects
        self.sizes: dict[str, Any] = {}
        """The sizes that depend on the data, as far as the graph has run."""
        graph, model = self.graph, self.model
        given = {
            **{value: model.get_parameter(name) for name, value in graph.parameters.items()},
            **{value: model.get_buffer(name) for name, value in graph.buffers.items()},
            **{value: traced.constants[name] for name, value in graph.constants.items()},
        }
        self.values = {v: x.to(getattr(torch, graph.types[v].dtype)) for v, x in given.items()}

    def run(self) -> Iterator[tuple[Op, list[Tensor]]]:
        """Run the graph unsharded into `values`, yielding each op with the inputs it had."""
        wanted = [*self.graph.outputs, *self.graph.updates.values()]
        return run_ops(self.graph, wanted, self.values, self.sizes, self.objects)


def run_ops(
    graph: Graph,
    wanted: Sequence[int],
    values: dict[int, Tensor],
    sizes: dict[str, Any],
    objects: Objects,
) -> Iterator[tuple[Op, list[Tensor]]]:
    """Adds what it computes to `values`, and the sizes that depend on the data to `sizes`."""
    device = next((tensor.device for tensor in values.values()), torch.device("cpu"))
    for index in graph.ancestors(wanted):
        node = graph.nodes[index]
        op, inputs = node.op, [values[value] for value in node.inputs]
        results = call(op.name, op.args, inputs, sizes, device, objects)
        values.update(zip(node.outputs, results, strict=True))
        for kind, result in zip(op.outputs, results, strict=True):
            for size, length in zip(kind.shape, result.shape, strict=False):
                if isinstance(size, Symbolic) and repr(size).isidentifier():
                    sizes.setdefault(repr(size), length)
        yield op, inputs
