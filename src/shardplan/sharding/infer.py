"""Merges the layouts that an op's inputs have into layouts that it can run with."""

from collections.abc import Sequence

from shardplan.ir.graph import Op
from shardplan.sharding.factored import build_signature
from shardplan.sharding.layout import Atoms, Axes, Mesh, smallest_part
from shardplan.sharding.refine import unify
from shardplan.sharding.rule import Rule
from shardplan.sharding.signature import Signature, Strategy

DimsMapping = Sequence[Axes]


def lone_signature(op: Op, rule: Rule) -> Signature:
    """The signature of an op that has no neighbours to cut its dims finer."""
    shapes = [tensor.shape for tensor in op.inputs + op.outputs]
    undivided = [tuple(() if size == 1 else (size,) for size in shape) for shape in shapes]
    return build_signature(op, rule, [Atoms(dims) for dims in unify(rule, undivided)[0]])


def merge(signature: Signature, given: Sequence[DimsMapping], mesh: Mesh) -> Strategy:
    """Keep as much of each input's layout as the rule allows. An earlier input wins a conflict."""
    splits: dict[int, Axes] = {}
    for mapping, atoms, factors in zip(
        given, signature.input_atoms, signature.inputs, strict=False
    ):
        for dim, axes in enumerate(mapping):
            for count in range(1, len(axes) + 1):
                spread = atoms.spread(dim, axes[:count], mesh) or ()
                pairs = zip(atoms.spans[dim], spread, strict=False)
                wanted = {factors[atom]: over for atom, over in pairs if over}
                splits = _extended(signature, splits, wanted, mesh) or splits
    return signature.strategy(splits)


def _extended(
    signature: Signature, splits: dict[int, Axes], wanted: dict[int | None, Axes], mesh: Mesh
) -> dict[int, Axes] | None:
    """`splits` with `wanted` added, if that undoes nothing and a dims_mapping can express it."""
    result = dict(splits)
    for factor, axes in wanted.items():
        if factor is None:
            return None
        size, before = signature.sizes[factor], splits.get(factor, ())
        if axes[: len(before)] != before:
            return None
        if isinstance(size, int) and not smallest_part(size, mesh, axes):
            return None
        result[factor] = axes
    if not signature.allows(result, mesh):
        return None
    strategy = signature.strategy(result)
    tensors = zip(
        signature.input_atoms + signature.output_atoms,
        strategy.inputs + strategy.outputs,
        strict=True,
    )
    is_plain = all(
        atoms.is_consecutive(dim, layout, mesh)
        for atoms, layout in tensors
        for dim in range(len(atoms.dims))
    )
    return result if is_plain else None
