"""Checks a batch against the plan, and has all ranks agree on it before any collective.

A fault that one rank finds is raised on every rank, so that none is left waiting.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardplan.errors import InputError
from shardplan.graph.sizes import BATCH
from shardplan.runtime.agreement import HEADER_LENGTH, exchange, gathered
from shardplan.runtime.ranks import Ranks
from shardplan.runtime.readback import read_together, sample_of
from shardplan.spmd.layout import Axes, group_size
from shardplan.trace.inputs import Inputs, Placeholder
from shardplan.trace.trees import map_tree, tree_leaves

_MOST_LENGTHS = HEADER_LENGTH - 5
_PADDING = {"labels": -100, "attention_mask": 0, "decoder_attention_mask": 0, "position_ids": 0}
_PADDING |= {"input_ids": 0, "decoder_input_ids": 0, "token_type_ids": 0}
_IS_PADDED = (
    "The batch has padding, but the plan was made for batches without. Set "
    'batch.masking = "padded" and plan again.'
)
_IS_PACKED = (
    "The batch packs several sequences into a row, but the plan was made for one a row. Set "
    'batch.masking = "packed" and plan again.'
)


@dataclass(frozen=True)
class Batch:
    arguments: dict[str, Any]
    """`forward`'s keyword arguments, with a `Placeholder` for each tensor."""
    tensors: dict[str, Tensor]
    lengths: dict[str, int]
    """The value of each symbol but the batch size, after padding to the longest rank's."""
    own_lengths: dict[str, int]
    shares: list[int]
    """How many rows each data rank has."""
    seed: int


@dataclass(frozen=True)
class BatchRules:
    planned: Inputs
    data_axes: Axes
    ranks: Ranks
    pad_token: int

    def agree(
        self, given: Mapping[str, Any], most_rows: int, mode: object, problem: str | None
    ) -> Batch:
        """`mode` is whatever else must be the same on all ranks, and `problem` a fault that this
        rank has already found."""
        lengths, arguments, tensors = dict[str, int](), {}, {}
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        try:
            given = self._without_idle_masks(given)
            tensors = tree_leaves(given, Tensor)
            arguments = self._describe(given, lengths, most_rows)
        except InputError as error:
            problem = str(error)
        rows = lengths.pop(BATCH, 0)
        names = sorted(lengths)[:_MOST_LENGTHS]
        seed = int(torch.randint(2**62, (), device="cpu"))
        shared = self.ranks.world_size > group_size(self.ranks.mesh, self.data_axes)
        placeholders = tree_leaves(arguments, Placeholder)
        # An input that has no rows is taken to be the same everywhere, so it has to be.
        common = {path: tensors[path] for path, each in placeholders.items() if not each.is_batched}
        samples = {path: sample_of(t) for path, t in (tensors if shared else common).items()}
        faults = self._masking_faults(mask, positions)
        values = read_together(samples | faults)
        problem = next((message for message in faults if any(values[message])), problem)
        sums = {path: zlib.crc32(values[path]) for path in samples}
        form = zlib.crc32(repr((arguments, mode, [sums[path] for path in common])).encode())
        content = zlib.crc32(repr(sums).encode())
        header = [bool(problem), form, seed, rows, content, *(lengths[name] for name in names)]
        table = exchange(self.ranks, header)
        if table[:, 0].any() or (table[:, 1] != form).any():
            raise InputError(self._first_problem(problem, f"{sorted(arguments)} in mode {mode}"))
        shares = self._by_data_rank(table[:, 3:])[:, 0].tolist()
        if not any(shares):
            raise InputError("The batch is empty on every rank.")
        with_rows = table[table[:, 3] > 0, 5:]
        longest = dict(zip(names, with_rows.amax(0).tolist(), strict=False))
        shortest = dict(zip(names, with_rows.amin(0).tolist(), strict=False))
        if not rows:
            lengths = longest
            for path in placeholders.keys() - common.keys():
                shape = [longest.get(str(size), size) for size in placeholders[path].shape[1:]]
                tensors[path] = tensors[path].new_empty([0, *map(int, shape)])
        for name in names:
            if shortest[name] < longest[name]:
                self._pad(tensors, placeholders, name, longest[name])
        return Batch(arguments, tensors, longest, lengths, shares, int(table[0, 2]))

    def _without_idle_masks(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Drop a mask that masks nothing. Refuse one that the plan was not traced with."""
        planned = self.planned.arguments
        kept = {k: v for k, v in given.items() if v is not None or k in planned}
        if "num_items_in_batch" in kept and "num_items_in_batch" not in planned:
            raise InputError(
                "Leave num_items_in_batch out of the batch. forward_backward already averages the "
                "loss over the labelled tokens of all ranks and micro-batches."
            )
        if "attention_mask" not in planned:
            kept.pop("attention_mask", None)
        constants = {k: v for k, v in planned.items() if not tree_leaves(v, Placeholder)}
        ordered = [*(k for k in planned if k in kept or k in constants), *sorted(kept)]
        return {key: {**constants, **kept}[key] for key in ordered}

    def _masking_faults(self, mask: Any, positions: Any) -> dict[str, Tensor]:
        """Per message, a flag that is set if the batch has that fault."""
        planned, faults = self.planned.arguments, {}
        if isinstance(mask, Tensor) and "attention_mask" not in planned:
            faults[_IS_PADDED] = ~mask.all()
        if isinstance(positions, Tensor) and positions.dim() and "position_ids" not in planned:
            faults[_IS_PACKED] = _is_packed(positions, mask)
        return faults

    def _describe(self, given: dict[str, Any], sizes: dict[str, int], most_rows: int) -> Any:
        planned = self.planned.tensors
        tensors = tree_leaves(given, Tensor)
        described = {
            path: self._as_planned(path, tensor, planned[path], sizes)
            for path, tensor in tensors.items()
            if path in planned
        }
        if BATCH not in sizes:
            raise InputError(f"The batch has none of the planned inputs {list(planned)}.")
        if sizes[BATCH] > most_rows:
            raise InputError(
                f"This rank was given {sizes[BATCH]} rows, and the plan allows {most_rows} here. "
                "forward_backward takes a data rank's share of a step, and calling the model "
                "takes its share of one micro-batch; see model.data_shard."
            )
        symbols = {size: name for name, size in sizes.items() if name != BATCH}
        for path, tensor in tensors.items():
            shape = [symbols.get(size, size) for size in tensor.shape]
            shape[:1] = [BATCH] if tensor.shape[:1] == (sizes[BATCH],) else shape[:1]
            described.setdefault(path, Placeholder(tensor.dtype, tuple(shape)))
        return map_tree(given, Tensor, lambda path, _: described[path])

    def _as_planned(
        self, path: str, tensor: Tensor, planned: Placeholder, sizes: dict[str, int]
    ) -> Placeholder:
        shape = list(planned.shape)
        fits = tensor.dim() == len(shape)
        for dim, (size, name) in enumerate(zip(tensor.shape, planned.shape, strict=False)):
            if isinstance(name, int):
                fits &= size == name
            elif name == BATCH:
                fits &= sizes.setdefault(name, size) == size
            else:
                fits &= size <= self.planned.sizes[name] and (size > 0 or not len(tensor))
                if sizes.setdefault(name, size) != size:
                    shape[dim] = own = f"{name}_{len(sizes)}"
                    sizes[own] = size
        if not fits:
            limits = ", ".join(
                f"{k} up to {n}" for k, n in self.planned.sizes.items() if k != BATCH
            )
            raise InputError(
                f"Input {path!r} has shape {list(tensor.shape)}, and the plan is for {planned}"
                f"{f' with {limits}' if limits else ''} and equally many rows in every input. "
                "Change the batch, or the config's [batch] and plan again."
            )
        return Placeholder(tensor.dtype, tuple(shape))

    def _first_problem(self, problem: str | None, call: str) -> str:
        reports = gathered(self.ranks, (problem, call))
        for rank, (found, _) in enumerate(reports):
            if found:
                return f"Rank {rank}: {found}" if len(reports) > 1 else found
        rank = next((r for r, report in enumerate(reports) if report != reports[0]), 0)
        example = (
            f": rank 0 has {reports[0][1]}, rank {rank} has {reports[rank][1]}" if rank else ""
        )
        return (
            "The ranks' calls differ in their inputs' names or dtypes, in their modes, or in an "
            f"input that has no batch dim{example}. Call the model alike on all ranks."
        )

    def _by_data_rank(self, table: Tensor) -> Tensor:
        mesh, axes = self.ranks.mesh, self.data_axes
        grid = table.view(self.ranks.stages, *mesh, -1)
        grid = grid.movedim([axis + 1 for axis in axes], list(range(len(axes))))
        grid = grid.reshape(group_size(mesh, axes), -1, table.shape[1])
        if (grid != grid[:, :1]).any():
            raise InputError(
                "Ranks that share a data shard were given different batches. Build the sampler "
                "from model.data_shard.rank and .num_replicas, not from the global rank, and "
                "seed any random augmentation by model.data_shard.rank."
            )
        return grid[:, 0]

    def _pad(
        self, tensors: dict[str, Tensor], shapes: Mapping[str, Placeholder], name: str, length: int
    ) -> None:
        """Pad to the longest rank's length, where that provably changes no result."""
        paths = [path for path, tensor in shapes.items() if name in tensor.shape]
        is_packed = "position_ids" in paths and "position_ids" in self.planned.arguments
        masked = is_packed or "attention_mask" in shapes
        if not masked or not all(p in _PADDING and shapes[p].shape == (BATCH, name) for p in paths):
            raise InputError(
                f"The data ranks' batches differ in length ({name} up to {length}). Pad them to "
                'one length, or pass an attention_mask and plan with batch.masking = "padded".'
            )
        for path in paths:
            value = self.pad_token if path.endswith("input_ids") else _PADDING[path]
            missing = length - tensors[path].shape[1]
            tensors[path] = torch.nn.functional.pad(tensors[path], (0, missing), value=value)


def _is_packed(positions: Tensor, mask: Any) -> Tensor:
    """Whether positions start again among the tokens that are not padding."""
    restarts = positions.diff(dim=-1) != 1
    if isinstance(mask, Tensor) and mask.shape == positions.shape:
        device = positions.device if mask.is_cpu else mask.device
        is_token = mask.to(device, non_blocking=True).bool()
        restarts = restarts.to(device, non_blocking=True) & is_token[..., 1:] & is_token[..., :-1]
    return restarts.any()
