"""Sharding rules: an op's dims written as named factors, as einsum writes them.

`... k, n k, n -> ... n` says that `linear` may be split along its leading dims, `n` or `k`. A
factor that an output lacks is summed over, so splitting it leaves that output partial. `(h d)` is
one dim made of two factors, `_` a dim that must stay whole, and `...` any leading dims, which
broadcast from the right. A dim of size 1 is never split.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from shardplan.errors import InputError
from shardplan.ir.graph import Op, TensorType
from shardplan.ir.sizes import Size, product, quotient

Reduction = Literal["sum", "max", "min", "logsumexp"]
Dim = tuple[str, ...]
"""A dim's factors, major to minor. Empty for a dim that must stay whole."""
Term = Sequence[str | Sequence[str]]
"""One tensor's dims: each a factor, a sequence of factors, `_` or `...`."""


class Shard(Protocol):
    """One rank's part of an op, in sizes that are only known when it runs."""

    def is_split(self, factor: str) -> bool: ...

    def size(self, factor: str) -> Size: ...

    def start(self, factor: str) -> Size:
        """Where the part begins. The rule must list the factor as `contiguous`."""

    def cut(self, factor: str) -> tuple[Size, tuple[int, ...]]:
        """The leading atom of a `contiguous` factor, and the axes that split it."""

    def atoms(self, factor: str) -> list[tuple[Size, tuple[int, ...]]]:
        """The whole size of each of its atoms, major to minor, and the axes that split it."""

    def output_shape(self) -> tuple[Size, ...]: ...


Call = tuple[str, Mapping[str, Any]]
"""An op's name and its arguments."""
Rewrite = Callable[[Shard], Call]


@dataclass(frozen=True)
class Rule:
    inputs: tuple[tuple[Dim, ...], ...]
    outputs: tuple[tuple[Dim, ...], ...]
    sizes: Mapping[str, Size] = field(compare=False)
    whole: frozenset[str] = frozenset()
    contiguous: frozenset[str] = frozenset()
    reduction: Reduction = "sum"
    addends: frozenset[int] = frozenset()
    rewrite: Rewrite | None = field(default=None, compare=False)
    heavy: bool = False
    fallback: "tuple[str, Rule] | None" = None
    """A factor, and the rule to use where the mesh's innermost axis does not divide it."""
    exchanged: str | None = None
    """A contiguous factor whose split makes the ranks send each other rows inside the op."""
    senders: str | None = None
    """If given, the `exchanged` factor splits evenly, and only over axes that split this one too,
    as experts and their tokens do."""
    heads: tuple[str, ...] = ()
    queries: str | None = None
    """Attention's factors, between which context parallelism chooses."""

    def on_width(self, width: int) -> "Rule":
        """The rule to use on a mesh whose innermost axis has `width` devices."""
        if self.fallback:
            factor, fallback = self.fallback
            if quotient(self.sizes.get(factor, 1), width) is None:
                return fallback
        return self


def rule(
    op: Op,
    spec: str | tuple[Sequence[Term], Sequence[Term]],
    *,
    sizes: Mapping[str, Size] | None = None,
    whole: Iterable[str] = (),
    contiguous: Iterable[str] = (),
    reduction: Reduction = "sum",
    addends: Iterable[str | int] = (),
    rewrite: Rewrite | None = None,
    heavy: bool = False,
) -> Rule:
    """Describe how `op` may be split.

    Args:
        spec: `"inputs -> outputs"` with one term per tensor, or the two lists of terms. Terms
            beyond the op's tensor inputs are ignored, so a trailing optional tensor needs no care.
        sizes: the sizes of factors that the shapes do not determine.
        whole: factors that may not be split.
        contiguous: factors of which each rank must get one unbroken range.
        reduction: how the partial results of a split, missing factor combine.
        addends: tensors that are added to a sum, as a bias is, by argument name or by position
            among the tensor inputs. One rank adds them.
        rewrite: the call that one rank makes, where that is not the op with the same arguments.
        heavy: whether arithmetic, and not memory traffic, is the op's cost.
    """
    input_terms, output_terms = parse_spec(spec) if isinstance(spec, str) else spec
    if len(input_terms) < len(op.inputs) or len(output_terms) != len(op.outputs):
        raise InputError(
            f"The rule {spec!r} has {len(input_terms)} inputs and {len(output_terms)} outputs, but "
            f"{op.name} has {len(op.inputs)} and {len(op.outputs)}. Give each tensor one term."
        )
    inputs = tuple(_dims(op, *pair) for pair in zip(input_terms, op.inputs, strict=False))
    outputs = tuple(_dims(op, *pair) for pair in zip(output_terms, op.outputs, strict=True))
    if op.name.startswith("aten."):
        unsure = _equal_by_chance(op, [*inputs, *outputs])
        if rewrite:  # It may ask for the size of any factor that has a name.
            unsure = {dim for dim in unsure if dim[0].startswith("...")}
        inputs, outputs = _kept_whole(inputs, unsure), _kept_whole(outputs, unsure)
    known = _factor_sizes(op, [*inputs, *outputs], dict(sizes or {}))
    repeated = {
        factor
        for dims in (*inputs, *outputs)
        for factor in known
        if sum(dim.count(factor) for dim in dims) > 1
    }
    return Rule(
        inputs,
        outputs,
        known,
        frozenset(whole) | repeated | {factor for factor, size in known.items() if size == 0},
        frozenset(contiguous),
        reduction,
        frozenset(_addend_positions(op, addends)),
        rewrite,
        heavy,
    )


def replicated(op: Op) -> Rule:
    """The rule of an op that cannot be split at all."""
    inputs, outputs = ([["_"] * len(t.shape) for t in side] for side in (op.inputs, op.outputs))
    return rule(op, (inputs, outputs))


def with_arguments(op: Op, **changes: Any) -> Call:
    return op.name, {**op.args, **changes}


def parse_spec(spec: str) -> tuple[list[Term], list[Term]]:
    if spec.count("->") != 1:
        raise InputError(f"The rule {spec!r} needs one '->', as in 'm k, k n -> m n'.")

    def term(text: str) -> Term:
        tokens = re.findall(r"\([^)]*\)|\.\.\.|\w+", text)
        return [token[1:-1].split() if token.startswith("(") else token for token in tokens]

    left, right = spec.split("->")
    return [term(text) for text in left.split(",")], [term(text) for text in right.split(",")]


def _addend_positions(op: Op, addends: Iterable[str | int]) -> Iterator[int]:
    for addend in addends:
        if isinstance(addend, int):
            yield addend
        elif addend not in op.args:
            raise InputError(
                f"The rule of {op.name} has the addend {addend!r}, which is none of its arguments "
                f"({', '.join(op.args)}). Give its position among the tensor inputs."
            )
        elif op.is_tensor(addend):
            yield op.args[addend].index


def _dims(op: Op, term: Term, tensor: TensorType) -> tuple[Dim, ...]:
    entries = list(term)
    if "..." in entries:
        at, count = entries.index("..."), len(tensor.shape) - len(entries) + 1
        entries[at : at + 1] = [f"...{count - i}" for i in range(count)]
    if len(entries) != len(tensor.shape):
        raise InputError(
            f"The rule of {op.name} names {len(entries)} dims for a tensor of shape "
            f"{list(tensor.shape)}. Name each dim, or write '...' for the leading ones."
        )
    return tuple(
        () if entry == "_" or size == 1 else (entry,) if isinstance(entry, str) else tuple(entry)
        for entry, size in zip(entries, tensor.shape, strict=True)
    )


def _equal_by_chance(op: Op, terms: list[tuple[Dim, ...]]) -> set[Dim]:
    """The dims that share a factor, although their sizes are written differently.

    Torch has checked that they are equal, as a padded length is to its number of chunks times their
    size. We cannot cut them alike, but the op's other dims can still be split.
    """
    sizes: dict[Dim, set[Size]] = defaultdict(set)
    for term, tensor in zip(terms, (*op.inputs, *op.outputs), strict=True):
        for dim, size in zip(term, tensor.shape, strict=True):
            if dim:
                sizes[dim].add(size)
    merged = {factor for dim in sizes if len(dim) > 1 for factor in dim}
    return {
        dim
        for dim, found in sizes.items()
        if len(found) > 1 and merged.isdisjoint(dim) and not all(isinstance(n, int) for n in found)
    }


def _kept_whole(terms: tuple[tuple[Dim, ...], ...], dims: set[Dim]) -> tuple[tuple[Dim, ...], ...]:
    return tuple(tuple(() if dim in dims else dim for dim in term) for term in terms)


def _factor_sizes(
    op: Op, terms: list[tuple[Dim, ...]], sizes: dict[str, Size]
) -> Mapping[str, Size]:
    tensors = zip(terms, (*op.inputs, *op.outputs), strict=True)
    dims = [pair for term, tensor in tensors for pair in zip(term, tensor.shape, strict=True)]
    dims = sorted((pair for pair in dims if pair[0]), key=lambda pair: len(pair[0]))
    for dim, size in dims * 2:
        unknown = [factor for factor in dim if factor not in sizes]
        rest = quotient(size, product(sizes.get(factor, 1) for factor in dim))
        if len(unknown) == 1 and rest is not None:
            sizes[unknown[0]] = rest
    for dim, size in dims:
        if any(factor not in sizes for factor in dim) or product(map(sizes.get, dim)) != size:  # type: ignore[arg-type]
            raise RuleMismatchError(
                f"The rule of {op.name} gives the factors {' '.join(dim)} to a dim of size {size}, "
                f"which disagrees with their sizes elsewhere ({sizes}). Give that dim its own name."
            )
    return {factor: sizes[factor] for dim, _ in dims for factor in dim}


class RuleMismatchError(InputError):
    """A rule whose factors do not fit the op's shapes."""
