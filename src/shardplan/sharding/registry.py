"""Which rule belongs to which op."""

from collections.abc import Callable

from shardplan.ir.graph import Op
from shardplan.ir.sizes import quotient
from shardplan.sharding.rule import Rule, RuleMismatchError

RuleFunction = Callable[[Op], Rule | None]
"""Builds the rule for one call, or returns None for a form of the op that it does not cover."""

BUILT_IN: dict[str, RuleFunction] = {}
FROM_USERS: dict[str, RuleFunction] = {}


def register(*names: str) -> Callable[[RuleFunction], RuleFunction]:
    """`linear` stands for every overload of `aten.linear`, `sum.default` for one, and a name
    that starts with `shardplan.` for one of the kernels."""

    def decorate(function: RuleFunction) -> RuleFunction:
        for name in names:
            BUILT_IN[name if name.startswith("shardplan.") else f"aten.{name}"] = function
        return function

    return decorate


def rule_for(op: Op, width: int = 1) -> Rule | None:
    """The rule of `op` on a mesh whose innermost axis has `width` devices."""
    found = _look_up(op)
    if found and found.fallback and quotient(found.sizes.get(found.fallback[0], 1), width) is None:
        return found.fallback[1]
    return found


def rule_names(op: Op) -> tuple[str, ...]:
    """The names under which a rule for `op` may be registered, the most exact first."""
    return (op.name,) if op.is_function else (op.name, op.name.rpartition(".")[0])


def _look_up(op: Op) -> Rule | None:
    import shardplan.sharding.rules  # noqa: F401  The rules import this module.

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
