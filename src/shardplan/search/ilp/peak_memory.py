"""The memory constraints: a device's bytes at each moment that can be its peak."""

from collections import Counter
from typing import NamedTuple

from shardplan.cost.weights import OPTIMIZERS
from shardplan.program.lower import Program
from shardplan.program.pipeline import most_in_flight
from shardplan.search.ilp.ledgers import Ledgers
from shardplan.search.ilp.linear import Builder, Linear, Names, constant, total
from shardplan.search.space import BlockType, Space

_MOST_TERMS = 24
"""A running sum with more gets a variable, or a model of unlike segments would cost its square."""


class StageContents(NamedTuple):
    segments: tuple[int, ...]
    in_flight: float = 1
    """How many micro-batches' saved tensors the pipeline stage holds at most."""


def stage_contents(program: Program) -> list[StageContents]:
    pipeline, count, contents = program.decisions.pipeline, program.decisions.micro_batches, []
    for stage in range(pipeline.stages):
        in_flight = most_in_flight(pipeline, stage, count) / len(pipeline.virtual_stages_on(stage))
        contents.append(StageContents(tuple(program.segments_on(stage)), in_flight))
    return contents


class PeakMemory:
    def __init__(
        self, space: Space, builder: Builder, ledgers: Ledgers, offloaded_state: Linear, unit: float
    ) -> None:
        self._space, self._builder, self._ledgers = space, builder, ledgers
        self._offloaded_state, self._unit = offloaded_state, unit
        self._names = Names(builder, unit)
        self._moments: dict[StageContents, list[Linear]] = {}

    def moments(self, stage: StageContents) -> list[Linear]:
        if stage not in self._moments:
            blocks = [self._space.sequence[k] for k in stage.segments]
            offloaded = self._offloaded_state * (len(blocks) / len(self._space.sequence))
            repeats = Counter(blocks).items()
            state = total(self._ledgers[block].state * n for block, n in repeats) - offloaded
            state.add(constant(self._space.cost_model.config.cluster.shared_bytes))
            self._moments[stage] = [
                *self._in_backward(blocks, stage.in_flight, state),
                *self._in_optimizer(blocks, state, offloaded),
            ]
        return self._moments[stage]

    def _in_backward(
        self, blocks: list[BlockType], in_flight: float, state: Linear
    ) -> list[Linear]:
        """Memory changes evenly over a type's repeats, so only its first and last can peak."""
        ledgers, named, repeats = self._ledgers, self._names.of, Counter(blocks)
        accumulates = self._space.micro_batches > 1

        def saved_by(block: BlockType) -> Linear:
            ledger = ledgers[block]
            return named(ledger.kept) * (1 / block.count) + named(ledger.held_until_backward)

        held = total(ledgers[block].held * n for block, n in repeats.items())
        base = self._builder.maximum([state + held], self._unit)
        if in_flight > 1:
            for block, n in repeats.items():
                base.add(saved_by(block), n * (in_flight - 1))
        saved = self._running_sums(list(map(saved_by, blocks)))
        gradients = self._running_sums([named(ledgers[b].gradients) for b in blocks[::-1]])[::-1]
        firsts = {blocks.index(block) for block in repeats}
        lasts = {len(blocks) - 1 - blocks[::-1].index(block) for block in repeats}
        moments = []
        for k in sorted(firsts | lasts):
            before, own, after = map(ledgers.__getitem__, (None, *blocks, None)[k : k + 3])
            resident = base + named(before.prefetched) + named(after.reduce_buffers)
            resident.add(named(before.returning))
            resident.add(saved[k]).add(gradients[0 if accumulates else k + 1])
            weights = named(own.held_until_backward) + named(own.regathered)
            moments.append(resident + weights + named(own.working))
            reducing = named(own.raw_gradients) + named(own.reduce_buffers)
            if not accumulates:
                reducing.add(named(own.gradients))
            moments.append(resident - named(after.reduce_buffers) + reducing)
        return moments

    def _in_optimizer(
        self, blocks: list[BlockType], state: Linear, offloaded: Linear
    ) -> list[Linear]:
        cost_model, ledgers, repeats = self._space.cost_model, self._ledgers, Counter(blocks)
        optimizer, moments = OPTIMIZERS[cost_model.config.train.optimizer], []
        gradients = total(ledgers[block].gradient_shards * n for block, n in repeats.items())
        if cost_model.backend.foreach_optimizer:
            resident = gradients - offloaded * (1 / max(optimizer.states, 1))
            moments.append(state + gradients + resident * optimizer.foreach_temporaries)
        if offloaded or not cost_model.backend.foreach_optimizer:
            shards = [ledgers[b].gradient_shard_of[weight] for b in repeats for weight in b.weights]
            copies = optimizer.loop_temporaries + (optimizer.states if offloaded else 0)
            moments.append(state + gradients + self._builder.maximum(shards, self._unit) * copies)
        if working := cost_model.config.cluster.shared_working_bytes:
            moments.append(state + gradients + constant(working))
        return moments

    def _running_sums(self, sizes: list[Linear]) -> list[Linear]:
        """From zero on."""
        sums = [Linear()]
        for size in sizes:
            grown = sums[-1] + size
            is_long = len(grown) > _MOST_TERMS
            sums.append(self._builder.maximum([grown], self._unit) if is_long else grown)
        return sums
