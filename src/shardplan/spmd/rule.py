"""The released home of the rule API, which now lives in `shardplan.sharding.rule`."""

from shardplan.sharding.rule import (
    Call,
    Dim,
    Reduction,
    Rewrite,
    Rule,
    RuleMismatchError,
    Shard,
    Term,
    parse_spec,
    replicated,
    rule,
    with_arguments,
)

__all__ = [
    "Call",
    "Dim",
    "Reduction",
    "Rewrite",
    "Rule",
    "RuleMismatchError",
    "Shard",
    "Term",
    "parse_spec",
    "replicated",
    "rule",
    "with_arguments",
]
