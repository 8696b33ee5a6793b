"""Refuses a config whose sections contradict each other."""

import math
from typing import TYPE_CHECKING

from shardplan.config.cluster import Cluster
from shardplan.config.devices import PRESETS
from shardplan.config.problems import KeyProblem
from shardplan.config.target_checks import check_target

if TYPE_CHECKING:
    from shardplan.config.model import Config, Recipe

_BLACKWELL = ("sm100", "sm120")


def check_sections(config: "Config") -> None:
    if config.recipe:
        _check_recipe(config.recipe, config)
    _check_stages_and_mesh(config)
    _check_block_counts(config)
    _check_matmul(config)
    check_target(config)
    if config.train.tokens and not config.batch.seq_len:
        raise KeyProblem(("train", "tokens"), "needs batch.seq_len; add it, or remove tokens")


def _check_matmul(config: "Config") -> None:
    matmul, cluster = config.train.matmul, config.cluster
    if matmul is None or cluster.is_cpu:
        return
    if not cluster.fp8_flops:
        raise KeyProblem(
            ("train", "matmul"),
            f"{cluster.device} has no fp8 matmuls; remove the key, or plan for a GPU that has "
            "them, such as h100",
        )
    if matmul == "mxfp8" and PRESETS[cluster.device].architecture not in _BLACKWELL:
        raise KeyProblem(
            ("train", "matmul"),
            f'mxfp8 needs a Blackwell GPU, such as b200, and {cluster.device} is none; use "fp8"',
        )


def _check_block_counts(config: "Config") -> None:
    recipe, counts = config.recipe, config.search.recompute_blocks
    key = "search", "recompute_blocks"
    if counts and (recipe is None or config.search.recompute != "full"):
        raise KeyProblem(key, 'needs a [recipe] and search.recompute = "full"; add them')
    if counts and recipe and len(counts) not in (1, recipe.pp):
        raise KeyProblem(key, f"give one number, or one for each of the {recipe.pp} stages")
    parts = recipe.pp * recipe.virtual_stages if recipe else 1
    if recipe and recipe.stage_blocks and len(recipe.stage_blocks) != parts:
        raise KeyProblem(
            ("recipe", "stage_blocks"), f"give one number for each of {parts} virtual stages"
        )


def _check_stages_and_mesh(config: "Config") -> None:
    stages, mesh, cluster = config.search.pipeline_stages, config.search.mesh, config.cluster
    if config.recipe:
        if stages not in (1, config.recipe.pp):
            raise KeyProblem(
                ("search", "pipeline_stages"),
                f"{stages} contradicts the recipe, whose pp is {config.recipe.pp}; remove one",
            )
        stages = config.recipe.pp
    if stages != "auto" and cluster.devices % stages:
        raise KeyProblem(
            ("search", "pipeline_stages"),
            f"{stages} stages cannot have equal shares, as {_devices(cluster)}; use a divisor",
        )
    if not mesh:
        return
    product = math.prod(mesh)
    if cluster.devices % product if stages == "auto" else product * stages != cluster.devices:
        each = "" if stages == 1 else " for each pipeline stage"
        raise KeyProblem(
            ("search", "mesh"),
            f"{mesh} multiplies to {product}{each}, but {_devices(cluster)}; "
            "change one, or remove the mesh to have it searched",
        )


def _devices(cluster: Cluster) -> str:
    return (
        f"the cluster has {cluster.devices} devices "
        f"(nodes = {cluster.nodes}, devices_per_node = {cluster.devices_per_node})"
    )


def _check_recipe_axes(recipe: "Recipe") -> None:
    if math.prod(axis.size for axis in recipe.axes if axis.splits_experts) != recipe.ep:
        others = recipe.dp_replicate * recipe.dp_shard * recipe.cp
        raise KeyProblem(
            ("recipe", "ep"),
            f"{recipe.ep} ranks cannot be carved out of the other degrees; use a divisor of "
            f"dp_replicate x dp_shard x cp = {others}, or tp = {recipe.tp} times such a divisor",
        )


def _check_recipe(recipe: "Recipe", config: "Config") -> None:
    degrees = recipe.model_dump(include={"dp_replicate", "dp_shard", "tp", "cp", "pp"})
    if (product := math.prod(degrees.values())) != config.cluster.devices:
        listed = " x ".join(f"{name} = {degree}" for name, degree in degrees.items())
        raise KeyProblem(
            ("recipe",),
            f"{listed} multiply to {product}, but {_devices(config.cluster)}; make them equal",
        )
    if recipe.virtual_stages > 1 and recipe.pp == 1:
        raise KeyProblem(
            ("recipe", "virtual_stages"), "needs pipeline stages; set pp, or remove it"
        )
    if recipe.offload_inputs and (config.train.other_trainer or config.search.recompute != "full"):
        problem = 'needs search.recompute = "full", and no other train.target; or remove it'
        raise KeyProblem(("recipe", "offload_inputs"), problem)
    if recipe.schedule and recipe.pp == 1:
        raise KeyProblem(("recipe", "schedule"), "needs pipeline stages; set pp, or remove it")
    if recipe.schedule and (recipe.schedule == "interleaved") != (recipe.virtual_stages > 1):
        needed = "above 1" if recipe.schedule == "interleaved" else "= 1"
        problem = f"{recipe.schedule} needs virtual_stages {needed}; change one of the two"
        raise KeyProblem(("recipe", "schedule"), problem)
    _check_recipe_axes(recipe)
    mesh = config.search.mesh
    if mesh and ([size for size in mesh if size > 1] or [1]) != recipe.mesh_shape:
        raise KeyProblem(
            ("search", "mesh"),
            f"{mesh} contradicts the recipe, whose mesh is {recipe.mesh_shape}; remove one",
        )
    if config.search.pin:
        raise KeyProblem(
            ("search", "pin"), "a recipe fixes every layout; remove the pins or the recipe"
        )
    data_ranks, micro_batches = recipe.data_ranks, config.batch.micro_batches or 1
    if config.batch.global_size % (data_ranks * micro_batches):
        each = f" with {micro_batches} micro-batches each" if micro_batches > 1 else ""
        raise KeyProblem(
            ("batch", "global_size"),
            f"{config.batch.global_size} samples do not divide over the recipe's {data_ranks} "
            f"data ranks{each}; use a multiple of {data_ranks * micro_batches}",
        )
