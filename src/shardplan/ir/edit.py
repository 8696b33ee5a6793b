"""Rewriting a graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardplan.ir.graph import Graph, Node, Op, TensorType


class Editor:
    """Builds a changed copy of a graph, node by node."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.types = list(graph.types)
        self._nodes: list[Node] = []
        self._renamed: dict[int, int] = {}
        self._ops: dict[object, Op] = {}
        self._module = ""

    def rewrite(self, visit: Callable[[Node], Sequence[int] | None], **changes: Any) -> Graph:
        """`visit` returns the values that replace a node's outputs, or None to keep the node."""
        for node in self.graph.nodes:
            self._module = node.module
            replacements = visit(node)
            if replacements is None:
                inputs = tuple(map(self.current, node.inputs))
                self._nodes.append(node if inputs == node.inputs else replace(node, inputs=inputs))
            else:
                self._renamed.update(zip(node.outputs, replacements, strict=True))
        graph = self.graph
        return without_dead_code(
            replace(
                graph,
                types=self.types,
                nodes=self._nodes,
                loss=None if graph.loss is None else self.current(graph.loss),
                outputs=tuple(map(self.current, graph.outputs)),
                updates={name: self.current(value) for name, value in graph.updates.items()},
                **changes,
            )
        )

    def current(self, value: int) -> int:
        return self._renamed.get(value, value)

    def value(self, kind: TensorType) -> int:
        self.types.append(kind)
        return len(self.types) - 1

    def add(
        self,
        name: str,
        args: Mapping[str, Any],
        inputs: Sequence[int],
        output: TensorType,
        *,
        view: bool = False,
        random: bool = False,
    ) -> int:
        operands = tuple(map(self.current, inputs))
        types = tuple(self.types[value] for value in operands)
        op = Op(name, args, types, (output,), view, random)
        op = self._ops.setdefault((op.text, types, output), op)
        result = self.value(output)
        self._nodes.append(Node(op, operands, (result,), self._module))
        return result


def without_dead_code(graph: Graph) -> Graph:
    roots = [*graph.outputs, *graph.updates.values(), *([] if graph.loss is None else [graph.loss])]
    return replace(graph, nodes=[graph.nodes[index] for index in graph.ancestors(roots)])


def loss_only(graph: Graph) -> Graph:
    """The part of the graph that a training step runs."""
    return without_dead_code(replace(graph, outputs=()))
