"""The objective: a step's seconds, where a segment lasts as long as its busiest resource."""

from collections import Counter

from shardplan.search.ilp.ledgers import LINKS, RESOLUTION, Ledger, Ledgers, PassLedger
from shardplan.search.ilp.linear import Builder, Linear, Names, constant, total
from shardplan.search.space import Space

_OFFLOAD_TOLL = 0.005
"""The share of a hidden copy's time that is charged, so that nothing is offloaded needlessly."""


class StepTime:
    def __init__(self, space: Space, builder: Builder, ledgers: Ledgers, typical_s: float) -> None:
        self._space, self._builder, self._ledgers = space, builder, ledgers
        self._overlaps = space.cost_model.backend.overlaps
        self.unit = typical_s / RESOLUTION / space.micro_batches / len(space.sequence)
        self._names = Names(builder, self.unit)

    def total(self, serial_s: Linear, offloaded_state: Linear) -> Linear:
        space, count = self._space, self._space.micro_batches
        ledgers = [self._ledgers[block] for block in space.sequence]
        nothing, seconds = self._ledgers[None], Linear(serial_s)
        places = list(zip([nothing, *ledgers], ledgers, [*ledgers[1:], nothing], strict=False))
        spare = {}
        for (before, own, after), repeats in Counter(places).items():
            # The first micro-batch gathers most and the last reduces most. They count as one.
            gathers = [after.first_gather[n] for n in LINKS]
            behind = [before.regather[n] + after.last_scatter[n] for n in LINKS]
            seconds.add(self._segment(own.passes["forward"], gathers, before), repeats)
            backward = self._segment(own.passes["backward"], behind, before)
            seconds.add(backward, repeats)
            for n in LINKS:
                used = self._names.of(own.passes["backward"].on_link[n]) + behind[n]
                spare[n, before, own, after] = backward - used
            if count > 1:
                behind = [before.regather[n] + after.scatter[n] for n in LINKS]
                times = (count - 1) * repeats
                seconds.add(self._segment(own.passes["forward"], [*after.gather], before), times)
                seconds.add(self._segment(own.passes["backward"], behind, before), times)
        first, last = ledgers[0], ledgers[-1]
        for n in LINKS:
            # Nothing runs beside the traffic at the two ends of a pass.
            seconds.add(first.first_gather[n]).add(first.last_scatter[n])
            seconds.add(first.gather[n], count - 1).add(first.scatter[n], count - 1)
            seconds.add(last.regather[n], count)
            seconds.add(self._exposed_all_reduces(n, [spare[n, *each] for each in places]))
        offloaded = total(self._ledgers[block].offloaded for block in space.block_types)
        bandwidth = space.cost_model.config.cluster.host_bandwidth
        seconds.add(offloaded, _OFFLOAD_TOLL * count / bandwidth)
        return seconds.add(offloaded_state, 2 / bandwidth)

    def _segment(self, own: PassLedger, beside: list[Linear], before: Ledger) -> Linear:
        """max(its ops and reshards, each link with the traffic beside it, the host link)."""
        host = before.host_copies_s
        if not self._overlaps:
            return total([own.seconds, *beside, host])
        others = [self._names.of(own.on_link[n]) + beside[n] for n in LINKS if beside[n]]
        if host:
            others.append(host)
        # Implied by the above in whole numbers. It stops a fraction of a long copy from hiding.
        least = own.least_s
        if long := [ever * (s - least) for ever, s in before.host_copies if s > least]:
            others.append(total([constant(least), *long]))
        if not others:
            return own.seconds
        return self._builder.maximum([self._names.of(own.seconds), *others], self.unit)

    def _exposed_all_reduces(self, link: int, spare: list[Linear]) -> Linear:
        """All-reduces use whatever time their link has spare in the rest of the last backward.
        One that follows a reduce-scatter starts a segment later."""
        blocks = self._space.sequence
        early = [self._ledgers[block].all_reduce[link] for block in blocks]
        late = [self._ledgers[block].all_reduce_after_scatter[link] for block in blocks]
        if not self._overlaps or not any(early + late):
            return total(early + late)
        repeated = {block: k for k, block in enumerate(blocks) if block.count > 1}
        starts = {0, len(blocks) - 1, *(k - lag for k in repeated.values() for lag in (0, 1))}
        backlogs = [
            total(early[: k + 1] + late[: k + 2]) - total(spare[:k]) for k in sorted(starts)
        ]
        return self._builder.maximum(backlogs, self.unit)
