"""What a model's `forward` is called with: tensors of symbolic shape, and constants."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardplan.errors import InputError
from shardplan.graph.sizes import BATCH, SEQUENCE
from shardplan.trace.trees import map_tree, tree_leaves

MakeBatch = Callable[[int, int | None], dict[str, Any]]
"""Makes `forward`'s keyword arguments for a batch size and a sequence length."""


@dataclass(frozen=True)
class Placeholder:
    dtype: torch.dtype
    shape: tuple[int | str, ...]

    @property
    def is_batched(self) -> bool:
        return self.shape[:1] == (BATCH,)

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Inputs:
    arguments: dict[str, Any]
    """`forward`'s keyword arguments, with a `Placeholder` for each tensor."""
    sizes: dict[str, int]
    """The largest value of each symbol."""

    @property
    def tensors(self) -> dict[str, Placeholder]:
        return tree_leaves(self.arguments, Placeholder)

    @property
    def batched(self) -> list[str]:
        return [name for name, tensor in self.tensors.items() if tensor.is_batched]

    def to_json(self) -> dict[str, Any]:
        def described(_: str, tensor: Placeholder) -> dict[str, Any]:
            return {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}

        try:
            return json.loads(json.dumps(map_tree(self.arguments, Placeholder, described)))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"model.inputs returned something that a plan cannot record ({error}). Return "
                "tensors, numbers, strings and None, alone or in lists and dicts."
            ) from None

    @staticmethod
    def from_json(arguments: Mapping[str, Any], sizes: Mapping[str, int]) -> "Inputs":
        def revived(item: Any) -> Any:
            if isinstance(item, dict) and item.keys() == {"dtype", "shape"}:
                dtype = getattr(torch, str(item["dtype"]), None)
                if not isinstance(dtype, torch.dtype):
                    raise InputError(f"The plan's graph.inputs has no valid dtype in {item}.")
                return Placeholder(dtype, tuple(item["shape"]))
            if isinstance(item, dict):
                return {key: revived(value) for key, value in item.items()}
            return [revived(value) for value in item] if isinstance(item, list) else item

        return Inputs({key: revived(value) for key, value in arguments.items()}, dict(sizes))


def discover_inputs(
    make: MakeBatch, rows: int, seq_len: int | None, own_length: Collection[str] = ()
) -> Inputs:
    """Find which dims follow the batch and the sequence, by making batches of several sizes.

    The inputs in `own_length` get a symbol of their own, even if they are as long as the others.
    """
    sample = make(2, seq_len)
    tensors, more_rows = tree_leaves(sample, Tensor), tree_leaves(make(3, seq_len), Tensor)
    other_length, resized = _at_another_length(make, seq_len) or (None, tensors)
    ranks = [{path: t.dim() for path, t in made.items()} for made in (tensors, more_rows, resized)]
    if ranks[0] != ranks[1] or ranks[0] != ranks[2]:
        raise InputError("model.inputs must return the same tensors, of the same ranks, each time.")
    names: dict[tuple[int, int, bool], str] = {}
    sizes = {BATCH: rows}

    def length_name(key: tuple[int, int, bool]) -> str:
        if key == (seq_len, other_length, False):
            return SEQUENCE
        return names.setdefault(key, f"{SEQUENCE}{len(names) + 2}")

    def placeholder(path: str, tensor: Tensor) -> Placeholder:
        shape: list[int | str] = []
        others = more_rows[path].shape, resized[path].shape
        for dim, (size, with_rows, at_length) in enumerate(zip(tensor.shape, *others, strict=True)):
            if size != with_rows and (dim, size, with_rows) != (0, 2, 3):
                raise InputError(
                    f"Input {path!r} grows with the batch size in dim {dim}, from {size} to "
                    f"{with_rows} for 2 to 3 samples. Make dim 0, and only dim 0, the batch."
                )
            if size != at_length:
                name = length_name((size, at_length, path in own_length))
                sizes[name] = size
            shape.append(BATCH if size != with_rows else name if size != at_length else size)
        return Placeholder(tensor.dtype, tuple(shape))

    inputs = Inputs(map_tree(sample, Tensor, placeholder), sizes)
    if not any(tensor.is_batched for tensor in inputs.tensors.values()):
        raise InputError("No tensor from model.inputs has batch_size rows. Make dim 0 the batch.")
    if SEQUENCE not in sizes and len(sizes) == 2:
        inputs = _renamed(inputs, f"{SEQUENCE}2", SEQUENCE)
    return Inputs.from_json(inputs.to_json(), inputs.sizes)


def _renamed(inputs: Inputs, old: str, new: str) -> Inputs:
    def renamed(_: str, tensor: Placeholder) -> Placeholder:
        return Placeholder(tensor.dtype, tuple(new if dim == old else dim for dim in tensor.shape))

    sizes = {new if name == old else name: size for name, size in inputs.sizes.items()}
    return Inputs(map_tree(inputs.arguments, Placeholder, renamed), sizes)


def _at_another_length(make: MakeBatch, seq_len: int | None) -> tuple[int, dict[str, Any]] | None:
    for length in (seq_len // 2, seq_len * 2) if seq_len and seq_len > 1 else ():
        try:
            return length, tree_leaves(make(2, length), Tensor)
        except InputError:
            continue
    return None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
