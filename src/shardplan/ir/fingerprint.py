"""Hashes of a graph, by which a plan recognises its model."""

import hashlib
from collections import defaultdict

from shardplan.ir.graph import Graph


def module_digests(graph: Graph, *, with_gradients: bool = False) -> dict[str, str]:
    """Per module, a hash of the ops that it runs directly. Repeated blocks get equal hashes.

    The first block after frozen weights passes no gradient back to its input, and yet repeats.
    So which tensors need gradients counts only `with_gradients`, as it did in trace version 1.
    """
    texts = defaultdict(list)
    for node in graph.nodes:
        texts[node.module].append(node.op.text if with_gradients else node.op.forward_text)
    return {module: _hash(lines)[:8] for module, lines in texts.items()}


def graph_digest(graph: Graph) -> str:
    """A hash of every op and every connection."""
    tables = (graph.inputs, graph.parameters, graph.buffers)
    labels = {value: name for table in tables for name, value in table.items()}
    lines = []
    for name, node in zip(graph.names, graph.nodes, strict=True):
        labels.update({value: f"{name}.{i}" for i, value in enumerate(node.outputs)})
        lines.append(f"{name}={node.op.text}{[labels.get(value) for value in node.inputs]}")
    lines += [f"{name}<-{labels.get(value)}" for name, value in sorted(graph.updates.items())]
    return _hash(lines)[:16]


def _hash(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()
