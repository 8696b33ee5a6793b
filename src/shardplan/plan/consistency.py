"""Checks between a plan's fields, which a hand edit or a merge can leave at odds."""

import math
from collections import defaultdict
from collections.abc import Mapping

from shardplan.config.problems import KeyPath, KeyProblem
from shardplan.config.values import check_axes
from shardplan.errors import InputError
from shardplan.plan.model import Parameter, Plan
from shardplan.plan.names import check_ranges


def check_consistency(plan: Plan) -> None:
    """Raises `KeyProblem` for the first field that contradicts another."""
    _check_mesh(plan)
    mesh_axes = len(plan.mesh.shape)
    for name, parameter in plan.parameters.items():
        _check_parameter(("parameters", name), parameter, mesh_axes)
    for name, split in plan.ops.items():
        _check_split(("ops", name), split, mesh_axes)
    for name, alternatives in plan.alternatives.items():
        for index, alternative in enumerate(alternatives):
            _check_split(("alternatives", name, index, "split"), alternative.split, mesh_axes)
    for index, collective in enumerate(plan.estimate.collectives):
        check_axes(("estimate", "collectives", index, "axes"), [collective.axes], mesh_axes)
    _check_pipeline(plan)
    for field in ("recompute", "offload", "offload_optimizer"):
        try:
            check_ranges(getattr(plan.schedule, field))
        except InputError as error:
            raise KeyProblem(("schedule", field), str(error)) from None


def _check_mesh(plan: Plan) -> None:
    shape, devices = plan.mesh.shape, plan.config.cluster.devices
    if (product := math.prod(shape)) * plan.pipeline_stages != devices:
        stages = f" in {plan.pipeline_stages} stages" if plan.pipeline_stages > 1 else ""
        raise KeyProblem(
            ("mesh", "shape"),
            f"{shape} multiplies to {product}, but the cluster has {devices} devices{stages}",
        )
    for field in ("data_axes", "context_axes", "expert_axes"):
        check_axes(("mesh", field), [getattr(plan.mesh, field)], len(shape))

    samples = plan.config.batch.global_size
    data_ranks = math.prod(shape[axis] for axis in plan.mesh.data_axes)
    if samples % data_ranks:
        raise KeyProblem(
            ("mesh", "data_axes"),
            f"{data_ranks} data ranks do not divide the batch of {samples} samples",
        )
    if (rows := samples // data_ranks) % plan.micro_batches:
        raise KeyProblem(
            ("micro_batches",),
            f"{plan.micro_batches} does not divide the {rows} samples of each data rank",
        )


def _check_pipeline(plan: Plan) -> None:
    stages, pipeline = plan.pipeline_stages, plan.pipeline
    parts = len(pipeline.cuts) + 1 if pipeline else 1
    if parts % stages or (pipeline and stages == 1):
        raise KeyProblem(("pipeline",), f"{parts} virtual stages do not divide among {stages}")
    if pipeline and (pipeline.schedule == "interleaved") != (parts > stages):
        raise KeyProblem(
            ("pipeline", "schedule"), f"does not suit {parts} virtual stages on {stages}"
        )
    if plan.micro_batches < stages or (parts > stages and plan.micro_batches % stages):
        amount = "a multiple of" if parts > stages else "at least"
        raise KeyProblem(("micro_batches",), f"must be {amount} the {stages} pipeline stages")


def _check_parameter(key: KeyPath, parameter: Parameter, mesh_axes: int) -> None:
    dims = len(parameter.shape)
    for field in ("dims_mapping", "stored_dims_mapping"):
        mapping = getattr(parameter, field)
        if len(mapping) != dims:
            raise KeyProblem(
                (*key, field),
                f"needs one entry per dim of the shape {parameter.shape}, but has {len(mapping)}",
            )
        check_axes((*key, field), mapping, mesh_axes)
    for dim, factors in (parameter.factors or {}).items():
        if dim not in map(str, range(dims)):
            raise KeyProblem((*key, "factors"), f"the shape {parameter.shape} has no dim {dim!r}")
        check_axes((*key, "factors", dim), [factor.axes for factor in factors], mesh_axes)


def _check_split(key: KeyPath, split: Mapping[str, list[int]], mesh_axes: int) -> None:
    axes_by_tensor = defaultdict(list)
    for dim, axes in split.items():
        axes_by_tensor[dim.partition("[")[0]].append(axes)
    for groups in axes_by_tensor.values():
        check_axes(key, groups, mesh_axes)
