"""Infers a call's result from an earlier call that differed only in its fixed sizes.

Inference with symbolic sizes is slow, and a model whose layers all differ would need it for each.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from shardplan.compat.torch_private import OpOverload, example, size_key
from shardplan.trace.traced import Meta

Contiguous = Callable[[Sequence[Any], torch.dtype, bool], Meta]

_KINDS = {"layer_norm", "rms_norm", "linear", "_to_copy", "to", "softmax", "log_softmax"}
"""Like pointwise ops, these only compare sizes, and take their result's from their inputs."""


class _Precedent(NamedTuple):
    dims: list[int]
    """For each of the result's sizes, its place among all of the inputs'."""
    dtype: torch.dtype
    differentiable: bool


class Analogies:
    def __init__(self, contiguous: Contiguous) -> None:
        self._contiguous = contiguous
        self._precedents: dict[Hashable, _Precedent] = {}

    def pattern(self, function: Any, args: dict[str, Any], inputs: list[Meta]) -> Hashable | None:
        """Which of a call's sizes are equal. None if more than that may decide its result."""
        if not isinstance(function, OpOverload) or function.namespace != "aten":
            return None
        is_known = (
            function.overloadpacket.__name__ in _KINDS or torch.Tag.pointwise in function.tags
        )
        if not is_known or not all(map(self._is_contiguous, inputs)):
            return None
        names: dict[int, int] = {0: 0, 1: 1}

        def named(size: Any) -> Hashable:
            return names.setdefault(size, len(names)) if type(size) is int else (size_key(size),)

        tensors = [(m.fake.dtype, m.differentiable, *map(named, m.fake.shape)) for m in inputs]
        normalized = tuple(map(named, args.get("normalized_shape", ())))
        # A symbolic size that equals a fixed one may have been accepted only for that reason.
        if any(example(size) in names for size in _sizes(inputs) if type(size) is not int):
            return None
        return *tensors, normalized

    def result(self, pattern: Hashable, inputs: list[Meta]) -> Meta | None:
        if (found := self._precedents.get(pattern)) is None:
            return None
        sizes = _sizes(inputs)
        return self._contiguous([sizes[dim] for dim in found.dims], *found[1:])

    def note(self, pattern: Hashable, inputs: list[Meta], result: Meta) -> None:
        given, made = (list(map(size_key, _sizes(metas))) for metas in (inputs, [result]))
        if all(size in given for size in made) and self._is_contiguous(result):
            dims = list(map(given.index, made))
            self._precedents[pattern] = _Precedent(dims, result.fake.dtype, result.differentiable)

    def _is_contiguous(self, meta: Meta) -> bool:
        return meta is self._contiguous(meta.fake.shape, meta.fake.dtype, meta.differentiable)


def _sizes(metas: list[Meta]) -> list[Any]:
    return [size for meta in metas for size in meta.fake.shape]
