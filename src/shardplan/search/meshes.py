"""The meshes that are searched."""

import math

from shardplan.config import Config
from shardplan.ir.sizes import BATCH
from shardplan.search.problem import Problem, divisors
from shardplan.sharding.layout import Mesh


def meshes(config: Config) -> list[Mesh]:
    """Meshes whose axes end at node boundaries, or divide a node or a group of nodes evenly."""
    if config.search.mesh:
        return [tuple(config.search.mesh)]
    devices, node = config.cluster.devices, config.cluster.domain
    inner = [n for n in divisors(devices) if 1 < n < devices and (node % n == 0 or n % node == 0)]
    # An inner axis of many nodes is of use only where the batch cannot fill the outer one.
    needed = devices // math.gcd(devices, config.batch.global_size)
    widths = [
        n
        for n in inner
        if n <= 2 * max(node, needed) and (n <= node or n >= needed or n == 2 * node)
    ]
    return [(devices,), *((devices // n, n) for n in widths)]


def mirror_serves(problem: Problem, mesh: Mesh, micro_batches: int) -> bool:
    """Whether the mesh with its two axes swapped has the same plans, and is the one to search.

    Inside one NVLink domain all ranks are equally near, so the order of axes matters only where
    both split one sequence. That never pays while one of them has samples to share out.
    """
    if len(mesh) != 2 or problem.config.cluster.has_several_domains:
        return False
    (outer, inner), samples = mesh, problem.sizes(micro_batches)[BATCH]
    if problem.factorings.on(mesh) is not problem.factorings.on((inner, outer)):
        return False
    # People expect the data axis to be the outer one.
    return bool(samples % inner == 0 and (samples % outer != 0 or inner > outer))


def refinements(mesh: Mesh, node: int) -> list[Mesh]:
    """Three-axis meshes that can do all that `mesh` can: its outer axis is cut where it leaves
    a node, or into a few replicas of a large group."""
    outer, inner = mesh if len(mesh) == 2 else (mesh[0], 1)
    within = node // inner if node % inner == 0 else 1
    middles = [n for n in divisors(outer) if 1 < n < outer and n % within == 0]
    chosen = middles[:1] if within > 1 else []
    chosen += [n for n in middles if n * n >= outer][:1]
    return [(outer // n, n, inner) for n in dict.fromkeys(chosen) if inner > 1]
