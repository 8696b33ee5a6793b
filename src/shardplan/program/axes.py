"""What a plan uses each mesh axis for, beyond feeding its ranks different rows."""

from collections import Counter

from shardplan.program.decisions import Decisions
from shardplan.sharding.signature import Strategy


def context_axes(decisions: Decisions) -> list[int]:
    """Those over which attention splits its queries, or most heavy ops split the sequence."""
    heavy = Counter(s for s in decisions.strategies if s.signature.rule.heavy)
    votes: Counter[int] = Counter()
    for strategy, count in heavy.items():
        signature = strategy.signature
        axes = {a for factor in signature.length_factors for a in strategy.splits[factor]}
        votes.update(dict.fromkeys(axes, heavy.total() if signature.rule.queries else count))
    return sorted(axis for axis, count in votes.items() if 2 * count > heavy.total())


def expert_axes(decisions: Decisions) -> list[int]:
    """Those over which tokens travel to their experts."""
    routing: set[Strategy] = {s for s in decisions.strategies if s.signature.rule.senders}
    return sorted({axis for strategy in routing for axis in strategy.exchange_axes})
