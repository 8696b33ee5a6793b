"""`infer_sharding`, against the published cases and against running what it returns."""

import itertools
import json
from pathlib import Path

import pytest
import torch

from shardplan.errors import InputError
from shardplan.ir.graph import leaves, map_arguments
from shardplan.ops.infer import TensorSpec, infer_sharding
from shardplan.ops.names import find_operator
from shardplan.sharding.kernels.calls import tensors_in
from shardplan.sharding.position import Position

CASES_FILE = Path(__file__).parents[2] / "shared" / "data" / "spmd_cases.json"
CASES = json.loads(CASES_FILE.read_text()) if CASES_FILE.exists() else []
FLAGGED = [case for case in CASES if {"policy", "conflict"} & set(case["flags"])]


def arguments(case):
    return map_arguments(case["args"], lambda x: TensorSpec(**x) if isinstance(x, dict) else x)


def as_lists(mapping):
    return [[] if axis == -1 else [axis] for axis in mapping]


def each(cases):
    skipped = [pytest.param(None, marks=pytest.mark.skip(reason=f"{CASES_FILE.name} is absent"))]
    return pytest.mark.parametrize("case", [pytest.param(c, id=c["id"]) for c in cases] or skipped)


@each([case for case in CASES if case not in FLAGGED])
def test_published_case_gives_the_expected_layouts(case):
    result = infer_sharding(case["op"], arguments(case), case["kwargs"], mesh=case["mesh"])
    assert [x.dims_mapping for x in result.inputs] == list(map(as_lists, case["expect"]["inputs"]))
    for got, wanted in zip(result.outputs, case["expect"]["outputs"], strict=True):
        assert got.dims_mapping == as_lists(wanted["dims_mapping"])
        assert wanted["partial"] in (None, got.partial)


def cut(tensor, spec, position):
    for dim, axes in enumerate(spec.dims_mapping):
        tensor = tensor.narrow(dim, *position.bounds(tensor.shape[dim], tuple(axes)))
    return tensor


@each(FLAGGED)
def test_flagged_case_gives_layouts_that_compute_the_op(case):
    def smaller(spec):
        if not isinstance(spec, TensorSpec):
            return spec
        shape = [size if size <= 64 else 7 for size in spec.shape]
        return TensorSpec(shape, spec.dtype.replace("float32", "float64"), spec.dims_mapping)

    def draw(spec):
        dtype = getattr(torch, spec.dtype)
        return (
            torch.rand(spec.shape, dtype=dtype)
            if "float" in spec.dtype
            else (torch.randint(2, spec.shape).to(dtype))
        )

    def run(tensors):
        given = iter(tensors)
        filled = map_arguments(args, lambda x: next(given) if isinstance(x, TensorSpec) else x)
        return tensors_in(find_operator(case["op"])(*filled, **case["kwargs"]))

    args, mesh = map_arguments(arguments(case), smaller), tuple(case["mesh"])
    result = infer_sharding(case["op"], args, case["kwargs"], mesh=mesh)
    tensors = [draw(spec) for spec in leaves(args) if isinstance(spec, TensorSpec)]
    positions = [Position(mesh, place) for place in itertools.product(*map(range, mesh))]
    local = {
        p: run([cut(x, spec, p) for x, spec in zip(tensors, result.inputs, strict=True)])
        for p in positions
    }
    for number, (whole, spec) in enumerate(zip(run(tensors), result.outputs, strict=True)):
        combine = {"sum": torch.sum, "max": torch.amax}[spec.partial_op]
        for position in positions:
            shares = [local[peer][number] for peer in position.peers(tuple(spec.partial))]
            torch.testing.assert_close(combine(torch.stack(shares), 0), cut(whole, spec, position))


def layouts(specs):
    return [(spec.dims_mapping, spec.partial) for spec in specs]


def test_row_split_embedding():
    x = TensorSpec(shape=(8, 16), dtype="int64", dims_mapping=[0, -1])
    w = TensorSpec(shape=(512, 64), dtype="float32", dims_mapping=[1, -1])
    result = infer_sharding("aten.embedding.default", args=[w, x], kwargs={}, mesh=(2, 4))
    assert result.inputs == [w, x]
    assert result.outputs == [TensorSpec((8, 16, 64), "float32", [[0], [], []], partial=[1])]


def test_the_bias_of_a_partial_sum_is_partial_too():
    args = [TensorSpec((4, 8), dims_mapping=[-1, 0]), TensorSpec((6, 8))]
    result = infer_sharding(
        torch.ops.aten.linear.default, args, {"bias": TensorSpec((6,))}, mesh=[2]
    )
    assert layouts(result.inputs) == [([[], [0]], []), ([[], [0]], []), ([[]], [0])]


@pytest.mark.parametrize(
    ("op", "reduction"),
    [
        ("amax.default", "max"),
        ("amin.default", "min"),
        ("logsumexp.default", "logsumexp"),
        ("mean.dim", "sum"),
    ],
)
def test_a_partial_result_names_its_reduction(op, reduction):
    source = TensorSpec((8, 6), dims_mapping=[[1, 0], []])
    (result,) = infer_sharding(f"aten.{op}", [source, [0]], mesh=(2, 2)).outputs
    assert (result.partial, result.partial_op) == ([0, 1], reduction)


def test_axes_that_a_reshape_cannot_keep_are_dropped_from_the_minor_end():
    source = TensorSpec((12,), dims_mapping=[[0, 1]])
    result = infer_sharding("aten.view.default", [source, [2, 6]], mesh=(2, 4))
    assert layouts(result.inputs + result.outputs) == [([[0]], []), ([[0], []], [])]


def test_an_in_place_op_keeps_the_layout_of_its_target():
    args = [TensorSpec((4, 4), dims_mapping=[0, -1]), TensorSpec((4, 4), dims_mapping=[-1, 1])]
    result = infer_sharding("aten.add_.Tensor", args, mesh=(2, 2))
    assert layouts(result.inputs + result.outputs) == [([[0], []], [])] * 3


def test_a_length_that_depends_on_the_data_is_unknown():
    args = [TensorSpec((8,), "int64", [0]), TensorSpec((8,), "float32", [0])]
    result = infer_sharding("aten.bincount.default", args, mesh=(2,))
    assert layouts(result.inputs + result.outputs) == [([[]], [])] * 3
    assert result.outputs[0].shape == (None,)


def test_an_op_without_a_rule_runs_replicated():
    source = TensorSpec((4, 3, 3), dims_mapping=[0, -1, -1])
    result = infer_sharding("aten.cholesky_inverse.default", [source], mesh=(2,))
    assert layouts(result.inputs + result.outputs) == [([[], [], []], [])] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (4, -1)}, "list of sizes"),
        ({"dtype": "float"}, "not one of"),
        ({"dims_mapping": [0]}, "one entry per dim"),
        ({"dims_mapping": [0, 0]}, "at most once"),
        ({"dims_mapping": [0, -2]}, "by number"),
        ({"dims_mapping": [0, -1], "partial": [0]}, "at most once"),
        ({"partial_op": "mean"}, "partial_op"),
    ],
)
def test_a_bad_spec_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        TensorSpec(**{"shape": (4, 4), **options})


@pytest.mark.parametrize(
    ("op", "args", "mesh", "message"),
    [
        ("aten.nothing.default", [], (2,), "not a torch operator"),
        ("aten.relu", [TensorSpec((4,))], (2,), "aten.relu.default"),
        ("aten.relu.default", [TensorSpec((4,))], (0,), "mesh"),
        ("aten.relu.default", [TensorSpec((4,), dims_mapping=[1])], (2,), "names axis 1"),
        ("aten.relu.default", [torch.ones(4)], (2,), "TensorSpec"),
        ("aten.mm.default", [TensorSpec((4, 3)), TensorSpec((5, 4))], (2,), "does not accept"),
    ],
)
def test_a_bad_call_is_refused(op, args, mesh, message):
    with pytest.raises(InputError, match=message):
        infer_sharding(op, args, mesh=mesh)


@pytest.mark.parametrize(
    ("public", "public_rest", "native_rest"),
    [
        ("layer_norm", ([4],), ([4], None, None, 1e-5)),
        ("group_norm", (2,), (None, None, 8, 6, 4, 2, 1e-5)),
        ("channel_shuffle", (2,), (2,)),
    ],
)
def test_a_native_form_is_split_as_its_public_op(public, public_rest, native_rest):
    source = TensorSpec((8, 6, 4), dims_mapping=[0, -1, 1])
    expected = infer_sharding(f"aten.{public}.default", (source, *public_rest), mesh=(2, 2))
    found = infer_sharding(f"aten.native_{public}.default", (source, *native_rest), mesh=(2, 2))
    assert (found.inputs, found.outputs[0]) == (expected.inputs, expected.outputs[0])
    assert all(output.dims_mapping[0] == [0] for output in found.outputs)
