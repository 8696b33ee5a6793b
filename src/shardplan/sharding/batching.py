"""Whether, and how, a step can be cut into micro-batches without changing its loss.

A loss is a function of sums over the batch. Sums of the inputs alone, such as the number of
labelled tokens, are *counts*: they are taken over the whole step first. If the loss is affine in
the other sums, then scaling each up to the step's rows and averaging the micro-batches' losses by
rows gives the loss of the whole batch exactly.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardplan.ir.graph import Graph, Node, leaves
from shardplan.ir.sizes import BATCH, mentions
from shardplan.sharding.signature import Signature

VALUE_ARGUMENTS = frozenset({"self", "other", "alpha", "value", "fill_value", "s", "min", "max"})
"""Where the batch size is used as a number, it means the rows of the whole step."""
_SHAPE_ARGUMENTS = frozenset({"size", "shape", "sizes"})
_SUMS = ("sum", "dot")
_AFFINE = {"add", "sub", "rsub", "neg", "to", "clone", "sum", "mean", "stack", "cat", "expand"}
_AFFINE |= {"view", "reshape", "squeeze", "unsqueeze", "select", "unbind", "slice", "where"}


@dataclass(frozen=True)
class Batching:
    cross_sample_op: int | None
    """The first node at which samples interact; None if they never do."""
    counts: Mapping[int, bool]
    """Each count, and whether it is a mean."""
    scaled: frozenset[int]
    """The sums to scale from a micro-batch's rows up to the step's."""


def analyse_batching(
    graph: Graph, signatures: Sequence[Signature], *, for_outputs: bool = False
) -> Batching:
    """With `for_outputs`, everything that `forward` returns must come out right, as a loss must."""
    wanted = graph.outputs if for_outputs else [] if graph.loss is None else [graph.loss]
    roots = [*graph.updates.values(), *wanted]
    per_step = set(graph.parameters.values())
    """What cannot be known before the step runs, or needs a gradient."""
    per_step.update(v for v in graph.inputs.values() if graph.types[v].differentiable)
    counts: dict[int, bool] = {}
    sums: set[int] = set()
    tail: set[int] = set()
    obstacles = [graph.producers[v] for v in graph.updates.values() if v in graph.producers]
    for index in graph.ancestors(roots):
        node, signature = graph.nodes[index], signatures[index]
        reduces = signature.batch_factor in signature.summed
        mixes = _mixes_samples(signature) or (reduces and node.op.kind not in (*_SUMS, "mean"))
        known = per_step.isdisjoint(node.inputs) and not node.op.random and not mixes
        if not tail.isdisjoint(node.inputs):
            mixes |= signature.batch_factor is not None or not _is_affine(node, tail)
            tail.update(node.outputs)
        elif reduces and known:
            counts[node.outputs[0]] = node.op.kind == "mean"
        elif reduces:
            tail.update(node.outputs)
            sums.update(node.outputs if node.op.kind in _SUMS else ())
        if reduces or not known:
            per_step.update(node.outputs)
        if mixes:
            obstacles.append(index)
    if not any(
        mentions(size, BATCH) for v in graph.inputs.values() for size in graph.types[v].shape
    ):
        obstacles.append(0)
    if not obstacles:
        return Batching(None, counts, frozenset(sums))
    # The user may still ask for micro-batches. A sum over a count is then weighted as above.
    ratios = [
        node.inputs
        for node in graph.nodes
        if node.op.kind == "div" and len(node.inputs) == 2
        if node.inputs[0] in sums and node.inputs[1] in counts
        if all(len(graph.consumers[value]) == 1 for value in node.inputs)
    ]
    kept = {count: counts[count] for _, count in ratios}
    return Batching(min(obstacles), kept, frozenset(total for total, _ in ratios))


def _mixes_samples(signature: Signature) -> bool:
    tensors = zip(
        signature.inputs + signature.outputs,
        signature.input_atoms + signature.output_atoms,
        strict=True,
    )
    for factors, atoms in tensors:
        for factor, size in zip(factors, atoms.sizes, strict=True):
            if mentions(size, BATCH) and (factor is None or factor != signature.batch_factor):
                return True
    return any(
        mentions(leaf, BATCH)
        for name, argument in signature.op.args.items()
        if name not in VALUE_ARGUMENTS | _SHAPE_ARGUMENTS
        for leaf in leaves(argument)
    )


def _is_affine(node: Node, tail: set[int]) -> bool:
    op = node.op
    varying = [slot for slot, value in enumerate(node.inputs) if value in tail]
    if not all(output.dtype.startswith(("float", "bfloat")) for output in op.outputs):
        return False
    if op.kind == "div":
        return varying == [0] and op.is_tensor("self") and not op.args.get("rounding_mode")
    return len(varying) == 1 if op.kind == "mul" else op.kind in _AFFINE
