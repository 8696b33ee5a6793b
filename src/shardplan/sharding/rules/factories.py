"""Ops that make a tensor from nothing."""

from shardplan.ir.graph import Op
from shardplan.sharding.registry import register
from shardplan.sharding.rule import Rule, replicated, rule, with_arguments


@register("full", "ones", "zeros", "rand", "randn", "randint", "normal.float_float")
def filled(op: Op) -> Rule:
    """Each rank makes its own part, since no element depends on its position."""
    return rule(
        op, ([], [["..."]]), rewrite=lambda shard: with_arguments(op, size=shard.output_shape())
    )


@register("arange", "eye", "linspace", "logspace", "randperm", "scalar_tensor")
@register("tril_indices", "triu_indices", "fft_fftfreq", "fft_rfftfreq")
@register("bartlett_window", "blackman_window", "hamming_window", "hann_window", "kaiser_window")
def positional(op: Op) -> Rule:
    return replicated(op)
