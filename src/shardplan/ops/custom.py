"""Rules for users' own ops."""

import inspect
from typing import Any

import torch

from shardplan.errors import InputError
from shardplan.ops.names import find_operator
from shardplan.sharding.registry import FROM_USERS, RuleFunction
from shardplan.sharding.rule import parse_spec, rule
from shardplan.trace.decompositions import DECOMPOSITIONS


def register_rule(op: Any, spec: str | RuleFunction, **options: Any) -> None:
    """Say how an op may be split. A later rule for the same op replaces an earlier one.

    Args:
        op: a `torch.autograd.Function` subclass, a torch operator, or the name that a plan lists
            in `ops_without_rule`.
        spec: the op's factors, as in `"... k, n k -> ... n"`; or a function that takes the call,
            an `Op`, and returns `rule(op, ...)` of `shardplan.sharding.rule`, or None to run it
            replicated.
        options: the keyword arguments of `rule`, for a `spec` that is text.
    """
    name = _name_in_graphs(op)
    if name in DECOMPOSITIONS or name.rpartition(".")[0] in DECOMPOSITIONS:
        raise InputError(f"{name} is traced as other ops, so a rule for it would have no effect.")
    if isinstance(spec, str):
        parse_spec(spec)
        try:
            inspect.signature(rule).bind(op, spec, **options)
        except TypeError as error:
            raise InputError(f"The rule of {name} {error}.") from None
        FROM_USERS[name] = lambda call: rule(call, spec, **options)
    elif callable(spec) and not options:
        FROM_USERS[name] = spec
    else:
        raise InputError(
            f"The rule of {name} must be text such as '... d, d -> ... d', or a function that "
            "returns a rule. Only text takes options."
        )


def _name_in_graphs(op: Any) -> str:
    if isinstance(op, type) and issubclass(op, torch.autograd.Function):
        return f"function.{op.__qualname__}"
    if isinstance(op, str) and op.startswith("function."):
        return op
    return str(find_operator(op))
