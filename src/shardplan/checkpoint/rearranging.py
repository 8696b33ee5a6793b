"""Records how some tensors are joined, split or transposed into others, and repeats that lazily.

transformers keeps a layer's experts in one tensor and saves them as many. Run once on meta tensors,
its conversions leave recipes. From those a rank reads only the experts that it holds, and an export
writes the saved names with no model code.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.checkpoint.lazy import LazyTensor, Part, part_shape, whole_part, with_span
from shardplan.compat.torch_private import TorchDispatchMode

Recipe = dict[str, Any]
"""JSON with an `op` and the result's `shape`. A "source" has a `name`; the ops "cat", "narrow",
"permute" and "reshape" have recipes as `inputs`."""

_COPIES = ("alias", "clone", "detach")
_RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze")


def record(
    convert: Callable[[dict[str, Tensor]], Mapping[str, Tensor]], sources: Mapping[str, Any]
) -> dict[str, Recipe] | None:
    """The recipe of each result of `convert`, or None if it does more than move values about.

    Only the `shape` and `dtype` of the sources are used.
    """
    recorder = _Recorder()
    metas = {}
    for name, source in sources.items():
        metas[name] = torch.empty(source.shape, dtype=source.dtype, device="meta")
        recorder.note(metas[name], as_it_is(name, source.shape))
    try:
        with torch.no_grad(), recorder:
            results = convert(metas)
        return {name: recorder.recipe_of(tensor) for name, tensor in results.items()}
    except Exception:
        # It computes, or needs values. If it is simply broken, a run on real tensors will say so.
        return None


def as_it_is(name: str, shape: Sequence[int]) -> Recipe:
    return {"op": "source", "name": name, "shape": list(shape)}


def source_names(recipe: Recipe) -> list[str]:
    if recipe["op"] == "source":
        return [recipe["name"]]
    return [name for each in recipe["inputs"] for name in source_names(each)]


def permuted(source: LazyTensor, dims: list[int]) -> LazyTensor:
    return Rearranged(_permute(as_it_is("", source.shape), dims), {"": source})


def reshaped(source: LazyTensor, shape: list[int]) -> LazyTensor:
    return Rearranged(_reshape(as_it_is("", source.shape), shape), {"": source})


class Rearranged(LazyTensor):
    def __init__(self, recipe: Recipe, sources: Mapping[str, LazyTensor]) -> None:
        self._recipe, self._sources = recipe, sources
        self.shape = tuple(recipe["shape"])
        self.dtype = sources[source_names(recipe)[0]].dtype

    def read_into(self, target: Tensor, part: Part) -> None:
        self._read(self._recipe, target, part)

    def _read(self, recipe: Recipe, target: Tensor, part: Part) -> None:
        if not target.numel():
            return
        match recipe:
            case {"op": "source", "name": name}:
                self._sources[name].read_into(target, part)
            case {"op": "narrow", "inputs": [inner], "dim": dim, "start": offset}:
                start, stop = offset + part[dim].start, offset + part[dim].stop
                self._read(inner, target, with_span(part, dim, start, stop))
            case {"op": "permute", "inputs": [inner], "dims": dims}:
                inverse = [dims.index(dim) for dim in range(len(dims))]
                self._read(inner, target.permute(inverse), tuple(part[dim] for dim in inverse))
            case {"op": "cat", "inputs": pieces, "dim": dim}:
                self._read_pieces(pieces, dim, target, part)
            case {"op": "reshape", "inputs": [inner], "shape": shape}:
                self._read_reshaped(inner, shape, target, part)
            case _:
                raise ValueError(f"there is no way to rearrange a tensor by {recipe['op']!r}")

    def _read_pieces(self, pieces: list[Recipe], dim: int, target: Tensor, part: Part) -> None:
        offset = 0
        for piece in pieces:
            start = max(part[dim].start, offset)
            stop = min(part[dim].stop, offset + piece["shape"][dim])
            if start < stop:
                overlap = target.narrow(dim, start - part[dim].start, stop - start)
                self._read(piece, overlap, with_span(part, dim, start - offset, stop - offset))
            offset += piece["shape"][dim]

    def _read_reshaped(self, inner: Recipe, shape: list[int], target: Tensor, part: Part) -> None:
        inner_shape = inner["shape"]
        if _without_ones(inner_shape) == _without_ones(shape):
            spans = (span for span, size in zip(part, shape, strict=True) if size != 1)
            inner_part = tuple(slice(0, 1) if size == 1 else next(spans) for size in inner_shape)
            self._read(inner, target.view(part_shape(inner_part)), inner_part)
            return
        # Read the inner tensor's rows that hold the elements of the wanted rows.
        row, inner_row = math.prod(shape[1:]), math.prod(inner_shape[1:])
        start, stop = part[0].start * row, part[0].stop * row
        first, last = start // inner_row, math.ceil(stop / inner_row)
        rows = torch.empty(last - first, *inner_shape[1:], dtype=target.dtype, device="cpu")
        self._read(inner, rows, with_span(whole_part(inner_shape), 0, first, last))
        elements = rows.view(-1)[start - first * inner_row : stop - first * inner_row]
        target.copy_(elements.view(-1, *shape[1:])[(slice(None), *part[1:])])


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        # It holds the tensors too, so that no id is used twice.
        self._known: dict[int, tuple[Tensor, Recipe]] = {}

    def note(self, tensor: Tensor, recipe: Recipe) -> None:
        self._known[id(tensor)] = tensor, recipe

    def recipe_of(self, tensor: Tensor) -> Recipe:
        return self._known[id(tensor)][1]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        results = [result] if isinstance(result, Tensor) else result
        recipes = self._recipes(func.overloadpacket.__name__, args, results)
        for tensor, recipe in zip(results, recipes, strict=True):
            self.note(tensor, recipe)
        return result

    def _recipes(self, op: str, args: Sequence[Any], results: Sequence[Tensor]) -> list[Recipe]:
        shape = list(results[0].shape)
        if op in ("cat", "stack"):
            dim = _argument(args, 1, 0) % len(shape)
            pieces = [self.recipe_of(tensor) for tensor in args[0]]
            if op == "stack":
                pieces = [_reshape(each, [*shape[:dim], 1, *shape[dim + 1 :]]) for each in pieces]
            return [{"op": "cat", "shape": shape, "dim": dim, "inputs": pieces}]
        inner, rank = self.recipe_of(args[0]), args[0].dim()
        if op in _COPIES:
            return [inner]
        if op in _RESHAPES and results[0].dtype == args[0].dtype:
            return [_reshape(inner, shape)]
        if op == "permute":
            return [_permute(inner, [dim % rank for dim in args[1]])]
        if op in ("t", "transpose"):
            dims, first, second = list(range(rank)), _argument(args, 1, 0), _argument(args, 2, -1)
            dims[first], dims[second] = dims[second], dims[first]
            return [_permute(inner, dims)]
        if op == "slice" and _argument(args, 4, 1) == 1:
            dim = _argument(args, 1, 0) % rank
            start = slice(_argument(args, 2, 0), None).indices(args[0].shape[dim])[0]
            return [_narrow(inner, dim, start, shape[dim])]
        if op in ("split", "split_with_sizes"):
            dim, start, pieces = _argument(args, 2, 0) % rank, 0, []
            for tensor in results:
                pieces.append(_narrow(inner, dim, start, tensor.shape[dim]))
                start += tensor.shape[dim]
            return pieces
        if op == "select":
            dim = args[1] % rank
            return [_reshape(_narrow(inner, dim, args[2] % args[0].shape[dim], 1), shape)]
        if op == "unbind":
            dim = _argument(args, 1, 0) % rank
            return [_reshape(_narrow(inner, dim, index, 1), shape) for index in range(len(results))]
        raise NotImplementedError(op)


def _argument(args: Sequence[Any], position: int, default: int) -> int:
    """The dispatcher leaves out trailing arguments that have their default."""
    return args[position] if position < len(args) else default


def _without_ones(shape: list[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _reshape(inner: Recipe, shape: list[int]) -> Recipe:
    return {"op": "reshape", "shape": shape, "inputs": [inner]}


def _permute(inner: Recipe, dims: list[int]) -> Recipe:
    shape = [inner["shape"][dim] for dim in dims]
    return {"op": "permute", "shape": shape, "dims": dims, "inputs": [inner]}


def _narrow(inner: Recipe, dim: int, start: int, length: int) -> Recipe:
    shape = [*inner["shape"][:dim], length, *inner["shape"][dim + 1 :]]
    return {"op": "narrow", "shape": shape, "dim": dim, "start": start, "inputs": [inner]}
