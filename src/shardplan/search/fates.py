"""The part of the model that keeps, recomputes or offloads each tensor.

Per tensor, integers count the blocks in which it meets each fate, split by the tensor's size so
that bytes times count stays linear. A tensor must be available in every block if backward reads
it, and otherwise in as many blocks as any of its readers is recomputed in. The earliest blocks
recompute, the next offload, and the last keep.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardplan.cost.model import Cost
from shardplan.program.decisions import THE_OP, ActivationPolicy, Place
from shardplan.search.linear import ONE, Builder, Linear, constant, total
from shardplan.search.policies import always_kept, block_kinds
from shardplan.search.portions import Portion
from shardplan.search.space import Kind, Link, Space, Use

Ledger = dict[Hashable, Linear]
_NEGLIGIBLE = 1 / 100
_MOMENTS = 4


class Option(NamedTuple):
    cost: Cost
    chosen: Linear


class Conversions(NamedTuple):
    options: list[Option]
    readers: list[dict[Use, Linear]]
    """Per option, whether each use reads its result."""
    direct: Mapping[Use, Linear]
    """Per use, whether it reads the value as it lies."""


class _Saved(Linear):
    """The demand of a reader that saves its input, whenever it reads that as it lies."""


@dataclass
class _Counts:
    kind: Kind
    places: list[Place]
    recomputed: Linear
    offloaded: list[Linear]


class Fates:
    def __init__(
        self,
        space: Space,
        builder: Builder,
        ledgers: Mapping[Kind | None, Ledger],
        ops: Mapping[int, list[Option]],
        links: Mapping[Link, Conversions],
        byte: float,
    ) -> None:
        self._space, self._builder, self._ledgers, self._ops = space, builder, ledgers, ops
        self._links, self._byte = links, byte
        self._search = space.cost_model.config.search
        self._never = always_kept(space.factored, self._search.recompute)
        self._blocks = block_kinds(space.factored)
        self._counts: list[_Counts] = []
        self._demands: dict[int, list[Linear]] = defaultdict(list)
        self._reads: dict[Place, list[Linear]] = defaultdict(list)
        self._saved: dict[Kind, list[tuple[int, Linear]]] = defaultdict(list)
        """Per kind, the bytes of each tensor that backward needs, by the node that makes it."""
        self._typical = {
            index: min(o.cost.output_bytes + o.cost.saved_extra for o in options)
            for index, options in ops.items()
        }
        self._made_in = {
            v: k for k in space.kinds for i in k.nodes for v in space.graph.nodes[i].outputs
        }
        self._boundary: dict[int, Linear] = {}
        self.copies: dict[Kind | None, list[tuple[Linear, float]]] = defaultdict(list)
        """Per kind and tensor, whether any block offloads it, and the seconds of that copy."""
        for kind in reversed(space.kinds):
            self._add_kind(kind)
            self._add_working(kind)

    def _add_kind(self, kind: Kind) -> None:
        graph = self._space.graph
        small = _NEGLIGIBLE * max((self._typical[index] for index in kind.nodes), default=0)
        links = defaultdict(list)
        for link in kind.links:
            # A repeat reads its predecessor's results before it makes its own.
            first = min(index for use in link.uses for index, _ in use.places)
            inside = self._made_in.get(link.value) is kind and graph.producers[link.value] < first
            if first < len(graph.nodes):
                links[link.value if inside else None].append(link)
        for link in links[None]:
            if self._made_in.get(link.value) is kind:
                self._boundary[link.value] = self._builder.integer(kind.count)
                self._demands[link.value].append(self._boundary[link.value])
        for index in reversed(kind.nodes):
            node = graph.nodes[index]
            for link in (link for value in node.outputs for link in links[value]):
                self._demands[link.value] += self._through(kind, link, small)
            demands = [demand for value in node.outputs for demand in self._demands[value]]
            self._add_op(kind, index, demands, small)
        for link in links[None]:
            source = self._made_in.get(link.value)
            for demand in self._through(kind, link, small):
                if source is kind:
                    self._builder.at_least(
                        self._boundary[link.value], demand - constant(kind.count - link.count)
                    )
                elif source:
                    needed = self._builder.integer(1)
                    self._builder.at_least(needed * kind.count, demand)
                    self._demands[link.value].append(
                        constant(1) if set(demand) == {ONE} else needed
                    )

    def _add_op(self, kind: Kind, index: int, demands: list[Linear], small: float) -> None:
        node, options = self._space.graph.nodes[index], self._ops[index]
        everywhere = constant(kind.count)
        if node.op.view:
            self._reads[index, 0] += demands
        else:
            if any(option.cost.saved_outputs for option in options):
                demands = [everywhere]
            free = self._typical[index] > small
            recomputed = self._stash(
                kind, [(index, THE_OP)], options, demands, free, index not in self._never
            )
            for slot in range(len(node.inputs)) if recomputed else ():
                self._reads[index, slot].append(recomputed)
        for slot in {slot for option in options for slot in option.cost.saved_inputs}:
            self._reads[index, slot] = [everywhere]

    def _through(self, kind: Kind, link: Link, small: float) -> list[Linear]:
        """What a value's readers demand of it, once any change of layout is allowed for."""
        options, readers, direct = self._links[link]
        reads = {use: [d for place in use.places for d in self._reads[place]] for use in link.uses}
        options = [option for option in options if option.cost.output_bytes]
        if not options:
            return [demand for demands in reads.values() for demand in demands]
        passed, converted, certain = list[Linear](), [], []
        for use, demands in reads.items():
            if any(set(demand) == {ONE} for demand in demands):
                passed.append(_Saved(direct[use] * kind.count))
                certain.append(use)
            elif demands:
                is_saved = any(type(demand) is _Saved for demand in demands)
                passed.append((_Saved if is_saved else Linear)(self._builder.integer(kind.count)))
                converted.append(self._builder.integer(kind.count))
                self._builder.at_least(direct[use] * kind.count, passed[-1])
                self._builder.at_least((constant(1) - direct[use]) * kind.count, converted[-1])
                for demand in demands:
                    self._builder.at_least(passed[-1] + converted[-1], demand)
        if not (converted or certain) or 2 * link.count < kind.count:
            return passed
        free = max(option.cost.output_bytes for option in options) > small
        places = [place for use in link.uses for place in use.places]
        viewed = constant(kind.count) - total(option.chosen for option in options) * kind.count
        slices = len(options) < len(self._links[link].options)
        converted = [demand - viewed if slices else demand for demand in converted]
        pairs = list(zip(self._links[link].options, readers, strict=True))
        saved = [[Option(o.cost, by[use]) for o, by in pairs if use in by] for use in certain]
        saved = [options] if len(certain) == len(link.uses) else saved
        recomputed = self._stash(kind, places, options, converted, free, True, saved)
        return passed + [recomputed] * bool(recomputed)

    def _stash(
        self,
        kind: Kind,
        places: list[Place],
        options: list[Option],
        demands: list[Linear],
        free: bool,
        may_recompute: bool,
        saved: Sequence[list[Option]] = (),
    ) -> Linear:
        """Give one result its counts. Returns the number of blocks that recompute it.

        Readers may need different changes of layout. Each list in `saved` holds those of a reader
        that saves its input, so that a smaller one cannot stand in for it.
        """
        builder, ledger, count = self._builder, self._ledgers[kind], kind.count
        has_extra = any(option.cost.saved_extra for option in options)
        if not (demands or saved or has_extra):
            return Linear()
        certain = any(set(demand) == {ONE} for demand in demands) or places[0][1] != THE_OP
        needed = total(
            o.chosen * (o.cost.saved_extra + o.cost.output_bytes * certain) for o in options
        )
        self._saved[kind].append((places[0][0], needed))
        policy, segment = self._search.recompute, self._space.factored.segment_of(kind.nodes[0])
        forced = may_recompute and policy in ("full", "selective") and segment.kind in self._blocks
        may_recompute = forced or (may_recompute and policy == "auto" and free)
        # What the last two segments save would be sent for again as soon as it had left.
        offloadable = sum(other is kind for other in self._space.sequence[:-2])
        offloadable *= self._search.offload and free and not forced
        if not may_recompute and not offloadable and (certain or not free):
            ledger["kept"].add(needed, count)
            return Linear()
        sizes: dict[tuple[int, int], list[Option]] = defaultdict(list)
        for option in options:
            sizes[option.cost.output_bytes, option.cost.saved_extra].append(option)
        counts = _Counts(kind, places, Linear(), [Linear(), Linear()])
        available, is_saved = Linear(), not certain and any(type(d) is _Saved for d in demands)
        for (output, extra), alike in sizes.items():
            blocks = total(option.chosen for option in alike) * count
            again = self._recomputed(kind, alike) if may_recompute else Linear()
            counts.recomputed.add(again)
            for part, size in enumerate((output * bool(demands or saved), extra)):
                if not size:
                    continue
                kept = Linear() if forced else builder.integer(count)
                sent = self._offloaded(kind, size, offloadable) if offloadable else Linear()
                counts.offloaded[part].add(sent)
                ledger["kept"].add(kept, size)
                (builder.equal if part else builder.at_least)(blocks, kept + sent + again)
                available.add(kept + sent + again, not part)
                needed.add(kept + sent + again, size / count * (is_saved and not part))
                for each in saved:
                    taken = total(o.chosen for o in each if o.cost.output_bytes == output)
                    builder.at_least(kept + sent + again, taken * count)
        for demand in demands if any(output for output, _ in sizes) else ():
            builder.at_least(available, demand)
        self._counts.append(counts)
        return counts.recomputed

    def _recomputed(self, kind: Kind, options: list[Option]) -> Linear:
        ledger, blocks = self._ledgers[kind], Linear()
        alike: dict[float, list[Option]] = defaultdict(list)
        for option in options:
            alike[float(f"{option.cost.forward.seconds:.2g}")].append(option)
        for group in alike.values():
            again, work = self._builder.integer(kind.count), group[0].cost.forward
            self._builder.at_least(total(option.chosen for option in group) * kind.count, again)
            ledger["backward"].add(again, work.seconds / kind.count)
            for transfer in work.transfers:
                ledger["backward", transfer.link].add(again, transfer.seconds / kind.count)
            blocks.add(again)
        return blocks

    def _offloaded(self, kind: Kind, size: int, most: int) -> Linear:
        ledger, blocks = self._ledgers[kind], self._builder.integer(most)
        ever = self._builder.integer(1) if most > 1 else blocks
        self._builder.at_least(ever * most, blocks)
        ledger["offloaded"].add(blocks, size)
        ledger["returning"].add(ever, size)
        # The host link must keep up in the block that sends most. On a CPU it never overlaps.
        seconds = size / self._space.cost_model.config.cluster.host_bandwidth
        self.copies[kind].append((ever, seconds))
        if self._space.cost_model.backend.overlaps:
            ledger["host"].add(ever, seconds)
        else:
            ledger["host"].add(blocks, seconds / kind.count)
        return blocks

    def _add_working(self, kind: Kind) -> None:
        """A segment's own memory at the likeliest peaks of its backward: what the ops up to
        there saved, the gradients of the weights after it, and the op's scratch space."""
        ledger, graph = self._ledgers[kind], self._space.graph

        def scratch(option: Option, index: int) -> int:
            cost = option.cost
            incoming = cost.output_bytes * any(
                t.differentiable for t in graph.nodes[index].op.outputs
            )
            return max(cost.backward.peak + incoming, cost.forward.peak - cost.saved_extra)

        def memory(index: int) -> Linear:
            itself = any(o.cost.saved_outputs or o.cost.saved_extra for o in self._ops[index])
            saved = total(size for maker, size in self._saved[kind] if maker < index + itself)
            later = [w for w in kind.weights if graph.consumers[w.value][0][0] > index]
            own = total(option.chosen * scratch(option, index) for option in self._ops[index])
            return saved + own + total(ledger["raw gradient", weight] for weight in later)

        def typical(index: int) -> float:
            saved = sum(
                self._typical[maker] for maker, size in self._saved[kind] if maker <= index and size
            )
            return saved + min(scratch(option, index) for option in self._ops[index])

        heavy = [index for index in kind.nodes if self._space.factored.signatures[index].rule.heavy]
        likely = sorted(kind.nodes, key=typical)[-_MOMENTS:] + heavy[:1] + heavy[-1:]
        ledger["working"] = self._builder.maximum(
            [memory(i) for i in dict.fromkeys(likely)], self._byte
        )

    def read(
        self, value: Callable[[Linear], float], portions: Sequence[Portion]
    ) -> dict[Place, ActivationPolicy]:
        """Each pipeline stage gives a fate to the same share of its own blocks."""
        fates: dict[Place, ActivationPolicy] = {}
        instances = {kind: iter(kind.instances) for kind in self._space.kinds}
        nodes_of = [next(instances[kind]) for kind in self._space.sequence]
        for counts in self._counts:
            kind, again = counts.kind, round(value(counts.recomputed))
            gone = again + round(max(map(value, counts.offloaded)))
            places = [(kind.nodes.index(index), slot) for index, slot in counts.places]
            for portion in portions if gone else ():
                blocks = [nodes_of[k] for k in portion.stages if self._space.sequence[k] is kind]
                for block, nodes in enumerate(blocks):
                    reached = block * kind.count / len(blocks)
                    for position, slot in places if reached < gone else ():
                        fates[nodes[position], slot] = "recompute" if reached < again else "offload"
        return fates
