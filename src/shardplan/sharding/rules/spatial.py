"""Convolution, pooling and resampling. Neighbours in space stay on one rank."""

from shardplan.ir.graph import Op
from shardplan.sharding.registry import register
from shardplan.sharding.rule import Call, Rule, Shard, rule, with_arguments
from shardplan.sharding.rules.terms import batched, of_each_plane, skipped_when_empty


def _in_dims(*patterns: str, counts: str = "123") -> list[str]:
    return [pattern.format(count) for pattern in patterns for count in counts]


@register("convolution", *_in_dims("conv{}d", "conv_transpose{}d"))
def convolution(op: Op) -> Rule:
    space = ["_"] * (len(op.shape("weight")) - 2)
    taken, made = ("g", "i"), ("g", "o")
    transposed = op.args.get("transposed", "transpose" in op.kind)
    weight = [taken, "o", *space] if transposed else [made, "i", *space]
    return rule(
        op,
        ([["...", taken, *space], weight, [made]], [["...", made, *space]]),
        sizes={"g": op.args["groups"]},
        addends=["bias"],
        rewrite=lambda shard: with_arguments(op, groups=shard.size("g")),
        heavy=True,
    )


@register(*_in_dims("avg_pool{}d", "max_pool{}d", "max_pool{}d_with_indices"))
@register(*_in_dims("adaptive_avg_pool{}d", "adaptive_max_pool{}d"))
@register(*_in_dims("max_unpool{}d", counts="23"))
def pool(op: Op) -> Rule:
    return of_each_plane(op, int(next(filter(str.isdigit, op.kind))))


@register(*_in_dims("upsample_nearest{}d", "_upsample_nearest_exact{}d"))
@register("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d")
@register("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")
@register(*_in_dims("fractional_max_pool{}d", counts="23"))
def resample(op: Op) -> Rule:
    space = int(next(filter(str.isdigit, op.kind)))
    leading = len(op.inputs[0].shape) - space
    # Without a batch dim, fractional pooling's samples still have one.
    return skipped_when_empty(op, batched(op, leading if leading == 2 else 0), "b1")


@register("grid_sampler", "grid_sampler_2d")
def grid_sample(op: Op) -> Rule:
    space = " _" * (len(op.shape("input")) - 2)
    return rule(op, f"n c {space}, n ... _ -> n c ...")


@register("affine_grid_generator")
def affine_grid(op: Op) -> Rule:
    def with_own_rows(shard: Shard) -> Call:
        return with_arguments(op, size=(shard.size("n"), *op.args["size"][1:]))

    space = " _" * (len(op.args["size"]) - 2)
    return rule(op, f"n _ _ -> n {space} _", rewrite=with_own_rows)


@register("im2col")
def patches(op: Op) -> Rule:
    sizes = {"c": op.shape("self")[-3]}
    return rule(op, "... c _ _ -> ... (c patch) _", sizes=sizes, whole=["patch"])


@register("col2im")
def from_patches(op: Op) -> Rule:
    sizes = {"c": op.outputs[0].shape[-3]}
    return rule(op, "... (c patch) _ -> ... c _ _", sizes=sizes, whole=["patch"])


@register("pixel_shuffle", "pixel_unshuffle")
def pixel_shuffle(op: Op) -> Rule:
    factor = op.args.get("upscale_factor") or op.args["downscale_factor"]
    deep, wide = "... (c block) h w", "... c (h down) (w across)"
    sizes = {"block": factor**2, "down": factor, "across": factor}
    spec = f"{deep} -> {wide}" if op.kind == "pixel_shuffle" else f"{wide} -> {deep}"
    return skipped_when_empty(op, rule(op, spec, sizes=sizes, whole=sizes))


@register("channel_shuffle", "native_channel_shuffle")
def channel_shuffle(op: Op) -> Rule:
    return rule(op, "n _ ... -> n _ ...")
