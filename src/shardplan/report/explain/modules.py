"""Gathers what a plan says about each module, and finds modules by the names that people type."""

import fnmatch
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from shardplan.config.problems import nearest
from shardplan.errors import InputError
from shardplan.plan.model import ModuleCost, Plan
from shardplan.plan.names import Lookup, compress_ranges, family
from shardplan.report import layouts


@dataclass
class Module:
    name: str
    cost: ModuleCost | None = None
    parameters: list[str] = field(default_factory=list)
    ops: dict[str, dict[str, list[int]] | None] = field(default_factory=dict)
    """Per op, its split, or None where it follows its input."""
    recomputed: dict[str, int] = field(default_factory=dict)
    """Per op, the number of blocks in which it is."""
    offloaded: dict[str, int] = field(default_factory=dict)


def modules_of(plan: Plan) -> list[Module]:
    modules = [Module(name, cost) for name, cost in plan.estimate.modules.items()]
    by_family = defaultdict(list)
    for module in modules:
        by_family[family(module.name)].append(module)

    def owners(path: str) -> list[Module]:
        relatives = by_family[family(path)]
        found = [module for module in relatives if layouts.shared_blocks(path, module.name)]
        if not found:
            found = [Module(path)]
            relatives += found
            modules.extend(found)
        return found

    for name in plan.parameters:
        for module in owners(name.rpartition(".")[0]):
            module.parameters.append(name)
    splits = Lookup(plan.ops)
    for name in {**plan.ops, **plan.alternatives}:
        for module in owners(layouts.module_of(name)):
            module.ops[name] = splits.get(name)
    for policy, entries in plan.schedule.model_dump(include={"recompute", "offload"}).items():
        for entry in entries:
            path, _, op = entry.partition(":")
            for module in owners(path):
                blocks = module.recomputed if policy == "recompute" else module.offloaded
                blocks[op] = blocks.get(op, 0) + layouts.shared_blocks(path, module.name)
    return modules


def layout_of(plan: Plan, module: Module) -> list[str]:
    """One line for its weight, or one for each parameter by name where they differ."""
    words = layouts.parameter_layouts(plan, module.parameters)
    if len(set(words.values())) > 1:
        alike: dict[tuple[str, str], list[str]] = {}
        for name, layout in words.items():
            alike.setdefault((name.rpartition(".")[2], layout), []).append(name)
        varying = Counter(attribute for attribute, _ in alike)
        return [
            f"{', '.join(compress_ranges(names)) if varying[own] > 1 else own}: {layout}"
            for (own, layout), names in alike.items()
        ]
    return list(words.values())[:1]


def find_modules(plan: Plan, query: str) -> list[Module]:
    """The modules at or under `query`: part of a path, a glob, a parameter or an op."""
    modules = modules_of(plan)
    path = layouts.module_of(query.strip()).replace("(model)", "")
    found = [module for module in modules if _is_named(module.name, path)] or [
        module for module in modules if any(_is_named(name, path) for name in module.parameters)
    ]
    if not found:
        guess = nearest(path, _endings(module.name for module in modules))
        advice = f"did you mean {guess}?" if guess else "`shardplan explain PLAN` lists them"
        raise InputError(f"--why {query}: the plan has no such module; {advice}")
    return found


def _is_named(name: str, query: str) -> bool:
    parts, wanted = name.split("."), query.split(".")

    def same(part: str, word: str) -> bool:
        return part == word or (part == "*" and word.isdigit())

    return fnmatch.fnmatchcase(name, query) or any(
        all(map(same, parts[start:], wanted)) for start in range(len(parts) - len(wanted) + 1)
    )


def _endings(names: Iterable[str]) -> list[str]:
    return [name.split(".", cut)[-1] for name in names for cut in range(name.count(".") + 1)]
