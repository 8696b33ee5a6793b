"""The gradients of a batch's own tensors, as a soft prompt or an encoder in front of it needs."""

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.runtime.batches import Batch
from shardplan.runtime.executor import Executable
from shardplan.spmd.layout import real_axes


class InputGradients:
    """Each rank gets the gradient of the whole batch's loss with respect to its own rows."""

    def __init__(self, executable: Executable, batch: Batch) -> None:
        self._program, self._ranks = executable.program, executable.ranks
        graph = self._program.decisions.factored.graph
        self._sources = {
            value: batch.tensors[name]
            for name, value in graph.inputs.items()
            if graph.types[value].differentiable and value in self._program.reaches_gradient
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
            if ranks.stages > 1 and total.numel():
                dist.all_reduce(total, group=ranks.stage_group)
            split = self._program.layouts[value].axes
            if axes := tuple(axis for axis in real_axes(ranks.mesh) if axis not in split):
                ranks.groups.prepare([axes])
                waiting.append(ranks.all_reduce(total, axes))
        for wait in waiting:
            wait()
        return [total.to(self._sources[value].device) for value, total in self._totals.items()]

    def backward(self) -> None:
        """Go on through whatever computed the inputs."""
        if self._sources:
            torch.autograd.backward(self.sources, self.reduced())
