"""Finds the symbolic shapes of a model's inputs from example batches."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from shardplan.errors import InputError
from shardplan.ir.sizes import BATCH, SEQUENCE
from shardplan.trace.inputs import Inputs, Placeholder
from shardplan.trace.trees import map_tree, tree_leaves

MakeBatch = Callable[[int, int | None], dict[str, Any]]
"""Makes `forward`'s keyword arguments for a batch size and a sequence length."""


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
    if not seq_len or seq_len == 1:
        return None
    for length in (seq_len // 2, seq_len * 2):
        try:
            return length, tree_leaves(make(2, length), Tensor)
        except InputError:
            continue
    return None
