"""An export is what `save_pretrained` would have written."""

import json

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from harness import EVERYTHING, long
from peft import LoraConfig, PeftModel, get_peft_model
from pool import on_ranks
from safetensors.torch import load_file
from training import applied, assert_close, assert_equal
from weights_models import (
    add_tokens,
    applier,
    edit_config,
    on_meta,
    plan_of,
    pretrained,
    tiny,
    word_tokenizer,
)
from zoo import ENTRIES, zoo_source

import shardplan
from shardplan.checkpoint import folder as checkpoint_folder
from shardplan.checkpoint.checksums import checksum
from shardplan.checkpoint.export_layout import describe_export


def contents(folder):
    """Each file's tensors, JSON or bytes."""
    readers = {".safetensors": load_file, ".json": lambda path: json.loads(path.read_bytes())}
    files = [path for path in folder.iterdir() if path.is_file()]
    return {path.name: readers.get(path.suffix, type(path).read_bytes)(path) for path in files}


def assert_same_files(found, expected):
    found, expected = contents(found), contents(expected)
    for name in [name for name in expected if name.endswith(".safetensors")]:
        assert_equal(found.pop(name), expected.pop(name))
    assert found == expected


def export_alone(model, folder, **options):
    """Exports a model that was never sharded, which takes no plan and no ranks."""
    shards = checkpoint_folder.new_shards(folder / "saved")
    tensors = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.distributed.checkpoint.save(tensors, checkpoint_id=shards, no_dist=True)
    (shards / "export.json").write_text(json.dumps(describe_export(model)))
    checkpoint_folder.commit(shards, {path.name: checksum(path) for path in shards.iterdir()}, None)
    shardplan.export(folder / "saved", folder / "export", **options)
    return folder / "export"


pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
NAMED_APART = ["mixtral", "gpt-neox", "vit", "t5", "bart"]
OF_TRANSFORMERS = [n for n, e in ENTRIES.items() if "hf_type" in e.model and "lora" not in n]


@pytest.mark.parametrize("name", OF_TRANSFORMERS if EVERYTHING else NAMED_APART)
def test_names_config_and_generation_settings_are_those_of_save_pretrained(name, tmp_path):
    model = zoo_source(name).build_random(0)
    found = export_alone(model, tmp_path)
    model.save_pretrained(tmp_path / "expected")
    assert_same_files(found, tmp_path / "expected")


def test_experts_may_be_spread_over_several_files(tmp_path):
    model = tiny("mixtral", num_local_experts=4)
    found = export_alone(model, tmp_path, max_file_bytes=10_000)
    model.save_pretrained(tmp_path / "expected", max_shard_size=10_000)
    index, expected = (
        contents(folder)["model.safetensors.index.json"]
        for folder in (found, tmp_path / "expected")
    )
    assert index["metadata"] == expected["metadata"]
    assert index["weight_map"].keys() == expected["weight_map"].keys()
    assert_equal(pretrained(found).state_dict(), model.state_dict())


def _trains_and_resumes(plan, folder):
    source, apply = folder / "source", applier(plan)
    model = on_meta(source)
    model.generation_config.max_new_tokens = 7
    shardplan.save(folder / "first", apply(model, weights=source))
    # A resumed run has no reason to read the pretrained weights, which may be gone.
    model = on_meta(source)
    dist.barrier()
    if dist.get_rank() == 0:
        source.rename(folder / "moved")
    model = apply(model)
    shardplan.load(folder / "first", model)
    shardplan.save(folder / "second", model)


@long
def test_the_sources_settings_and_tokenizer_reach_the_export_through_a_resumed_run(tmp_path):
    model, tokenizer = tiny(), word_tokenizer("a", "b")
    model.generation_config = hf.GenerationConfig(eos_token_id=[2, 9], do_sample=True, top_p=0.9)
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "source")
    expected = pretrained(tmp_path / "source")
    expected.generation_config.max_new_tokens = 7
    for each in (expected, tokenizer):
        each.save_pretrained(tmp_path / "expected")
    # The export's weights are not quantised, whatever the source's were.
    edit_config(tmp_path / "source", quantization_config={"quant_method": "fp8"})
    on_ranks(2, _trains_and_resumes, plan_of(tmp_path / "source"), tmp_path)
    for saved in ("first", "second"):
        shardplan.export(tmp_path / saved, tmp_path / "export")
        assert_same_files(tmp_path / "export", tmp_path / "expected")
    word_tokenizer("mine").save_pretrained(tmp_path / "export")
    with pytest.warns(UserWarning, match="holds another tokenizer"):
        shardplan.export(tmp_path / "first", tmp_path / "export")
    assert "mine" in hf.AutoTokenizer.from_pretrained(tmp_path / "export").get_vocab()


def _saves_with_added_tokens(plan, folder):
    model = applied(add_tokens(pretrained(folder / "source")), plan)
    shardplan.save(folder / "without", model)
    shardplan.save(folder / "with", model, tokenizer=word_tokenizer("a", "new"))


@long
def test_a_script_that_adds_tokens_can_pass_its_tokenizer(tmp_path):
    for each in (tiny(), word_tokenizer("a")):
        each.save_pretrained(tmp_path / "source")
    on_ranks(2, _saves_with_added_tokens, plan_of(tmp_path / "source", add_tokens), tmp_path)
    with pytest.warns(UserWarning, match="If you added tokens"):
        shardplan.export(tmp_path / "without", tmp_path / "export")
    shardplan.export(tmp_path / "with", tmp_path / "export")
    assert "new" in hf.AutoTokenizer.from_pretrained(tmp_path / "export").get_vocab()
    assert pretrained(tmp_path / "export").config.vocab_size == 43


@pytest.mark.filterwarnings("ignore:Problem `save_embedding_layers`")
@pytest.mark.parametrize("bias", ["none", "all", "lora_only"])
def test_an_adapter_is_exported_with_what_peft_saves_beside_it(bias, tmp_path):
    tiny(attention_bias=True).save_pretrained(tmp_path / "source")
    model = pretrained(tmp_path / "source")
    if bias == "none":
        add_tokens(model)
    config = LoraConfig(r=2, target_modules=["q_proj"], bias=bias, init_lora_weights=False)
    model = get_peft_model(model, config)
    found = export_alone(model, tmp_path)
    model.save_pretrained(tmp_path / "expected")
    weights = "adapter_model.safetensors"
    assert_equal(load_file(found / "adapter" / weights), load_file(tmp_path / "expected" / weights))


def test_an_adapter_that_transformers_holds_itself_is_exported_like_pefts(tmp_path):
    model, ids = tiny(), torch.arange(8)[None]
    model.add_adapter(LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    found = export_alone(model, tmp_path)
    assert_close(pretrained(found)(ids).logits, model(ids).logits)
    assert_close(
        PeftModel.from_pretrained(tiny(), found / "adapter")(ids).logits, model(ids).logits
    )
