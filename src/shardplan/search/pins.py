"""`[search.pin]`: the strategies that remain for the ops of a pinned parameter."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from shardplan.config.problems import nearest
from shardplan.cost.model import CostModel
from shardplan.errors import InputError
from shardplan.program.random_decisions import Requirements
from shardplan.sharding.factored import Factored
from shardplan.sharding.layout import Layout, group_size

Pins = Mapping[str, list[list[int]]]


class ImpossiblePinError(InputError):
    """A pin that this mesh cannot honour. Another mesh may."""


def resolve_pins(pins: Pins, names: Mapping[str, str], ranks: Mapping[str, int]) -> Pins:
    """Per parameter, its pinned mapping. `names` maps every name, tied ones too, to the first."""
    resolved: dict[str, list[list[int]]] = {}
    sources: dict[str, str] = {}
    # An exact name overrides a glob.
    for pattern in sorted(pins, key=lambda pattern: pattern in names):
        found = [names[name] for name in names if name == pattern or fnmatchcase(name, pattern)]
        if not found:
            hint = f" Did you mean {near!r}?" if (near := nearest(pattern, names)) else ""
            raise InputError(f"search.pin: {pattern!r} matches no parameter of the model.{hint}")
        for name in found:
            if len(pins[pattern]) != ranks[name]:
                raise InputError(
                    f"search.pin: {pattern!r} has {len(pins[pattern])} entries, but {name} has "
                    f"{ranks[name]} dims. Give one entry per dim, or narrow the pattern."
                )
            earlier = sources.get(name, pattern)
            if pins[earlier] != pins[pattern] and (earlier in names) == (pattern in names):
                raise InputError(
                    f"search.pin: {earlier!r} and {pattern!r} pin the same tensor, {name}, "
                    "differently. Remove one."
                )
            resolved[name], sources[name] = pins[pattern], pattern
    return resolved


def required_strategies(factored: Factored, pins: Pins, cost_model: CostModel) -> Requirements:
    graph, mesh = factored.graph, cost_model.mesh
    required: Requirements = {}
    for name, mapping in pins.items():
        value, atoms = graph.parameters[name], factored.atoms[graph.parameters[name]]
        if any(axis >= len(mesh) for axes in mapping for axis in axes):
            raise ImpossiblePinError(
                f"search.pin: {name} names an axis that mesh {list(mesh)} lacks."
            )
        wanted = tuple(tuple(axis for axis in axes if mesh[axis] > 1) for axes in mapping)

        def honours(layout: Layout, atoms=atoms, wanted=wanted) -> bool:  # type: ignore[no-untyped-def]
            inner = [atom for span in atoms.spans if len(span) > 1 for atom in span]
            even = all(atoms.sizes[a] % group_size(mesh, layout.splits[a]) == 0 for a in inner)
            return even and atoms.dims_mapping(layout) == wanted

        for position, (index, slot) in enumerate(graph.consumers.get(value, ())):
            signature = factored.signatures[index]
            sizes = [cost_model.number(size) for size in signature.sizes]
            unordered = any(list(axes) != sorted(axes) for axes in wanted)
            options = required.get(index) or signature.strategies(mesh, sizes, any_order=unordered)
            allowed = [strategy for strategy in options if honours(strategy.inputs[slot])]
            if allowed:
                required[index] = allowed
            elif not position:
                factors = " x ".join(
                    str(list(dim) if len(dim) > 1 else (*dim, 1)[0]) for dim in atoms.dims
                )
                raise ImpossiblePinError(
                    f"search.pin: {name} cannot be split as {mapping} on mesh {list(mesh)}. Its "
                    f"dims are {factors}, and {graph.names[index]} would need a dim whole, cut "
                    "through a factor such as an attention head, leave a rank with nothing, or "
                    "disagree with another pin. Pin another dim or axis, or change the mesh."
                )
    return required
