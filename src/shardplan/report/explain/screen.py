"""A plan's explanation for a terminal."""

from rich.console import Group, RenderableType

from shardplan.plan.model import Plan
from shardplan.report import facts
from shardplan.report.explain import tables
from shardplan.report.explain.bottleneck import bottleneck
from shardplan.report.explain.modules import Module, modules_of
from shardplan.report.summary import costs
from shardplan.report.terminal import labelled, plain, titled

_HOW_TO_READ = (
    "Each split is priced with every other decision left as it is. out[N] is dim N of the op's "
    "result, and in1[N] dim N of its second input. In [N.M], dim N is a product, and M one of "
    "its factors."
)
_NONE_PRICED = (
    "The plan prices no other split here. A solved plan does so for matmuls, convolutions, "
    "attention and embeddings."
)


def explain_screen(plan: Plan) -> RenderableType:
    modules = tables.narrow_modules(plan, modules_of(plan))
    return Group(
        labelled([*facts.setting(plan), *facts.schedule(plan)]),
        titled([modules, *tables.stages(plan), tables.collectives(plan), tables.recipes(plan)]),
        "",
        costs(plan),
        "",
        labelled([*facts.outcome(plan), ("Bottleneck", bottleneck(plan).words)]),
    )


def why_screen(plan: Plan, modules: list[Module]) -> RenderableType:
    priced = tables.alternatives(plan, modules)
    return Group(
        labelled([*facts.setting(plan), ("Memory", facts.memory_headline(plan))]),
        titled([tables.narrow_modules(plan, modules), *priced]),
        "",
        plain(_HOW_TO_READ if priced else _NONE_PRICED),
    )
