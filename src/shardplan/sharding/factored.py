"""A graph with everything that sharding needs to know about it."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise, starmap

from shardplan.ir.graph import Graph, Op, Operand
from shardplan.ir.segments import Segment, find_segments
from shardplan.ir.sizes import BATCH, Size, symbol
from shardplan.sharding.batching import Batching, analyse_batching
from shardplan.sharding.layout import Atoms, Axes, Layout, Mesh
from shardplan.sharding.refine import cut_among, refine, unify
from shardplan.sharding.registry import has_trait, rule_for
from shardplan.sharding.rule import Rule, replicated
from shardplan.sharding.signature import Factors, Signature

Atom = tuple[int, int]
"""A value, and the number of one of its atoms."""
_segments_of = lru_cache(maxsize=4)(find_segments)


class Factored:
    """The atoms of every value and the signature of every node."""

    def __init__(
        self, graph: Graph, rules: Mapping[Op, Rule | None], batched: Sequence[str]
    ) -> None:
        self.graph = graph
        self.batched = batched
        """The inputs whose dim 0 is the batch."""
        self._rules = {op: found or replicated(op) for op, found in rules.items()}
        self._has_rule = {op: found is not None for op, found in rules.items()}
        self.atoms = refine(graph, self._rules)
        self._signatures: dict[Hashable, Signature] = {}
        self.signatures = [self._signature(index, frozenset()) for index in range(len(graph.nodes))]
        self.blocked, futile = self._blocked_atoms()
        if futile:
            self.signatures = [self._signature(i, futile) for i in range(len(graph.nodes))]

    @cached_property
    def segments(self) -> list[Segment]:
        """The graph's segments, of one kind only where their signatures are the same too."""
        kinds: dict[Hashable, int] = {}
        segments = [
            replace(segment, kind=kinds.setdefault((segment.kind, *self._layouts(segment)), i))
            for i, segment in enumerate(_segments_of(self.graph))
        ]
        repeats, merged = Counter(segment.kind for segment in segments), {}
        for first, second in pairwise(segments):
            is_candidate = repeats[first.kind] == 1 and second.kind > first.kind
            if is_candidate and first.kind not in merged and self._trains_alike(first, second):
                merged[second.kind] = first.kind
        return [replace(each, kind=merged.get(each.kind, each.kind)) for each in segments]

    def _trains_alike(self, first: Segment, second: Segment) -> bool:
        """Whether two blocks differ only in that the first passes no gradient to its input.

        That is so where all before it is frozen, as under LoRA. It takes the decisions of the rest.
        """
        if len(first.nodes) != len(second.nodes) or self._layouts(first) != self._layouts(second):
            return False
        graph, wirings = self.graph, []
        trainable = {v for v in graph.parameters.values() if graph.types[v].differentiable}
        for segment in (first, second):
            numbers: dict[int, int] = {}
            wirings.append(
                [
                    (
                        node.op.forward_text,
                        [numbers.setdefault(v, len(numbers)) for v in node.inputs + node.outputs],
                        [(v in self.parameter_names, v in trainable) for v in node.inputs],
                    )
                    for node in graph.nodes[segment.nodes.start : segment.nodes.stop]
                ]
            )
        trains = any(trainable.intersection(graph.nodes[index].inputs) for index in first.nodes)
        return trains and len(trainable) < len(graph.parameters) and wirings[0] == wirings[1]

    def segment_of(self, index: int) -> Segment:
        return next(segment for segment in self.segments if index in segment.nodes)

    def _layouts(self, segment: Segment) -> list[Hashable]:
        signatures = self.signatures[segment.nodes.start : segment.nodes.stop]
        return [(s.inputs, s.outputs, s.input_atoms, s.output_atoms) for s in signatures]

    @cached_property
    def batching(self) -> Batching:
        return analyse_batching(self.graph, self.signatures)

    def needed_for(self, values: Iterable[int]) -> frozenset[int]:
        """The nodes to run for `values` and the buffer updates, given the batch's counts."""
        graph, found = self.graph, set[int]()
        waiting = [*values, *graph.updates.values()]
        while waiting:
            value = waiting.pop()
            index = graph.producers.get(value)
            if index is not None and index not in found and value not in self.batching.counts:
                found.add(index)
                waiting += graph.nodes[index].inputs
        return frozenset(found)

    @cached_property
    def training_nodes(self) -> frozenset[int]:
        return self.needed_for([] if self.graph.loss is None else [self.graph.loss])

    @cached_property
    def ops_without_rule(self) -> list[str]:
        return sorted({s.op.name for s in self.signatures if not s.has_rule})

    @cached_property
    def weighted(self) -> set[int]:
        """The values that depend on a parameter."""
        return self.graph.descendants(self.graph.parameters.values())

    @cached_property
    def from_weights_alone(self) -> set[int]:
        """The parameters, and the values that depend on them and on no input."""
        return self.weighted - self.graph.descendants(self.graph.inputs.values())

    def main_input(self, index: int) -> int | None:
        """The input whose layout a node takes when nothing else is decided for it: the one with
        most of the op's factors, and of those the one that was made last."""
        node, signature = self.graph.nodes[index], self.signatures[index]
        weights = self.parameter_names

        def rank(slot: int) -> tuple[int, bool, int]:
            value = node.inputs[slot]
            factors = sum(factor is not None for factor in signature.inputs[slot])
            return factors, value in self.weighted, self.graph.producers.get(value, -1)

        slots = [slot for slot, value in enumerate(node.inputs) if value not in weights]
        return max(slots, key=rank, default=None)

    @cached_property
    def parameter_names(self) -> dict[int, str]:
        return {value: name for name, value in self.graph.parameters.items()}

    @cached_property
    def hidden_matrices(self) -> frozenset[int]:
        """The weights of matmuls, but for embeddings and the output head. These are the ones that
        QLoRA quantises and that Muon updates."""
        graph, matrices, tables = self.graph, list[int](), set[int]()
        for node, signature in zip(graph.nodes, self.signatures, strict=True):
            is_lookup = has_trait(node.op, "lookup")
            if not (signature.rule.heavy or is_lookup):
                continue
            for value in map(self._before_views, node.inputs):
                if value in self.parameter_names and len(graph.types[value].shape) in (2, 3):
                    if is_lookup:
                        tables.add(value)
                    else:
                        matrices.append(value)
        return frozenset(matrices) - tables - set(matrices[-1:])

    @cached_property
    def has_tensorwise_scales(self) -> bool:
        return any(node.op.fp8 == "fp8" for node in self.graph.nodes)

    @cached_property
    def fp8_weights(self) -> frozenset[int]:
        """The matrices that every reader rounds to fp8 under one tensorwise scale. They lose
        nothing if they are rounded before they are gathered."""
        graph = self.graph

        def rounds(index: int, slot: int) -> bool:
            op = graph.nodes[index].op
            return op.fp8 == "fp8" and Operand(slot) in map(op.args.get, ("weight", "up", "down"))

        read = (value for value in graph.parameters.values() if graph.consumers.get(value))
        return frozenset(v for v in read if all(starmap(rounds, graph.consumers[v]))) - {
            *graph.outputs
        }

    def _before_views(self, value: int) -> int:
        while (node := self.graph.producer(value)) and (node.op.view or has_trait(node.op, "cast")):
            value = node.inputs[0]
        return value

    def rows_layout(self, value: int, data_axes: Axes, *, first_dim: bool = False) -> Layout:
        """The layout in which each data rank has its own rows of `value`, whole."""
        atoms = self.atoms[value]
        splits = list(atoms.replicated.splits)
        if symbol(BATCH) in atoms.sizes:
            splits[atoms.sizes.index(symbol(BATCH))] = data_axes
        elif first_dim and atoms.dims and atoms.dims[0]:
            splits[0] = data_axes
        return Layout(tuple(splits))

    def _signature(self, index: int, futile: frozenset[Atom]) -> Signature:
        node = self.graph.nodes[index]
        values = node.inputs + node.outputs
        atoms = tuple(self.atoms[value] for value in values)
        barred = frozenset(
            (position, atom)
            for position, value in enumerate(values)
            for atom in range(len(atoms[position].sizes))
            if (value, atom) in futile
        )
        key = node.op, tuple(map(id, atoms)), barred
        if key not in self._signatures:
            rule, has_rule = self._rules[node.op], self._has_rule[node.op]
            self._signatures[key] = build_signature(node.op, rule, atoms, has_rule, barred)
        return self._signatures[key]

    def _blocked_atoms(self) -> tuple[set[Atom], frozenset[Atom]]:
        """Follow each atom through the graph, to find those that some op needs whole.

        Of these, an inner factor that a heavy op needs whole, as attention does the head size,
        is futile to split anywhere.
        """
        leaders: dict[Atom, Atom] = {}

        def leader(atom: Atom) -> Atom:
            while (above := leaders.setdefault(atom, atom)) != atom:
                leaders[atom] = leaders[above]
                atom = above
            return atom

        stopped, stopped_by_heavy, inner = [], [], []
        for node, signature in zip(self.graph.nodes, self.signatures, strict=True):
            first: dict[int, Atom] = {}
            tensors = zip(
                node.inputs + node.outputs, signature.inputs + signature.outputs, strict=True
            )
            for value, factors in tensors:
                for number, factor in enumerate(factors):
                    atom = value, number
                    if factor is None:
                        stopped.append(atom)
                        stopped_by_heavy += [atom] * signature.rule.heavy
                    else:
                        leaders[leader(atom)] = leader(first.setdefault(factor, atom))
        for value, atoms in enumerate(self.atoms):
            numbers = (number for span in atoms.spans for number in span[1:])
            inner += [(value, number) for number in numbers if isinstance(atoms.sizes[number], int)]
        blocked = set(map(leader, stopped))
        futile = set(map(leader, stopped_by_heavy)) & set(map(leader, inner))
        classes = {atom: leader(atom) for atom in list(leaders)}
        return (
            {atom for atom, top in classes.items() if top in blocked},
            frozenset(atom for atom, top in classes.items() if top in futile),
        )


def build_signature(
    op: Op,
    rule: Rule,
    atoms: Sequence[Atoms],
    has_rule: bool = True,
    barred: frozenset[tuple[int, int]] = frozenset(),
) -> Signature:
    """`barred` holds (tensor position, atom) pairs that may not be split."""
    _, parts, clashing = unify(rule, [tensor.dims for tensor in atoms])
    whole = rule.whole | clashing
    tensors: list[list[tuple[str, int] | None]] = []
    for tensor, term in zip(atoms, rule.inputs + rule.outputs, strict=True):
        tensors.append([])
        for sizes, dim in zip(tensor.dims, term, strict=True):
            if set(dim) <= whole:
                tensors[-1] += [None] * len(sizes)
                continue
            shares = cut_among(sizes, [rule.sizes[name] for name in dim])
            for name, share in zip(dim, shares, strict=True):
                free = 0 if name in whole else 1 if name in rule.contiguous else len(share)
                tensors[-1] += [(name, i) if i < free else None for i in range(len(share))]
    excluded = {None, *(tensors[position][atom] for position, atom in barred)}
    count = len(op.inputs)
    ordered = [key for tensor in tensors[count:] + tensors[:count] for key in tensor]
    keys = [key for key in dict.fromkeys(ordered) if key is not None and key not in excluded]
    numbers: dict[tuple[str, int] | None, int] = {key: i for i, key in enumerate(keys)}
    factors: list[Factors] = [tuple(map(numbers.get, tensor)) for tensor in tensors]
    factor_sizes: tuple[Size, ...] = tuple(parts[name][i] for name, i in keys)
    return Signature(
        op,
        rule,
        has_rule,
        factor_sizes,
        tuple(factors[:count]),
        tuple(factors[count:]),
        tuple(atoms[:count]),
        tuple(atoms[count:]),
        {
            name: tuple((size, numbers.get((name, i))) for i, size in enumerate(sizes))
            for name, sizes in parts.items()
        },
    )


@lru_cache(maxsize=4)
def factorings(graph: Graph, batched: tuple[str, ...]) -> "Factorings":
    return Factorings(graph, batched)


class Factorings:
    """A graph factored for any mesh. Meshes share a factoring unless a rule depends on them."""

    def __init__(self, graph: Graph, batched: Sequence[str] = ()) -> None:
        self.graph = graph
        self._batched = batched
        self._by_width: dict[int, Factored] = {}
        self._by_rules: dict[Hashable, Factored] = {}

    @cached_property
    def _rules(self) -> dict[Op, Rule | None]:
        return {op: rule_for(op) for op in dict.fromkeys(node.op for node in self.graph.nodes)}

    def on(self, mesh: Mesh) -> Factored:
        width = mesh[-1]
        if width not in self._by_width:
            rules = {op: rule and rule.on_width(width) for op, rule in self._rules.items()}
            key = tuple(rules.values())
            if key not in self._by_rules:
                self._by_rules[key] = Factored(self.graph, rules, self._batched)
            self._by_width[width] = self._by_rules[key]
        return self._by_width[width]
