"""Reading parts of tensors that are quantised, or saved in another arrangement than the model's."""

import json
import random
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from training import assert_equal, refused
from weights_models import edit_config, on_meta, tiny

from shardplan.checkpoint import quantized, rearranging, tensor_files
from shardplan.checkpoint.lazy import InMemory, part_shape
from shardplan.checkpoint.pretrained import Pretrained
from shardplan.checkpoint.tensor_files import StoredTensor, find_tensors
from shardplan.hf.quantization_config import planning_note


def assert_parts_match(lazy, expected):
    assert_equal(lazy.read(), expected)
    draw = random.Random(0)
    for _ in range(25):
        part = tuple(slice(*sorted(draw.choices(range(n + 1), k=2))) for n in expected.shape)
        assert_equal(lazy.read(part), expected[part])


CONVERSIONS = [
    lambda a, b: [torch.cat([torch.stack([a, b]), torch.stack([b, a])], dim=-2)],
    lambda a, b: [piece.squeeze(0) for piece in a.chunk(4)],
    lambda a, b: [*a.split([1, 5], dim=1), *b.unbind(1), a[-1], b[1:, -4:-1]],
    lambda a, b: [a.t().contiguous(), a.unsqueeze(1).permute(2, 0, 1), b.transpose(-1, 0)],
    lambda a, b: [a.view(2, 2, 6).transpose(0, 1).reshape(4, 6), b.reshape(3, 8), a.flatten()],
]


@pytest.mark.parametrize("convert", CONVERSIONS)
def test_a_recorded_conversion_gives_any_part_of_its_results(convert):
    tensors = {"a": torch.randn(4, 6), "b": torch.randn(4, 6)}
    recipes = rearranging.record(lambda t: dict(enumerate(convert(**t))), tensors)
    sources = {name: InMemory(tensor) for name, tensor in tensors.items()}
    for recipe, expected in zip(recipes.values(), convert(**tensors), strict=True):
        assert_parts_match(
            rearranging.Rearranged(json.loads(json.dumps(recipe)), sources), expected
        )


@pytest.mark.parametrize("convert", [torch.neg, torch.Tensor.half, lambda a: a[::2]])
def test_a_conversion_that_does_more_has_no_recipe(convert):
    assert rearranging.record(lambda t: {"": convert(t["a"])}, {"a": torch.ones(4)}) is None


def _read(folder, name, part=None):
    model = on_meta(folder)
    pretrained = Pretrained(model, str(folder), ())
    pretrained.check([[each] for each in model.state_dict()])
    shape = model.get_parameter(name).shape
    part = part or tuple(slice(0, size) for size in shape)
    found = torch.empty(part_shape(part))
    pretrained.read_into(found, [name], shape, part)
    return found


EXPERTS = "model.layers.0.mlp.experts.gate_up_proj"


def test_a_rank_reads_only_its_own_experts(tmp_path):
    model = tiny("mixtral", num_local_experts=4)
    model.save_pretrained(tmp_path)
    part, read_into = (slice(1, 2), slice(20, 64), slice(0, 32)), StoredTensor.read_into
    with mock.patch.object(
        StoredTensor, "read_into", autospec=True, side_effect=read_into
    ) as reads:
        found = _read(tmp_path, EXPERTS, part)
    assert_equal(found, model.get_parameter(EXPERTS).detach()[part])
    assert sum(call.args[1].numel() for call in reads.call_args_list) == found.numel()
    with mock.patch.object(rearranging, "record", return_value=None):
        assert_equal(_read(tmp_path, EXPERTS, part), found)


def _to_fp8(weight, block):
    """The values, the scales, and the weight that they stand for."""
    grid = [-(-size // each) for size, each in zip(weight.shape, block, strict=True)]
    scales = torch.rand(grid) / 1000 + 0.001
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    spread = spread[: len(weight), : weight.shape[1]]
    values = (weight / spread).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread


@pytest.mark.filterwarnings("error:The model has no use")
def test_fp8_experts_are_dequantised_in_blocks_that_need_not_divide_them(tmp_path):
    tiny("mixtral", num_local_experts=2).save_pretrained(tmp_path)
    stored, plain = load_file(tmp_path / "model.safetensors"), {}
    for name in [name for name in stored if "experts" in name]:
        # Two blocks of 20 rows, where halves would have 16.
        stored[name], stored[f"{name}_scale_inv"], plain[name] = _to_fp8(stored[name], (20, 12))
        stored[name.replace(".weight", ".activation_scale")] = torch.ones(())
    save_file(stored, tmp_path / "model.safetensors")
    edit_config(
        tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [20, 12]}
    )
    halves = [[w for name, w in sorted(plain.items()) if half in name] for half in ("w1", "w3")]
    assert_equal(_read(tmp_path, EXPERTS), torch.cat(list(map(torch.stack, halves)), 1))
    assert "dequantised as it loads" in planning_note(tmp_path.name, tmp_path.parent)


def _found(folder, tensors, **quantization):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    return find_tensors(folder, "release")


@pytest.mark.parametrize(
    ("block", "scale_name", "scale_shape"),
    [((4, 4), "w_scale_inv", (3, 2)), ((1, 7), "w_scale", (10, 1)), ((10, 7), "w_scale", ())],
)
def test_fp8_scales_may_cover_a_block_a_row_or_the_tensor(
    block, scale_name, scale_shape, tmp_path, monkeypatch
):
    monkeypatch.setattr(quantized, "_CHUNK_ELEMENTS", 20)
    values, scales, expected = _to_fp8(torch.randn(10, 7) / 50, block)
    tensors = {"w": values, scale_name: scales.view(scale_shape)}
    found = _found(tmp_path, tensors, quant_method="fp8", weight_block_size=[4, 4])
    assert found.keys() == {"w"}
    assert_parts_match(found["w"], expected)


def _bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def test_mxfp4_experts_are_dequantised_as_transformers_does(tmp_path, monkeypatch):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    monkeypatch.setattr(tensor_files, "_CHUNK_BYTES", 100)
    blocks, scales = _bytes(3, 10, 2, 16), _bytes(3, 10, 2, low=115, high=130)
    found = _found(tmp_path, {"w_blocks": blocks, "w_scales": scales}, quant_method="mxfp4")
    assert found.keys() == {"w"}
    assert_parts_match(found["w"], convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))


def test_fp4_experts_in_an_fp8_release_are_dequantised_as_transformers_does(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    packed = _bytes(5, 32).view(torch.int8)
    scales = _bytes(5, 2, low=115, high=130).view(torch.float8_e8m0fnu)
    found = _found(tmp_path, {"w.weight": packed, "w.scale": scales}, quant_method="fp8")
    assert_parts_match(
        found["w.weight"], Fp8Dequantize(None)._dequantize_one(packed, scales).float()
    )


def test_weights_that_cannot_be_dequantised_are_refused(tmp_path):
    values = torch.zeros(10, 7).to(torch.float8_e4m3fn)
    with refused("w in fp8, but not its scales"):
        _found(tmp_path, {"w": values}, quant_method="fp8")
    with refused("do not cover"):
        _found(tmp_path, {"w": values, "w_scale_inv": torch.ones(3, 2)}, quant_method="fp8")
    with refused("release is quantised with gptq"):
        _found(tmp_path, {"qweight": torch.zeros(2, dtype=torch.int32)}, quant_method="gptq")
    assert "will not load" in planning_note("config.json", tmp_path)
