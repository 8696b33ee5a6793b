"""Recurrent layers, split by batch."""

from shardplan.ir.graph import Op, leaves
from shardplan.sharding.registry import register
from shardplan.sharding.rule import Rule, replicated, rule
from shardplan.sharding.rules.terms import whole_dims

_CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@register(*_CELLS)
def layer(op: Op) -> Rule:
    if op.is_tensor("batch_sizes"):
        return replicated(op)
    sequence = ["n", "_", "_"] if op.args["batch_first"] else ["_", "n", "_"]
    return _by_batch(op, sequence, ["_", "n", "_"], [sequence])


@register(*(f"{cell}_cell" for cell in _CELLS))
def cell(op: Op) -> Rule:
    return _by_batch(op, ["n", "_"], ["n", "_"], [])


def _by_batch(op: Op, source: list[str], state: list[str], results: list[list[str]]) -> Rule:
    states = [state] * len(list(leaves(op.args["hx"])))
    weights = [whole_dims(tensor) for tensor in op.inputs[1 + len(states) :]]
    return rule(op, ([source, *states, *weights], [*results, *states]), heavy=True)
