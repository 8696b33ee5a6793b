"""The gradients of a batch's own tensors, as a soft prompt or an encoder in front of it needs."""

import warnings

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.runtime.batches import Batch
from shardplan.runtime.execution.executable import Executable
from shardplan.sharding.layout import group_size, real_axes


class InputGradients:
    """Each rank gets the gradient of the whole batch's loss with respect to its own rows.

    A sharded model averages over the data ranks whatever gradient it is handed. So rows that one
    has computed get that many times as much.
    """

    def __init__(self, executable: Executable, batch: Batch, is_averaged: bool) -> None:
        """With `is_averaged`, the script averages the gradients of its plain tensors too."""
        self._program, self._ranks = executable.program, executable.ranks
        graph = self._program.decisions.factored.graph
        self._sources = {
            value: batch.tensors[name]
            for name, value in graph.inputs.items()
            if graph.types[value].differentiable and value in self._program.reaches_gradient
        }
        self._is_averaged = {
            v: is_averaged or _is_made_by_sharded_model(t) for v, t in self._sources.items()
        }
        self._totals = {
            value: torch.zeros(tensor.shape, dtype=tensor.dtype, device=self._ranks.device)
            for value, tensor in self._sources.items()
        }

    @property
    def sources(self) -> list[Tensor]:
        return list(self._sources.values())

    def attach(self, values: dict[int, Tensor], rows: slice) -> dict[int, Tensor]:
        """Give a micro-batch's inputs the `.grad` that its backward adds to."""
        for value, total in self._totals.items():
            values[value].grad = total if total.shape == values[value].shape else total[rows]
        return values

    def reduced(self) -> list[Tensor]:
        """One for each of `sources`. Every rank that holds the same rows has a part of the sum."""
        ranks, waiting = self._ranks, []
        for value, total in self._totals.items():
            if ranks.pipeline_degree > 1 and total.numel():
                dist.all_reduce(total, group=ranks.stage_group)
            split = self._program.layouts[value].axes
            if axes := tuple(axis for axis in real_axes(ranks.mesh) if axis not in split):
                ranks.groups.prepare([axes])
                waiting.append(ranks.all_reduce(total, axes))
        for wait in waiting:
            wait()
        for value, total in self._totals.items():
            if self._is_averaged[value]:
                total *= group_size(ranks.mesh, self._program.layouts[value].axes)
        return [total.to(self._sources[value].device) for value, total in self._totals.items()]

    def backward(self) -> None:
        """Go on through whatever computed the inputs."""
        if self._sources:
            torch.autograd.backward(self.sources, self.reduced())


def _is_made_by_sharded_model(tensor: Tensor) -> bool:
    waiting, seen, is_sharded, is_plain = [tensor.grad_fn], set(), False, False
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, DTensor) or getattr(node, "is_sharded_call", False):
            is_sharded = True
        else:
            is_plain |= leaf is not None
            waiting += [earlier for earlier, _ in node.next_functions]
    if is_sharded and is_plain:
        warnings.warn(
            "An input is computed from both sharded weights and plain tensors that need gradients. "
            "Average the plain tensors' gradients over the data ranks; do not sum them.",
            stacklevel=2,
        )
    return is_sharded
