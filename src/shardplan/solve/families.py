"""The hand recipes that suit a cluster, a mesh or a config."""

from collections.abc import Iterator

from shardplan.solve.recipes import Roles
from shardplan.solve.setting import Setting, divisors
from shardplan.spmd.layout import Mesh, group_size, real_axes


def families(setting: Setting) -> dict[str, list[Roles]]:
    """Per baseline, the degrees to try."""
    cluster = setting.config.cluster
    devices, node = cluster.devices, cluster.devices_per_node
    widths = [n for n in divisors(devices) if n > 1 and (node % n == 0 or n == 2 * node)]
    # Past two nodes, tensor parallelism is a last resort for a batch smaller than the cluster.
    widths += [
        n for n in divisors(devices) if setting.config.batch.global_size % (devices // n) == 0
    ][:1]
    groups = [
        n for n in divisors(devices) if 1 < n < devices and (n % node == 0 or devices <= node)
    ]
    of = Roles.of_degrees
    return {
        "DDP": [of(devices, 1, 1, False, 1)],
        "ZeRO-1": [of(1, devices, 1, False, 1)],
        "FSDP": [of(1, devices, 1, False, 3)],
        "HSDP": [of(devices // n, n, 1, False, 3) for n in groups],
        "FSDP x TP": [of(1, devices // n, n, False, 3) for n in dict.fromkeys(widths) if n > 1],
        "FSDP x TP + SP": [of(1, devices // n, n, True, 3) for n in dict.fromkeys(widths) if n > 1],
    }


def recipes_on(mesh: Mesh) -> Iterator[Roles]:
    """The recipes that can be laid on a given mesh."""
    axes = real_axes(mesh)
    for tensor_axis in (None, *axes[-1:]):
        data = tuple(axis for axis in axes if axis != tensor_axis)
        for first in range(len(data) + 1):
            for stage in (3, 1) if data[first:] else (1,):
                for sequence in (False, True) if tensor_axis is not None else (False,):
                    yield Roles(mesh, data[first:], tensor_axis, sequence, stage)


def configured(setting: Setting) -> Roles:
    recipe = setting.config.recipe
    assert recipe is not None
    degrees = recipe.dp_replicate, recipe.dp_shard, recipe.tp
    return Roles.of_degrees(*degrees, recipe.sequence_parallel, recipe.zero_stage)


def degrees(roles: Roles) -> list[str]:
    """As a `[recipe]` would give them."""
    mesh = roles.mesh
    shard = group_size(mesh, roles.shard_axes)
    tp = 1 if roles.tensor_axis is None else mesh[roles.tensor_axis]
    named = {
        "dp_replicate": group_size(mesh, roles.data_axes) // shard,
        "dp_shard": shard,
        "tp": tp,
    }
    return [f"{name}={degree}" for name, degree in named.items() if degree > 1]
