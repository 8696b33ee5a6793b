"""Ops that work on each element by itself, with broadcasting."""

from shardplan.graph.ir import Op
from shardplan.spmd.registry import register
from shardplan.spmd.rule import Rule, rule

_ARITHMETIC = """
    abs add addcdiv addcmul ceil clamp clamp_max clamp_min cos div erf exp expm1 floor floor_divide
    fmod lerp log log1p log2 maximum minimum max.other min.other mul nan_to_num neg pow reciprocal
    remainder round rsqrt rsub sign sin sqrt square sub
"""
_LOGIC = """
    __and__ __or__ __xor__ bitwise_and bitwise_not bitwise_or eq ge gt isinf isnan le logical_and
    logical_not logical_or lt masked_fill ne where.self where.Scalar where.ScalarOther
    where.ScalarSelf
"""
_ACTIVATIONS = "dropout elu gelu leaky_relu relu sigmoid silu softplus tanh"
_COPIES = "_to_copy alias clone contiguous detach to"


@register(*f"{_ARITHMETIC} {_LOGIC} {_ACTIVATIONS} {_COPIES}".split())
def pointwise(op: Op) -> Rule:
    return rule(op, ([["..."]] * len(op.inputs), [["..."]] * len(op.outputs)))
