"""Matrix products."""

from shardplan.graph.ir import Op
from shardplan.spmd.registry import register
from shardplan.spmd.rule import Rule, rule


@register("linear")
def linear(op: Op) -> Rule:
    n = "n" * (len(op.shape("weight")) - 1)
    bias = f"... {n}" if op.is_tensor("bias") and op.shape("bias") else ""
    return rule(op, f"... k, {n} k, {bias} -> ... {n}", addends=["bias"], heavy=True)


@register("matmul", "mm", "bmm", "mv", "dot")
def matmul(op: Op) -> Rule:
    left, right = (len(tensor.shape) > 1 for tensor in op.inputs)
    m, n = "m" * left, "n" * right
    return rule(op, f"... {m} k, ... k {n} -> ... {m} {n}", heavy=True)


@register("addmm", "baddbmm")
def add_matmul(op: Op) -> Rule:
    bias = ["", "n", "... m n"][min(len(op.shape("self")), 2)]
    return rule(op, f"{bias}, ... m k, ... k n -> ... m n", addends=["self"], heavy=True)
