"""A plan's modules, collectives, recipes and alternatives as tables."""

from collections.abc import Sequence

from shardplan.config.units import format_bytes, format_seconds
from shardplan.plan.model import Alternative, Plan
from shardplan.report import figures, layouts
from shardplan.report.explain.modules import Module, layout_of
from shardplan.report.sections import Cell, Figure, Section
from shardplan.report.text import clauses, module_label, percent, signed

MODULE_NOTE = (
    "For one step on one device of each pipeline stage, over all of a module's repeats. Network "
    "time includes what computation hides. Activations are those kept for one micro-batch. Weights "
    "that travel together share one collective, which each of them counts."
)


def seconds(amount: float) -> Figure:
    return Figure(amount, format_seconds(amount) if amount else "0")


def size(amount: float) -> Figure:
    return Figure(amount, format_bytes(amount) if amount else "0")


def choices(plan: Plan, module: Module) -> list[str]:
    """A module's layout, collectives and schedule, in a few lines."""
    lines = layout_of(plan, module)
    if module.cost and module.cost.collectives:
        lines[-1:] = ["; ".join([*lines[-1:], ", ".join(module.cost.collectives)])]
    cost = module.cost
    repeats = cost.repeats if cost else 1
    if module.recomputed:
        amount = f" {format_bytes(cost.recomputed_bytes)}" if cost and cost.recomputed_bytes else ""
        lines.append(f"recomputes{amount}: {_ops_words(module.recomputed, repeats)}")
    if module.offloaded:
        amount = f" {format_bytes(cost.offloaded_bytes)} a step" if cost else ""
        lines.append(f"offloads{amount}: {_ops_words(module.offloaded, repeats)}")
    return lines


def _ops_words(blocks: dict[str, int], repeats: int) -> str:
    """Such as "mul, silu (56 of 80); add"."""
    return "; ".join(
        ", ".join(op for op in blocks if blocks[op] == count)
        + (f" ({count} of {repeats})" if count < repeats else "")
        for count in sorted(set(blocks.values()))
    )


def repeated_label(module: Module) -> str:
    repeats = module.cost.repeats if module.cost else 1
    return module_label(module.name) + (f" ×{repeats}" if repeats > 1 else "")


def cost_cells(module: Module) -> list[Cell]:
    if (cost := module.cost) is None:
        return [""] * 4
    return [
        seconds(cost.compute_s + cost.recompute_s),
        seconds(cost.network_s),
        size(cost.state_bytes),
        size(cost.activation_bytes),
    ]


COST_HEADERS = ["Compute", "Network", "State", "Activations"]


def narrow_modules(plan: Plan, modules: list[Module]) -> Section:
    """With each module's choices under its name, to fit a terminal."""
    rows = [
        [
            [repeated_label(module), *(f"  {line}" for line in choices(plan, module))],
            *cost_cells(module),
        ]
        for module in modules
    ]
    return Section("Modules", ["Module", *COST_HEADERS], rows, MODULE_NOTE)


def wide_modules(plan: Plan, modules: list[Module]) -> Section:
    rows = [
        [repeated_label(module), choices(plan, module), *cost_cells(module)] for module in modules
    ]
    return Section("Modules", ["Module", "Choices", *COST_HEADERS], rows, MODULE_NOTE)


def ops(plan: Plan, modules: list[Module]) -> Section:
    rows: list[Sequence[Cell]] = []
    for module in modules:
        names = {name: name.partition(":")[2] for name in module.ops}
        for op in {**module.recomputed, **module.offloaded}:
            if op not in names.values():
                names[f"{module.name}:{op}"] = op
        for name, op in names.items():
            policies = {"recomputed": module.recomputed, "offloaded": module.offloaded}
            extra = min((a.extra_time_s for a in plan.alternatives.get(name, [])), default=None)
            rows.append(
                [
                    name,
                    _chosen_split(plan, module, name),
                    ", ".join(
                        f"{policy} ×{ops[op]}" for policy, ops in policies.items() if op in ops
                    ),
                    "" if extra is None else Figure(extra, signed(extra, format_seconds)),
                    seconds(figures.module_time(module.cost)) if module.cost else "",
                ]
            )
    unique = list({str(row[0]): row for row in rows}.values())
    headers = ["Op", "Split", "For backward", "Next best split", "Its module's time"]
    note = "An op that is not listed follows the layout of its main input, and is kept."
    return Section("Ops", headers, unique, note)


def _chosen_split(plan: Plan, module: Module, op: str) -> str:
    if (split := module.ops.get(op)) is not None:
        return layouts.split_words(plan, op, split)
    _, is_change, slot = op.rpartition(":")[2].partition("<")
    return f"the reshard of input {slot}" if is_change else "follows its input"


def collectives(plan: Plan) -> Section:
    def over(axes: list[int]) -> str:
        crosses = any(layouts.crosses_nodes(plan, axis) for axis in axes)
        link = "across nodes" if crosses else "inside a node"
        return f"{layouts.axes_words(plan, axes)}, {link}" if axes else "pipeline stages"

    rows: list[Sequence[Cell]] = [
        (
            collective.kind,
            over(collective.axes),
            Figure(collective.count, f"{collective.count:,}"),
            size(collective.bytes),
            seconds(collective.time_s),
        )
        for collective in sorted(plan.estimate.collectives, key=lambda c: -c.time_s)
    ]
    return Section("Collectives", ["Kind", "Over", "Count", "Bytes", "Time"], rows)


def stages(plan: Plan) -> list[Section]:
    rows: list[Sequence[Cell]] = [
        (Figure(n, str(n)), each.modules, seconds(each.busy_s), size(each.peak_memory_bytes))
        for n, each in enumerate(plan.estimate.stages)
    ]
    return [Section("Pipeline stages", ["Stage", "Modules", "Busy", "Peak"], rows)] if rows else []


def recipes(plan: Plan) -> Section:
    estimate = plan.estimate

    def row(name: Cell, step_time_s: float, peak: int, fits: bool) -> Sequence[Cell]:
        extra = figures.ratio(step_time_s - estimate.step_time_s, estimate.step_time_s)
        relative = Figure(extra, signed(extra, percent))
        return name, seconds(step_time_s), relative, size(peak), "yes" if fits else "no"

    own = row(
        "this plan", estimate.step_time_s, estimate.peak_memory_bytes, figures.headroom(plan) >= 0
    )
    rows = [
        row(
            [b.name, *([f"  {b.settings}"] if b.settings else [])],
            b.step_time_s,
            b.peak_memory_bytes,
            b.fits,
        )
        for b in sorted(plan.baselines, key=lambda b: (not b.fits, b.step_time_s))
    ]
    headers = ["Recipe", "Step", "Against plan", "Peak", "Fits"]
    note = "Each is tuned by the same simulator. Only the fastest get a chunked loss and offload."
    return Section("Hand recipes", headers, [own, *rows] if rows else [], note)


def why_not(plan: Plan, alternative: Alternative) -> str:
    over = alternative.extra_memory_bytes - figures.headroom(plan)
    if over > 0 and alternative.extra_memory_bytes > 0:
        return f"{format_bytes(over)} over the limit"
    if alternative.extra_time_s > 0:
        share = figures.ratio(alternative.extra_time_s, plan.estimate.step_time_s)
        return f"{percent(share) if share >= 0.001 else 'under 0.1%'} slower"
    return "a tie" if alternative.extra_time_s == 0 else "faster, and fits"


def _alternatives(plan: Plan, module: Module, op: str) -> Section:
    rows: list[Sequence[Cell]] = [(clauses(_chosen_split(plan, module, op)), "", "", "chosen")]
    rows += [
        (
            clauses(layouts.split_words(plan, op, other.split)),
            Figure(other.extra_time_s, signed(other.extra_time_s, format_seconds)),
            Figure(other.extra_memory_bytes, signed(other.extra_memory_bytes, format_bytes)),
            why_not(plan, other),
        )
        for other in plan.alternatives[op]
    ]
    return Section(op, ["Split", "Step time", "Memory", "Verdict"], rows)


def alternatives(plan: Plan, modules: list[Module]) -> list[Section]:
    """One table for each op whose other splits the plan prices."""
    owners = {op: module for module in modules for op in module.ops if plan.alternatives.get(op)}
    return [_alternatives(plan, module, op) for op, module in owners.items()]
