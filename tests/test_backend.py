"""Which kernel an op gets on the declared device, and what the plan makes of that."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from harness import on_mesh, plan_for, problem_for
from pool import gpus, on_ranks
from test_cuda_path import for_gpus, recipe_plan
from torch import nn
from torch.nn import functional as F

from shardplan.backend import CUDA, GLOO, Attention, GroupedMatmul, backend_for
from shardplan.config.cluster import Cluster
from shardplan.config.devices import PRESETS
from shardplan.cost.communicators import communicator_bytes, limit_that_holds, tensor_limit
from shardplan.errors import NoPlanFitsError
from shardplan.plan.model import Source
from shardplan.search.planner import solve
from shardplan.search.problem import Problem
from shardplan.sharding.kernels import grouped
from shardplan.trace.inputs import Inputs, Placeholder
from shardplan.trace.tracer import trace

USUAL = Attention("bfloat16", 128, 128, causal="square")


def cluster_of(device="h100", **keys):
    return Cluster.model_validate({"device": device, **keys})


@pytest.mark.parametrize(
    ("device", "changes", "kernel"),
    [
        ("h100", {}, "cudnn"),
        ("b200", {"heads": "grouped"}, "cudnn"),
        ("h100", {"dropout": 0.1}, "flash"),
        ("h100", {"causal": "lower-right"}, "flash"),
        ("h100", {"key_size": 192}, "cudnn"),
        ("h100", {"key_size": 256, "value_size": 256}, "flash"),
        ("h100", {"key_size": 512, "value_size": 512}, "memory-efficient"),
        ("h100", {"key_size": 512, "value_size": 512, "heads": "grouped"}, "math"),
        ("h100", {"mask": "trained", "causal": None}, "memory-efficient"),
        ("h100", {"dtype": "float32"}, "memory-efficient"),
        ("h100", {"dtype": "float32", "key_size": 6, "value_size": 6}, "math"),
        ("h100", {"heads": "irregular"}, "math"),
        ("a100-80gb", {}, "flash"),
        ("a100-80gb", {"key_size": 192}, "memory-efficient"),
        ("a100-80gb", {"mask": "fixed", "causal": None, "heads": "grouped"}, "math"),
        ("l40s", {"key_size": 224, "value_size": 224}, "memory-efficient"),
        ("mi300x", {"key_size": 192}, "math"),
        ("cpu", {"dropout": 0.1}, "math"),
    ],
)
def test_attention_kernels(device, changes, kernel):
    assert backend_for(cluster_of(device)).kernel_for(replace(USUAL, **changes)).name == kernel


def test_with_no_chip_named_a_kernel_is_fused_only_if_it_is_on_all():
    assert CUDA.kernel_for(replace(USUAL, heads="grouped")).is_fused
    assert not CUDA.kernel_for(replace(USUAL, heads="grouped", key_size=192)).is_fused


@pytest.mark.parametrize(
    "changes",
    [{}, {"dropout": 0.5}, {"value_size": 8}, {"mask": "fixed"}, {"mask": "trained"}],
    ids=str,
)
def test_the_cpus_rules_are_torchs_own(changes):
    call = replace(Attention("float32", 16, 16), **changes)
    query, value = torch.randn(2, 3, 5, call.key_size), torch.randn(2, 3, 5, call.value_size)
    mask = torch.zeros(5, 5, requires_grad=call.mask == "trained") if call.mask else None
    choice = torch._fused_sdp_choice(query, query, value, mask, call.dropout)
    assert GLOO.kernel_for(call).is_fused == (choice != int(nn.attention.SDPBackend.MATH))


def llama_on(device, precision="bf16-mixed", seq_len=12, **args):
    config = on_mesh("llama", (1,), 2, recipe={}, batch={"micro_batches": 1, "seq_len": seq_len})
    data = config.model_dump(exclude={"cluster"})
    data["cluster"] = {"device": device, "devices_per_node": 1}
    data["model"]["args"] |= {"num_hidden_layers": 1, "max_position_embeddings": seq_len, **args}
    data["train"]["precision"] = precision
    data["search"] |= {"recompute": "none", "offload": False}
    return type(config).model_validate(data)


@pytest.mark.parametrize(("head_dim", "is_grouped"), [(256, True), (512, False)])
def test_heads_stay_grouped_only_where_a_fused_kernel_takes_them(head_dim, is_grouped):
    config = llama_on("h100", head_dim=head_dim)
    (attention,) = (n.op for n in problem_for(config).graph.nodes if "attention" in n.op.kind)
    assert attention.args["enable_gqa"] == is_grouped
    assert plan_for(config).estimate.quadratic_attention == []


def test_a_plan_on_the_quadratic_kernel_says_so_and_pays_for_it():
    fused, unfused = (plan_for(llama_on("h100", "fp32", 2048, head_dim=size)) for size in (8, 6))
    assert fused.estimate.quadratic_attention == []
    assert unfused.estimate.quadratic_attention == [
        "model.layers.0.self_attn:scaled_dot_product_attention"
    ]
    scores = 2 * 4 * 2048**2 * 4
    assert fused.estimate.peak_memory_bytes < scores < unfused.estimate.peak_memory_bytes


def test_experts_are_a_loop_on_older_chips():
    def seconds(architecture):
        config = for_gpus(on_mesh("mixtral", (1,), recipe={}), "bf16-mixed")
        with mock.patch.dict(
            PRESETS, {"h100-sxm": replace(PRESETS["h100-sxm"], architecture=architecture)}
        ):
            problem = Problem(config, problem_for(config).trace)
            return solve(problem, Source(config=".")).estimate.step_time_s

    assert backend_for(cluster_of("a100-80gb")).kernel_for(GroupedMatmul("bfloat16")).name == "loop"
    assert seconds("sm80") > seconds("sm90")


def as_on_blackwell(left, right, offs):
    """Leaves the matrices of empty groups unwritten, forward and backward."""
    result = F.grouped_mm(left, right, offs=offs)
    is_empty = (offs.diff(prepend=offs.new_zeros(1)) == 0).view(-1, 1, 1)
    if right.dim() == 2:
        return result.masked_fill(is_empty, torch.nan)
    if right.requires_grad:
        right.register_hook(lambda grad: grad.masked_fill(is_empty, torch.nan))
    return result


def test_experts_with_no_tokens_get_zero_gradients():
    rows, counts = torch.ones(16, 8, dtype=torch.bfloat16), torch.tensor([8, 0, 8])
    weight = torch.ones(3, 8, 8, dtype=torch.bfloat16, requires_grad=True)
    with mock.patch.object(grouped, "grouped_mm", as_on_blackwell):
        direct = grouped.grouped_product(rows.mT, rows, counts)
        grouped.part_of_grouped_mm(rows, weight, counts.cumsum(0), 0, 0).sum().backward()
    for gradient in direct, weight.grad:
        assert gradient.float().mean((1, 2)).tolist() == [8, 0, 8]


def test_each_communicator_is_charged():
    cluster, each = cluster_of(nodes=8), CUDA.communicator_bytes
    assert communicator_bytes(cluster, (64,), [(0,)]) == each
    assert communicator_bytes(cluster, (8, 8), [(0, 1)]) == 3 * each
    assert communicator_bytes(cluster, (4, 2, 8), [(0, 1)]) == 5 * each
    assert communicator_bytes(cluster, (16,)) == 5 * each  # Four stages.
    assert tensor_limit(cluster, each) == cluster.memory_limit
    assert tensor_limit(cluster, 5 * each) == cluster.memory_limit - 4 * each
    assert tensor_limit(cluster_of(memory_limit="40 GiB"), 5 * each) == 40 * 2**30
    for peak in 2**30, cluster.memory_limit - each, 2**40:
        enough = limit_that_holds(cluster, peak, 5 * each)
        assert tensor_limit(cluster_of(memory_limit=enough), 5 * each) == peak


def test_a_plan_does_not_fit_where_its_communicators_take_the_room():
    plan = recipe_plan("llama", dp_replicate=2, dp_shard=2)
    assert plan.estimate.communicator_bytes == 3 * CUDA.communicator_bytes
    # The default reserve leaves 1 GiB of this device, and the two further communicators take more.
    small = cluster_of(devices_per_node=4, memory="2 GiB")
    config = plan.config.model_copy(update={"cluster": small})
    assert plan.estimate.peak_memory_bytes < small.memory_limit
    with pytest.raises(NoPlanFitsError, match="NCCL communicators"):
        plan_for(config)


class Calls(nn.Module):
    """Ops of each of autocast's policies, on 16-bit and 32-bit inputs."""

    def forward(self, wide):
        x, image = wide.bfloat16(), wide.bfloat16()[:, None, None]
        with torch.autocast(wide.device.type, enabled=False):
            outside = x.exp(), x.sum(-1)
        return (
            *outside,
            *(x.exp(), x.log(), x**2, 2**x, x.rsqrt(), x.reciprocal(), F.softplus(x), x.tanh()),
            *(x.softmax(-1), x.log_softmax(-1), x.softmax(-1, torch.bfloat16), x.logsumexp(-1)),
            *(x.sum(), x.sum(-1), x.long().sum(), x.mean(), x.cumsum(-1), x.norm(dim=-1)),
            *(F.layer_norm(x, [8]), F.rms_norm(x, [8]), F.group_norm(image, 1), F.normalize(x)),
            *(F.interpolate(image, scale_factor=2), F.cosine_similarity(x, x), F.gelu(x)),
            *(torch.einsum("ai,aj->aij", wide, wide), torch.einsum("ai,ai->a", wide, wide)),
            *(torch.mv(wide, wide[0]), torch.addcmul(x, wide, x), wide @ wide.T, x.double().exp()),
        )


def dtypes_under_cuda_autocast():
    with torch.autocast("cuda", torch.bfloat16):
        return [str(each.dtype) for each in Calls()(torch.rand(4, 8, device="cuda"))]


def test_a_trace_for_gpus_has_the_dtypes_of_cudas_autocast():
    inputs = Inputs({"wide": Placeholder(torch.float32, ("batch", 8))}, {"batch": 4})
    graph = trace(Calls(), inputs, precision="bf16-mixed", on_cuda=True).graph
    with gpus():
        (expected,) = on_ranks(1, dtypes_under_cuda_autocast)
    assert [f"torch.{graph.types[value].dtype}" for value in graph.outputs] == expected
