"""The table of ops: for each, the function that builds its sharding rule, and its traits.

The search, the cost model and the runtime never test an op's name. They ask `has_trait`, so a new
op needs only a function in `sharding/rules/`, registered with the traits that it has.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from typing import Literal

from shardplan.ir.graph import Op, op_kind
from shardplan.sharding.rule import Rule, RuleMismatchError

RuleFunction = Callable[[Op], Rule | None]
"""Builds the rule for one call, or returns None for a form of the op that it does not cover."""

Trait = Literal[
    "attention",  # Selective recomputation keeps its result.
    "eager",  # A part of the model that runs as its own code does.
    "experts",  # A layer of experts. Its argument `up` has one matrix for each.
    "scan",  # It runs along the sequence. Its argument `package` names who has its GPU kernel.
    "gpu_kernel",  # On a GPU it has other code than its reference, which a CPU runs.
    "projection",  # A source times a weight, with an optional bias, as `linear` and `addmm` are.
    "lookup",  # It reads a few rows of its weight, as an embedding does.
    "vocabulary",  # Tensor parallelism splits its weight by vocabulary.
    "chunked",  # It works in `chunks` parts, and computes each part again in backward.
    "elementwise",  # Each element of its result comes from that element of each input.
    "fusible",  # Inductor writes its own loop for it, and joins that with its neighbours'.
    "reducing",  # In such a loop it is a reduction.
    "cross_entropy",  # It makes a loss's terms from logits.
    "cast",  # It only changes the dtype or the device.
    "copy",  # It only copies or repeats its input's elements.
    "view_or_copy",  # It is a view where the input's strides allow, and a copy elsewhere.
    "strict_view",  # It fails where the input's strides do not allow a view.
]

BUILT_IN: dict[str, RuleFunction] = {}
FROM_USERS: dict[str, RuleFunction] = {}
_TRAITS: dict[str, set[Trait]] = defaultdict(set)


def register(*names: str, traits: Iterable[Trait] = ()) -> Callable[[RuleFunction], RuleFunction]:
    """Make the decorated function the rule of these ops.

    `linear` stands for every overload of `aten.linear`, `sum.default` for one overload, and a
    name that starts with `shardplan.` for one of the kernels in `sharding/kernels/`.
    """

    def decorate(function: RuleFunction) -> RuleFunction:
        for name in names:
            BUILT_IN[_full_name(name)] = function
        add_traits(*names, traits=traits)
        return function

    return decorate


def add_traits(*names: str, traits: Iterable[Trait]) -> None:
    """Give traits to some ops of a family, or to a kernel that a rule's rewrite calls."""
    for name in names:
        _TRAITS[_full_name(name)].update(traits)


def has_trait(op: Op | str, trait: Trait) -> bool:
    """`op` may also be the full name of an op, such as the one that a strategy calls."""
    return trait in _traits_of(op if isinstance(op, str) else op.name)


def rule_for(op: Op, width: int = 1) -> Rule | None:
    """The rule of `op` on a mesh whose innermost axis has `width` devices."""
    found = _look_up(op)
    return found and found.on_width(width)


def rule_names(op: Op) -> tuple[str, ...]:
    """The names under which a rule for `op` may be registered, the most exact first."""
    return (op.name,) if op.is_function else (op.name, _without_overload(op.name))


def _look_up(op: Op) -> Rule | None:
    _load_rules()
    names = rule_names(op)
    for name in names:
        if name in FROM_USERS:
            return FROM_USERS[name](op)
    for name in names:
        if name in BUILT_IN:
            try:
                return BUILT_IN[name](op)
            except RuleMismatchError:
                # Two sizes are equal for this input only, so the dims cannot be split together.
                return None
    return None


@cache
def _traits_of(name: str) -> frozenset[Trait]:
    _load_rules()
    traits = _TRAITS[name] | _TRAITS[_without_overload(name)]
    if "attention" in op_kind(name):
        traits.add("attention")  # A user's own attention kernel is known by its name alone.
    return frozenset(traits)


@cache
def _load_rules() -> None:
    import_module("shardplan.sharding.rules")  # Not at the top, since the rules import this module.


def _full_name(name: str) -> str:
    return name if name.startswith("shardplan.") else f"aten.{name}"


def _without_overload(name: str) -> str:
    return name.rpartition(".")[0]
