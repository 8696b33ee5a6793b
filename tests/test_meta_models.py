"""A model on the meta device gets its weights from its own initialisation or from safetensors."""

import copy

import pytest
import torch
import torch.distributed as dist
from harness import long
from pool import on_ranks
from safetensors.torch import load_file, save_file
from training import (
    ONE_LAYER,
    TENSOR_PARALLEL,
    applied,
    assert_close,
    assert_equal,
    assert_step_matches,
    batch_for,
    own_plan,
    refused,
    sgd,
    source_of,
    tensors_of,
    zoo_plan,
)
from zoo import zoo_source

import shardplan
from shardplan.checkpoint import tensor_files
from shardplan.checkpoint.initialize import Initializer, tensors_hidden
from shardplan.checkpoint.pretrained import Pretrained
from shardplan.plan import write_plan

CPU = torch.device("cpu")


def _initialised(plan, seed=1):
    torch.manual_seed(seed + 100 * dist.get_rank())
    tensors = tensors_of(applied(source_of(plan).build_meta(), plan))
    return {name: tensor.numpy() for name, tensor in tensors.items()}


@long
def test_one_seed_gives_the_same_weights_under_any_plan():
    (alone,) = on_ranks(1, _initialised, zoo_plan("gpt2", {}, ONE_LAYER))
    for recipe in ({"dp_shard": 2}, TENSOR_PARALLEL):
        for found in on_ranks(2, _initialised, zoo_plan("gpt2", recipe, ONE_LAYER)):
            assert_equal(found, alone)
    (other,) = on_ranks(1, _initialised, zoo_plan("gpt2", {}, ONE_LAYER), seed=2)
    assert (other["transformer.wte.weight"] != alone["transformer.wte.weight"]).all()


def _all_made(model):
    named = dict((*model.named_parameters(), *model.named_buffers()))
    initializer = Initializer(model, 0, CPU)
    with tensors_hidden(model):
        return {n: initializer.make(n, t.dtype) if t.is_meta else t for n, t in named.items()}


@pytest.mark.parametrize(
    "name", ["gpt2", "llama-lora", "t5", "bert", "vit", "resnet", "mixtral", "transformer", "lstm"]
)
def test_initialisation_has_the_real_models_constants_and_spread(name):
    source = zoo_source(name)
    made = _all_made(source.build_meta())
    first, second = (tensors_of(source.build_random(seed)) for seed in (0, 1))
    drawn = []
    for key, real in first.items():
        constant = real == second[key]
        assert_equal(made[key][constant], real[constant])
        if (~constant).sum() > 500:
            assert float(made[key].std()) == pytest.approx(float(real.std()), rel=0.15), key
            drawn.append(tuple(made[key][~constant][:4].tolist()))
    assert len(set(drawn)) == len(drawn) > 0


def test_a_parents_reset_parameters_has_the_last_word():
    made = _all_made(source_of(own_plan("ResetByParent", args={"kind": "buffer"})).build_meta())
    assert made["scale"].tolist() == list(range(10))
    assert 0 < made["last.weight"].abs().max() <= 0.02
    assert not made["gate.weight"].any()


def _refuses_meta(plan, message):
    with refused(message):
        applied(source_of(plan).build_meta(), plan)


@pytest.mark.parametrize(
    ("factory", "args", "message"),
    [
        ("Scaled", {"kind": "parameter"}, "scale is on the meta device, and nothing initialises"),
        ("Scaled", {"kind": "buffer"}, "scale is on the meta device, and nothing initialises"),
        ("Scaled", {"kind": "attribute"}, r"plain tensor on the meta device \(scale\)"),
        ("SetByConstructor", {}, "A constructor initialises last.weight"),
    ],
)
def test_a_value_that_the_meta_device_lost_is_refused(factory, args, message):
    on_ranks(2, _refuses_meta, own_plan(factory, args=args), message)


def _loads(plan, folder):
    source = source_of(plan)
    model, reference = applied(source.build_meta(), plan, weights=folder), source.build_random(3)
    assert_equal(tensors_of(model), tensors_of(reference))
    return model, reference, source


def _loads_only(plan, folder):
    _loads(plan, folder)


def test_rotary_frequencies_absent_from_the_weights_get_their_values(tmp_path):
    plan = zoo_plan("llama", TENSOR_PARALLEL, ONE_LAYER)
    source_of(plan).build_random(3).save_pretrained(tmp_path, max_shard_size="20KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    on_ranks(2, _loads_only, plan, tmp_path)


def _trains_tied(plan, folder):
    model, reference, source = _loads(plan, folder)
    assert model.lm_head.weight is model.transformer.wte.weight
    for step in range(2):
        assert_step_matches(model, reference, batch_for(source, step))
        for each in (model, reference):
            sgd(each).step()
            each.zero_grad()
    assert_close(tensors_of(model), tensors_of(reference))


def test_weights_tied_on_meta_stay_tied_when_saved_without_the_prefix(tmp_path):
    plan = zoo_plan("gpt2", args=ONE_LAYER)
    source_of(plan).build_random(3).transformer.save_pretrained(tmp_path)
    on_ranks(2, _trains_tied, plan, tmp_path)


@pytest.mark.parametrize("name", ["mixtral", "gpt-neox", "vit", "t5", "resnet"])
def test_saved_names_are_converted_as_transformers_does(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "_CHUNK_BYTES", 500)
    real = zoo_source(name).build_random(0)
    real.save_pretrained(tmp_path)
    pretrained = Pretrained(zoo_source(name).build_meta(), str(tmp_path), ())
    aliases = {}
    for key, tensor in real.state_dict(keep_vars=True).items():
        aliases.setdefault(id(tensor), []).append(key)
    pretrained.check(list(aliases.values()))
    for names in aliases.values():
        tensor = real.state_dict()[names[0]]
        part = tuple(slice(size // 3, size) for size in tensor.shape)
        found = torch.empty_like(tensor[part])
        pretrained.read_into(found, names, tensor.shape, part)
        assert_equal(found, tensor[part])


def _loads_under_adapters(plan, folder):
    source = source_of(plan)
    base = load_file(folder / "model.safetensors")
    model = source.build_meta()
    model.peft_config["default"].init_lora_weights = True
    for name, tensor in tensors_of(applied(model, plan, weights=folder)).items():
        key = name.removeprefix("base_model.model.").replace(".base_layer", "")
        if "lora_" in name:
            assert tensor.any() == ("lora_A" in name)
        elif "inv_freq" not in name:
            assert_equal(tensor, base[key])


@long
def test_a_peft_model_gets_pretrained_weights_and_fresh_adapters(tmp_path):
    source_of(zoo_plan("llama", args=ONE_LAYER)).build_random(3).save_pretrained(tmp_path)
    on_ranks(2, _loads_under_adapters, zoo_plan("llama-lora", args=ONE_LAYER), tmp_path)


def _refuses_weights(plan, weights, message, **options):
    with refused(message):
        applied(source_of(plan).build_meta(), plan, weights=weights, **options)


def _with_fresh_head(plan, weights):
    model = applied(source_of(plan).build_meta(), plan, weights=weights, fresh=["last.*"])
    found, saved = tensors_of(model), load_file(weights)
    assert_equal(found["first.weight"], saved["first.weight"])
    assert (found["last.bias"] != saved["last.bias"]).all()


def test_wrong_weights_are_refused_on_every_rank(tmp_path):
    plan, file = own_plan("Plain"), tmp_path / "model.safetensors"
    state = source_of(plan).build_random(0).state_dict()
    on_ranks(2, _refuses_weights, plan, tmp_path, "has neither model.safetensors")
    on_ranks(2, _refuses_weights, plan, tmp_path / "absent", "no file or folder")
    save_file({k: v for k, v in state.items() if k != "last.weight"}, file)
    on_ranks(2, _refuses_weights, plan, tmp_path, r"has no last\.weight")
    on_ranks(2, _with_fresh_head, plan, file)
    on_ranks(2, _refuses_weights, plan, file, "matches no tensor", fresh=["head.*"])
    save_file({**state, "last.weight": torch.zeros(7, 11)}, file)
    on_ranks(2, _refuses_weights, plan, file, r"has shape \[7, 11\]")
    file.write_bytes(file.read_bytes()[:-1])
    on_ranks(2, _refuses_weights, plan, file, "cut short")
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    on_ranks(2, _refuses_weights, plan, file, "not a safetensors file")


def _starts_from_first_rank(plan):
    source = source_of(plan)
    for build_other in (lambda: source.build_random(1), source.build_meta):
        model = build_other() if dist.get_rank() else source.build_random(0)
        assert_equal(tensors_of(applied(model, plan)), tensors_of(source.build_random(0)))


def test_ranks_seeded_differently_or_on_meta_start_from_rank_0s_weights():
    on_ranks(2, _starts_from_first_rank, own_plan("Scaled", args={"kind": "buffer"}))


def _disagrees(plan, with_attribute, folder):
    rank, path = dist.get_rank(), folder / "plan.json"
    model = source_of(plan).build_random(0)
    with refused("different plans"):
        shardplan.apply(model, folder / "other.json" if rank else path)
    with refused("Rank 1: .*no such plan"):
        shardplan.apply(model, folder / "absent.json" if rank else path)
    stale = copy.deepcopy(model)
    if rank:
        stale.norm = torch.nn.LayerNorm(11, eps=0.1)
    with refused("Rank 1: The model is not the planned one", shardplan.StalePlanError):
        shardplan.apply(stale, path)
    with refused("different models: first.weight"):
        shardplan.apply(copy.deepcopy(model).half() if rank else model, path)
    with refused("neither a parameter nor a buffer"):
        applied(source_of(with_attribute).build_random(rank), with_attribute)
    assert shardplan.apply(model, path).data_shard.rank == rank


def test_a_plan_or_model_that_differs_on_one_rank_raises_on_all(tmp_path):
    plan = own_plan("Plain")
    write_plan(plan, tmp_path / "plan.json")
    write_plan(own_plan("Plain", {"dp_replicate": 2}), tmp_path / "other.json")
    on_ranks(2, _disagrees, plan, own_plan("Scaled", args={"kind": "attribute"}), tmp_path)
