"""Takes a call's result from an earlier call that differed only in its fixed sizes.

Torch infers an op on symbolic sizes by running its decomposition in Python. A model whose layers
all differ would pay for that in every layer.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from shardplan.compat.torch_private import OpOverload, example, size_key
from shardplan.ir.graph import Operand
from shardplan.trace.calls import Call, arguments_key
from shardplan.trace.traced import Meta

Contiguous = Callable[[Sequence[Any], torch.dtype, bool], Meta]

_LIKE_POINTWISE = {"layer_norm", "rms_norm", "linear"}
"""They too only compare sizes, and take their result's from their inputs."""


class _Result(NamedTuple):
    dims: list[int]
    """For each of its sizes, the place among all of the inputs' sizes."""
    dtype: torch.dtype
    differentiable: bool


class ShapeCache:
    def __init__(self, contiguous: Contiguous) -> None:
        self._contiguous = contiguous
        self._results: dict[Hashable, _Result] = {}

    def key(self, function: Any, args: dict[str, Any], inputs: list[Meta]) -> Hashable | None:
        """It says which sizes are equal. None if more than that may decide the result."""
        if not _only_compares_sizes(function) or not all(map(self._is_contiguous, inputs)):
            return None
        names = {0: 0, 1: 1}

        def named(size: Any) -> Hashable:
            return names.setdefault(size, len(names)) if type(size) is int else (size_key(size),)

        tensors = [(m.fake.dtype, m.differentiable, *map(named, m.fake.shape)) for m in inputs]
        normalized = tuple(map(named, args.get("normalized_shape", ())))
        # A symbolic size that equals a fixed one may have been accepted only for that reason.
        if any(example(size) in names for size in _sizes(inputs) if type(size) is not int):
            return None
        return function, arguments_key({**args, "normalized_shape": None}), normalized, *tensors

    def result(self, key: Hashable | None, inputs: list[Meta]) -> Meta | None:
        if key not in self._results:
            return None
        (dims, dtype, differentiable), sizes = self._results[key], _sizes(inputs)
        return self._contiguous([sizes[dim] for dim in dims], dtype, differentiable)

    def remember(self, key: Hashable | None, call: Call) -> None:
        """Only a call that makes one new, contiguous tensor is kept."""
        if key is None or call.result != Operand(0) or call.aliases != [None] or call.random:
            return
        [output] = call.outputs
        given, made = (list(map(size_key, _sizes(metas))) for metas in (call.inputs, [output]))
        if all(size in given for size in made) and self._is_contiguous(output):
            dims = list(map(given.index, made))
            self._results[key] = _Result(dims, output.fake.dtype, output.differentiable)

    def _is_contiguous(self, meta: Meta) -> bool:
        return meta is self._contiguous(meta.fake.shape, meta.fake.dtype, meta.differentiable)


def _only_compares_sizes(function: Any) -> bool:
    if not isinstance(function, OpOverload) or function.namespace != "aten":
        return False
    name = function.overloadpacket.__name__
    return name in _LIKE_POINTWISE or torch.Tag.pointwise in function.tags


def _sizes(metas: list[Meta]) -> list[Any]:
    return [size for meta in metas for size in meta.fake.shape]
