"""One CP-SAT model that chooses layouts, parameter storage, recomputation and offload together.

Variables:
- a Boolean per group and option, and per use across groups a Boolean per pair of layouts, tied to
  both ends by equalities (`_choose_layouts`, `_convert`);
- a Boolean per parameter and way of storing it (`_store`);
- per tensor, counts of the blocks in which it is kept, recomputed and offloaded (`fates.py`).

Constraints: memory at each moment that can be the peak (`_peak`), and host memory.
Objective: the step's time, in which a stage lasts as long as its busiest resource (`_time`).

The model only approximates the simulator, which has the last word on time and memory.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardplan.cost.model import Cost, Work
from shardplan.cost.weights import OPTIMIZERS
from shardplan.program.decisions import Decisions, Storage
from shardplan.search.bounds import Pruned
from shardplan.search.linear import ONE, Builder, Linear, constant, total
from shardplan.search.policies import Conversions, Fates, Ledger, Option, tidy
from shardplan.search.portions import Portion
from shardplan.search.solvers import LinearProblem
from shardplan.search.space import Kind, Link, Space, Use, Varying, Weight
from shardplan.search.traffic import Traffic, traffic
from shardplan.sharding.layout import Layout

LINKS = (0, 1)
_RESOLUTION = 2**24
_MOST_TERMS = 24
_TIE_BREAK = 0.001
_OFFLOAD_TOLL = 0.005
"""The share of a hidden copy's time that is charged, so that nothing is offloaded needlessly."""


@dataclass(frozen=True)
class Outcome:
    decisions: Decisions
    seconds: float
    """By the model's own reckoning, as is `peak`."""
    peak: float


class Stages(NamedTuple):
    portions: Sequence[Portion]
    bounded: Sequence[Portion]
    """Those that the memory limit holds for."""


class Model:
    def __init__(self, space: Space, pruned: Pruned, typical_s: float, host_limit: int) -> None:
        self._space, self._pruned, self._builder = space, pruned, Builder()
        self._second = typical_s / _RESOLUTION / space.micro_batches / len(space.sequence)
        self._typical_s = typical_s
        self._ledgers: dict[Kind | None, Ledger] = defaultdict(lambda: defaultdict(Linear))
        self._step: Ledger = defaultdict(Linear)
        self._options = self._choose_layouts()
        self._storages: dict[Weight, list[tuple[Storage, Linear]]] = {}
        self._buckets: dict[object, Linear] = {}
        self._least_s: dict[tuple[Kind, str], float] = defaultdict(float)
        ops = {index: self._compute(kind, index) for kind in space.kinds for index in kind.nodes}
        links = {link: self._convert(kind, link) for kind in space.kinds for link in kind.links}
        for kind in space.kinds:
            for weight in kind.weights:
                self._store(kind, weight)
        self._byte = max(self._scale_of_memory(ops) / _RESOLUTION, 1)
        self._fates = Fates(space, self._builder, self._ledgers, ops, links, self._byte)
        offloaded = total(self._ledgers[kind]["offloaded"] for kind in space.kinds)
        self._parked = self._park_optimizer_state()
        room = constant(min(host_limit, self._byte * 2**40))
        self._builder.at_least(room, offloaded + self._parked, self._byte)
        self._seconds = self._time()
        self._sized: dict[object, Linear] = {}
        self._moments: dict[Portion, list[Linear]] = {}
        everything = [Portion(tuple(range(len(space.sequence))))]
        self._whole = Stages(everything, everything)

    def _choose_layouts(self) -> list[dict[int, Linear]]:
        return [
            dict(zip(options, self._builder.one_of(len(options), constant(1)), strict=True))
            for options in self._pruned.options
        ]

    def _by_layout(self, varying: Varying) -> dict[Layout, Linear]:
        found: dict[Layout, Linear] = defaultdict(Linear)
        for option, chosen in self._options[varying.group].items():
            found[varying.layouts[option]].add(chosen)
        return found

    def _spend(self, kind: Kind, cost: Cost, chosen: Linear, share: float = 1) -> None:
        works: dict[str, Work] = {"forward": cost.forward, "backward": cost.backward}
        for direction, work in works.items():
            self._ledgers[kind][direction].add(chosen, work.seconds * share)
            for transfer in work.transfers:
                self._ledgers[kind][direction, transfer.link].add(chosen, transfer.seconds * share)

    def _compute(self, kind: Kind, index: int) -> list[Option]:
        space, options = self._space, []
        for option, chosen in self._options[space.group_of[index]].items():
            options.append(Option(space.cost_model.op(space.strategies[index][option]), chosen))
            self._spend(kind, *options[-1])
        for direction in ("forward", "backward"):
            works: list[Work] = [getattr(option.cost, direction) for option in options]
            self._least_s[kind, direction] += min(work.seconds for work in works)
        return options

    def _convert(self, kind: Kind, link: Link) -> Conversions:
        wanted: dict[tuple[Layout, Layout], dict[Use, Linear]] = defaultdict(dict)
        direct = {}
        for use in link.uses:
            pairs = self._pairs(link, use)
            direct[use] = total(chosen for (a, b), chosen in pairs.items() if a == b)
            for pair, chosen in pairs.items():
                if pair[0] != pair[1]:
                    wanted[pair][use] = chosen
        options = []
        for pair, readers in wanted.items():
            chosen = self._builder.any_of(list(readers.values()))
            options.append(Option(self._space.conversion(link, *pair), chosen))
            if 2 * link.count < kind.count:
                # Averaged over the repeats, it could seem to hide behind their traffic.
                times = link.count * self._space.micro_batches
                self._step["serial"].add(chosen, times * options[-1].cost.seconds)
            else:
                self._spend(kind, *options[-1], share=link.count / kind.count)
        return Conversions(options, list(wanted.values()), direct)

    def _pairs(self, link: Link, use: Use) -> dict[tuple[Layout, Layout], Linear]:
        source, needs = link.source, use.needs
        pairs: dict[tuple[Layout, Layout], Linear] = defaultdict(Linear)
        if source.group == needs.group:
            for option, chosen in self._options[source.group].items():
                pairs[source.layouts[option], needs.layouts[option]].add(chosen)
            return pairs
        ends = self._by_layout(source), self._by_layout(needs)
        sums: tuple[dict[Layout, Linear], ...] = defaultdict(Linear), defaultdict(Linear)
        for pair in self._pruned.pairs[link, use]:
            only = [ends[1 - side][pair[1 - side]] for side in (0, 1) if len(ends[side]) == 1]
            pairs[pair] = only[0] if only else self._builder.integer(1)
            for side in (0, 1):
                sums[side][pair[side]].add(pairs[pair])
        for side in (0, 1):
            for layout, chosen in ends[side].items():
                self._builder.equal(sums[side][layout], chosen)
        return pairs

    def _store(self, kind: Kind, weight: Weight) -> None:
        space, ledger, step = self._space, self._ledgers[kind], self._step
        count, micro_batches = len(weight.names), space.micro_batches
        share = count / kind.count
        self._storages[weight] = []
        for layout, has_layout in self._by_layout(weight.layout).items():
            ways = space.storages(weight, layout)
            for (storage, cost), chosen in zip(
                ways, self._builder.one_of(len(ways), has_layout), strict=True
            ):
                self._storages[weight].append((storage, chosen))
                load = traffic(space, weight, storage, cost)
                step["serial"].add(chosen, count * load.serial_s)
                new_bucket = self._join_bucket(kind, storage, load, chosen)
                is_large = any(each and each.start_up_s for each in load.passages)
                new_large_bucket = (
                    self._join_bucket(kind, storage, load, chosen, "large")
                    if is_large
                    else Linear()
                )
                for name, transfer, applies in (
                    ("gather first", load.gather, True),
                    ("gather", load.gather, storage.residency == "per_use"),
                    ("regather", load.gather, load.regathered),
                    ("scatter last", load.scatter, True),
                    ("scatter", load.scatter, storage.residency != "accumulated"),
                    ("sum", load.sum, not load.scatter),
                    ("sum after scatter", load.sum, bool(load.scatter)),
                ):
                    if transfer and applies:
                        ledger[name, transfer.link].add(chosen, share * transfer.seconds)
                        ledger[name, transfer.link].add(new_bucket, transfer.latency_s)
                        ledger[name, transfer.link].add(new_large_bucket, transfer.start_up_s)
                held = storage.residency != "per_use" and micro_batches > 1
                unreduced = storage.residency == "accumulated" and micro_batches > 1
                is_native = space.cost_model.backend.has_reduce_scatter
                arriving = cost.gradient if is_native else cost.unreduced - cost.gradient
                staging = cost.unreduced * (not unreduced) + arriving
                step["optimizer"].add(chosen, count * cost.optimizer_state)
                for name, size in {
                    "state": cost.shard + cost.optimizer_state,
                    "held": cost.copy * held,
                    "shards": cost.gradient,
                    "gradients": cost.unreduced if unreduced else cost.gradient,
                    "weights until backward": cost.copy * (not held and not load.regathered),
                    "regathered": cost.copy * load.regathered,
                    "prefetched": cost.gathered * load.regathered,
                    "raw gradients": cost.raw_gradient,
                    "staging": staging * bool(load.scatter),
                }.items():
                    ledger[name].add(chosen, share * size)
                ledger["largest", weight].add(chosen, cost.gradient)
                ledger["raw gradient", weight].add(chosen, cost.raw_gradient)

    def _join_bucket(
        self, kind: Kind, storage: Storage, load: Traffic, chosen: Linear, role: str = "any"
    ) -> Linear:
        """Returns whether the bucket is in use to its first member, and nothing to the others."""
        axes = [passage and passage.axes for passage in load.passages]
        key = kind, role, storage.residency, load.regathered, *axes
        is_new = key not in self._buckets
        if is_new:
            self._buckets[key] = self._builder.integer(1)
        self._builder.at_least(self._buckets[key], chosen)
        return self._buckets[key] if is_new else Linear()

    def _park_optimizer_state(self) -> Linear:
        """The bytes of it that wait on the host."""
        if not self._space.cost_model.config.search.offload_optimizer:
            return Linear()
        parked = (
            self._builder.integer(_RESOLUTION * math.prod(self._space.cost_model.mesh)) * self._byte
        )
        self._builder.at_least(self._step["optimizer"], parked, self._byte)
        return parked

    def _scale_of_memory(self, ops: dict[int, list[Option]]) -> float:
        space = self._space
        weights = sum(
            min(cost.state for _, cost in space.storages(weight, storage.layout))
            * len(weight.names)
            for weight, ((storage, _), *_) in self._storages.items()
        )
        return weights + max(min(o.cost.forward.peak for o in options) for options in ops.values())

    def _time(self) -> Linear:
        space, ledgers = self._space, self._ledgers
        count, kinds = space.micro_batches, space.sequence
        seconds = Linear(self._step["serial"])
        turns = {" first": 1, "": count - 1}
        places = list(zip([None, *kinds], kinds, [*kinds[1:], None], strict=False))
        spare = {}
        for (before, kind, after), repeats in Counter(places).items():
            for turn, times in turns.items():
                last = turn.replace("first", "last")
                gathers = [ledgers[after]["gather" + turn, link] for link in LINKS]
                behind = [
                    ledgers[before]["regather", n] + ledgers[after]["scatter" + last, n]
                    for n in LINKS
                ]
                if times:
                    seconds.add(self._stage(kind, "forward", gathers, before), times * repeats)
                    backward = self._stage(kind, "backward", behind, before)
                    seconds.add(backward, times * repeats)
                    for n in LINKS if turn else ():
                        used = self._named(kind, ("backward", n)) + behind[n]
                        spare[n, before, kind, after] = backward - used
        for link in LINKS:
            for turn, times in turns.items():
                seconds.add(ledgers[kinds[0]]["gather" + turn, link], times)
                seconds.add(
                    ledgers[kinds[0]]["scatter" + turn.replace("first", "last"), link], times
                )
            seconds.add(ledgers[kinds[-1]]["regather", link], count)
            seconds.add(self._unhidden_sums(link, [spare[link, *each] for each in places]))
        offloaded = total(ledgers[kind]["offloaded"] for kind in space.kinds)
        bandwidth = space.cost_model.config.cluster.host_bandwidth
        return seconds.add(offloaded, _OFFLOAD_TOLL * count / bandwidth).add(
            self._parked, 2 / bandwidth
        )

    def _stage(
        self, kind: Kind, direction: str, beside: list[Linear], before: Kind | None
    ) -> Linear:
        ledger, host = self._ledgers[kind], self._ledgers[before]["host"]
        if not self._space.cost_model.backend.overlaps:
            return total([ledger[direction], *beside, host])
        others = [self._named(kind, (direction, n)) + beside[n] for n in LINKS if beside[n]]
        others += [host] if host else []
        # Implied by the above in whole numbers. It stops a fraction of a long copy from hiding.
        least = self._least_s[kind, direction]
        if long := [ever * (s - least) for ever, s in self._fates.copies[before] if s > least]:
            others.append(total([constant(least), *long]))
        if not others:
            return ledger[direction]
        return self._builder.maximum([self._named(kind, direction), *others], self._second)

    def _named(self, kind: Kind, entry: Hashable) -> Linear:
        """One variable for a long sum of seconds, so that constraints need not repeat it."""
        ledger = self._ledgers[kind]
        if ("named", entry) not in ledger:
            ledger["named", entry] = self._builder.maximum([ledger[entry]], self._second)
        return ledger["named", entry]

    def _unhidden_sums(self, link: int, spare: list[Linear]) -> Linear:
        """All-reduces use whatever time their link has spare in the rest of the last backward.
        One that follows a reduce-scatter starts a segment later."""
        kinds = self._space.sequence
        early, late = (
            [self._ledgers[kind][name, link] for kind in kinds]
            for name in ("sum", "sum after scatter")
        )
        if not self._space.cost_model.backend.overlaps or not any(early + late):
            return total(early + late)
        repeated = {kind: k for k, kind in enumerate(kinds) if kind.count > 1}
        starts = {0, len(kinds) - 1, *(k - lag for k in repeated.values() for lag in (0, 1))}
        backlogs = [
            total(early[: k + 1] + late[: k + 2]) - total(spare[:k]) for k in sorted(starts)
        ]
        return self._builder.maximum(backlogs, self._second)

    def _peak(self, portion: Portion) -> list[Linear]:
        """Memory in the backward of each kind's first and last segment, and in the optimizer."""
        space, ledgers, named = self._space, self._ledgers, self._sized
        kinds, count = [space.sequence[k] for k in portion.stages], space.micro_batches
        repeated = Counter(kinds)
        parked = self._parked * (len(kinds) / len(space.sequence))

        def in_all(name: str) -> Linear:
            return total(ledgers[kind][name] * repeats for kind, repeats in repeated.items())

        def sized(kind: Kind | None, name: str) -> Linear:
            if (kind, name) not in named:
                named[kind, name] = self._builder.maximum([ledgers[kind][name]], self._byte)
            return named[kind, name]

        state = in_all("state") - parked
        base = self._builder.maximum([state + in_all("held")], self._byte)
        for kind, repeats in repeated.items() if portion.in_flight > 1 else ():
            earlier = sized(kind, "kept") * (1 / kind.count) + sized(kind, "weights until backward")
            base.add(earlier, repeats * (portion.in_flight - 1))
        ends = {
            k
            for kind in repeated
            for k in (kinds.index(kind), len(kinds) - 1 - kinds[::-1].index(kind))
        }
        saved = self._running_sums(
            [sized(k, "kept") * (1 / k.count) + sized(k, "weights until backward") for k in kinds]
        )
        gradients = self._running_sums([sized(k, "gradients") for k in reversed(kinds)])[::-1]
        moments = []
        for k in sorted(ends):
            kind, before, after = kinds[k], kinds[k - 1] if k else None, (*kinds, None)[k + 1]
            resident = base + sized(before, "prefetched") + sized(after, "staging")
            resident.add(sized(before, "returning"))
            resident.add(saved[k]).add(gradients[0 if count > 1 else k + 1])
            own = sized(kind, "weights until backward") + sized(kind, "regathered")
            moments.append(resident + own + sized(kind, "working"))
            collected = total(sized(kind, name) for name in ("raw gradients", "staging"))
            collected.add(sized(kind, "gradients"), count == 1)
            moments.append(resident - sized(after, "staging") + collected)
        optimizer = OPTIMIZERS[space.cost_model.config.train.optimizer]
        state.add(in_all("shards"))
        if space.cost_model.backend.foreach_optimizer:
            resident = in_all("shards") - parked * (1 / max(optimizer.states, 1))
            moments.append(state + resident * optimizer.foreach_temporaries)
        if not space.cost_model.backend.foreach_optimizer or parked:
            shards = [ledgers[k]["largest", weight] for k in repeated for weight in k.weights]
            alone = optimizer.loop_temporaries + optimizer.states * bool(parked)
            moments.append(state + self._builder.maximum(shards, self._byte) * alone)
        return moments

    def _running_sums(self, sizes: list[Linear]) -> list[Linear]:
        """From zero on. A long one gets a variable, or unlike segments would cost their square."""
        sums = [Linear()]
        for size in sizes:
            grown = sums[-1] + size
            is_long = len(grown) > _MOST_TERMS
            sums.append(self._builder.maximum([grown], self._byte) if is_long else grown)
        return sums

    def ilp(self, limit: float | None, stages: Stages | None = None) -> LinearProblem:
        """That of the fastest plan within `limit` bytes or, with no limit, of the smallest."""
        moments, builder = self._moments_of(stages or self._whole), self._builder.copy()
        choices = [v for each in self._options for x in each.values() for v in x if v != ONE]
        if limit is None:
            peak = builder.maximum(moments, self._byte)
            speed = self._seconds * (self._byte * _RESOLUTION * _TIE_BREAK / self._typical_s)
            return LinearProblem(builder, peak + speed, self._byte / 2**12, choices)
        for moment in moments:
            builder.at_least(constant(min(limit, self._byte * 2**40)), moment, self._byte)
        return LinearProblem(builder, self._seconds, self._second, choices)

    def outcome(self, solution: Sequence[float], stages: Stages | None = None) -> Outcome:
        stages = stages or self._whole
        value = self._builder.evaluator(solution)
        choice = [
            max(options, key=lambda option: value(options[option])) for options in self._options
        ]
        storages = {
            w: max(ways, key=lambda way: value(way[1]))[0] for w, ways in self._storages.items()
        }
        fates = self._fates.read(value, stages.portions)
        decisions = tidy(self._space.decisions(choice, storages, fates), self._space.cost_model)
        parked = self._parked_names(storages, value(self._parked), whole=len(stages.portions) > 1)
        peak = max(map(value, self._moments_of(stages)))
        return Outcome(replace(decisions, offloaded_state=parked), value(self._seconds), peak)

    def _moments_of(self, stages: Stages) -> list[Linear]:
        for portion in stages.bounded:
            if portion not in self._moments:
                self._moments[portion] = self._peak(portion)
        return [moment for portion in stages.bounded for moment in self._moments[portion]]

    def _parked_names(
        self, storages: dict[Weight, Storage], size: float, whole: bool
    ) -> frozenset[str]:
        """Parameters with at least `size` bytes of optimizer state. With `whole`, all repeats of a
        weight go together, so that every pipeline stage gains."""
        names: list[str] = []
        for weight in sorted(storages, key=lambda weight: -len(weight.names)):
            each = dict(self._space.storages(weight, storages[weight].layout))[storages[weight]]
            if size > 0 and each.optimizer_state:
                count = len(weight.names) if whole else math.ceil(size / each.optimizer_state)
                names += weight.names[:count]
                size -= each.optimizer_state * len(weight.names[:count])
        return frozenset(names)
