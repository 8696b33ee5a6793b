"""Models, batches and traces from a config. `ZOO=all` runs every architecture, not a slice."""

import json
import pickle
import sys
import threading

import pytest
import torch
import transformers
from eager import assert_matches_eager, run_graph
from harness import EVERYTHING, long
from zoo import ENTRIES, zoo_source

from shardplan.config import Config
from shardplan.errors import InputError
from shardplan.hf import config as hf_config
from shardplan.ir.fingerprint import graph_digest
from shardplan.models import ModelSource, load_loss

SLICE = ["llama-packed", "mixtral", "transformer"]
ARCHITECTURES = list(ENTRIES) if EVERYTHING else SLICE
ON_GPUS = {"train": {"precision": "bf16-mixed"}, "cluster": {"device": "h100-sxm"}}
GPT2 = {"n_layer": 1, "n_embd": 8, "n_head": 2, "n_positions": 16, "vocab_size": 30}

FACTORY = """
from __future__ import annotations
import dataclasses
import torch
from torch import nn
from {sibling} import WIDTH

@dataclasses.dataclass
class Shape:
    depth: int

class Net(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape, self.layer = shape, nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.layer(x)

def build(depth=1):
    return Net(Shape(depth))

def with_values():
    model = Net(Shape(torch.linspace(0, 1, 3)[1].item()))
    model.twin = nn.Linear(WIDTH, WIDTH)
    model.twin.weight = model.layer.weight
    return model

def broken():
    return 1 / 0

def rows(batch_size):
    return {{"x": torch.randn(batch_size, WIDTH)}}

def sequences(batch_size, seq_len):
    return {{"x": torch.randn(batch_size, seq_len, WIDTH)}}

def tokens(batch_size):
    return {{"input_ids": torch.randint(30, (batch_size, 7))}}

def freeze(model):
    return model.requires_grad_(False)

def forget(model):
    pass

def total(output, batch):
    return output.sum()

def detached(output, batch):
    return output.sum().detach()
"""


def source_of(directory=".", batch=None, **model):
    sections = {"batch": {"global_size": 4, **({"seq_len": 8} if batch is None else batch)}}
    config = Config.model_validate({"model": model, "cluster": {"device": "cpu"}, **sections})
    return ModelSource(config, directory)


def fault(source):
    with pytest.raises(InputError) as raised:
        source.trace(source.build_meta())
    return str(raised.value)


@pytest.fixture
def factory(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / f"sizes_{tmp_path.name}.py").write_text("WIDTH = 3\n")
    (tmp_path / "net.py").write_text(FACTORY.format(sibling=f"sizes_{tmp_path.name}"))

    def make(batch=None, args=None, **names):
        names = {"factory": "build", "inputs": "rows"} | names
        references = {key: n if ":" in n else f"net.py:{n}" for key, n in names.items()}
        return source_of(tmp_path, batch, args=args or {}, **references)

    return make


@long
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_matches_eager(name):
    source = zoo_source(name)
    model, length = source.build_random(0), ENTRIES[name].seq_len
    traced = source.trace(model)
    assert_matches_eager(traced, model, source.make_batch(4, length))
    smaller = source.make_batch(3, length and length - 5, seed=1)
    assert_matches_eager(traced, model, smaller)
    mixed = zoo_source(name, **ON_GPUS)
    graphs = traced, mixed.trace(mixed.build_meta())
    exact, rounded = (run_graph(graph, model, smaller)["loss"].item() for graph in graphs)
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.05)


@long
def test_digest_depends_on_neither_weights_nor_batch_size():
    sources = [zoo_source("llama", rows, **ON_GPUS) for rows in (4, 1, 64)]
    real = sources[0].build_random(0)
    models = [sources[0].build_meta(), real, sources[0].build_random(1).bfloat16()]
    graphs = [source.trace(model).graph for source, model in zip(sources, models, strict=True)]
    assert len({graph_digest(graph) for graph in graphs}) == 1
    assert graphs[1].holds_for({"batch": 1, "seq": 12})
    attention = [node.op.args for node in graphs[0].nodes if "attention" in node.op.kind]
    assert [(args["is_causal"], args["enable_gqa"]) for args in attention] == [(True, True)] * 3


def test_a_huge_model_is_built_without_memory():
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126}
    model = source_of(hf_type="llama", args=sizes).build_meta()
    assert sum(parameter.numel() for parameter in model.parameters()) > 4e11
    assert model.training


def test_batches_are_deterministic_and_uneven():
    source, state = zoo_source("llama-padded"), torch.get_rng_state()
    batch, again, other = (source.make_batch(4, 12, seed) for seed in (0, 0, 1))
    assert torch.get_rng_state().equal(state)
    assert all(batch[key].equal(again[key]) for key in batch)
    assert not batch["input_ids"].equal(other["input_ids"])
    mask, counted = batch["attention_mask"], batch["labels"] != -100
    assert (mask.diff() <= 0).all()
    assert not counted[mask == 0].any()
    assert len(mask.sum(1).unique()) > 1
    assert len(counted.sum(1).unique()) > 1
    positions = zoo_source("llama-packed").make_batch(4, 12)["position_ids"]
    assert ((positions[:, 1:] == 0) | (positions.diff() == 1)).all()
    assert (positions[:, 1:] == 0).any(1).all()


def test_a_decoder_has_a_length_of_its_own():
    tensors = zoo_source("t5").inputs(4).tensors
    assert (tensors["input_ids"].shape, tensors["labels"].shape) == (
        ("batch", "seq"),
        ("batch", "seq2"),
    )
    assert zoo_source("whisper").inputs(4).sizes == {"batch": 4, "seq": 12}


def test_a_saved_model_loads_by_folder_or_file(tmp_path):
    saved = source_of(hf_type="gpt2", task="token-classification", args=GPT2).build_random(0)
    saved.save_pretrained(tmp_path / "saved")
    for name in ("saved", "./saved/config.json"):
        source = source_of(tmp_path, hf=name, args={"resid_pdrop": 0.0})
        assert source.task == "token-classification"
        assert source.pretrained_weights() == str(tmp_path / "saved")
        assert source.tokenizer() is None
    loaded = source.build_pretrained()
    assert loaded.training
    assert loaded.config.resid_pdrop == 0
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
    deeper = source_of(tmp_path, hf="saved", args={"num_hidden_layers": 2})
    assert len(deeper.build_meta().transformer.h) == 2
    assert deeper.pretrained_weights() is None


def test_derived_fields_follow_the_arguments(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path / "llama")
    transformers.Qwen3Config(head_dim=48).save_pretrained(tmp_path / "qwen")
    args = {"hidden_size": 64, "num_hidden_layers": 2, "rope_theta": 500.0}
    llama, qwen = (
        source_of(tmp_path, hf=name, args=args).build_meta().config for name in ("llama", "qwen")
    )
    assert (llama.head_dim, llama.rope_parameters["rope_theta"]) == (2, 500)
    assert (qwen.head_dim, len(qwen.layer_types)) == (48, 2)


@pytest.mark.parametrize(
    ("model", "batch", "message"),
    [
        ({"hf_type": "lama"}, None, "did you mean 'llama'?"),
        ({"hf_type": "gpt2", "args": {"n_layers": 2}}, None, "did you mean n_layer?"),
        ({"hf_type": "gpt2", "args": {"n_layer": "two"}}, None, "n_layer"),
        ({"hf_type": "gpt2", "args": {"n_head": 2, "num_attention_heads": 4}}, None, "same field"),
        ({"hf_type": "gpt2", "args": {"dtype": "bfloat16"}}, None, "train.precision"),
        (
            {"hf_type": "clip", "args": {"text_config": {"hiden_size": 8}}},
            None,
            "model.args.text_config.hiden_size",
        ),
        ({"hf_type": "gpt2", "task": "casual-lm"}, None, "did you mean causal-lm?"),
        ({"hf_type": "gpt2", "task": "masked-lm"}, None, "gpt2 has no masked-lm head"),
        ({"hf_type": "gpt2", "args": GPT2}, {}, "batch.seq_len: missing"),
        ({"hf_type": "gpt2", "args": GPT2}, {"seq_len": 17}, "raise model.args.n_positions"),
        ({"hf_type": "roberta"}, {"seq_len": 511}, "the 510 positions"),
        ({"hf_type": "vit"}, {"masking": "padded"}, "batch.masking"),
        ({"hf": "./nowhere"}, None, "relative to the config"),
    ],
)
def test_bad_hugging_face_models(model, batch, message):
    assert message in fault(source_of(batch=batch, **model))


def test_rotary_positions_have_no_limit():
    assert zoo_source("llama").make_batch(2, 100)["input_ids"].shape == (2, 100)


def test_remote_code_needs_consent(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "model.trust_remote_code = true" in fault(source_of(tmp_path, hf="."))
    assert not (tmp_path / "ran").exists()


def test_a_silent_or_gated_hub(monkeypatch):
    release = threading.Event()

    def read(name):
        if name == "some/gated":
            raise OSError("You are trying to access a gated repo.")
        release.wait()

    monkeypatch.setattr(transformers.PreTrainedConfig, "get_config_dict", read)
    assert "HF_TOKEN" in fault(source_of(hf="some/gated"))
    monkeypatch.setattr(hf_config, "HUB_DEADLINE_S", 0.1)
    assert "did not answer" in fault(source_of(hf="some/slow"))
    release.set()


def test_transformers_is_optional(monkeypatch, factory):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "shardplan[hf]" in fault(source_of(hf_type="gpt2"))
    source = factory()
    assert not source.trace(source.build_meta()).has_loss


def test_a_factory_beside_the_config(factory):
    source = factory(args={"depth": 3}, loss="total", batch={"seq_len": 8, "micro_batches": 2})
    first, again, other = (source.build_random(seed) for seed in (0, 0, 1))
    assert first.layer.weight.equal(again.layer.weight)
    assert not first.layer.weight.equal(other.layer.weight)
    assert pickle.loads(pickle.dumps(first)).shape == first.shape
    assert first.shape.depth == 3
    traced = source.trace(source.build_meta())
    assert traced.has_loss
    assert traced.inputs.sizes == {"batch": 2}
    assert load_loss(source.config, source.directory) is source.loss
    assert factory(inputs="sequences").inputs(4).sizes == {"batch": 4, "seq": 8}


def test_a_constructor_that_reads_values(factory):
    model = factory(factory="with_values").build_meta()
    assert model.shape.depth == 0.5
    assert model.twin.weight is model.layer.weight
    assert all(parameter.is_meta for parameter in model.parameters())


def test_own_inputs_for_a_hugging_face_model(factory):
    source = source_of(factory().directory, hf_type="gpt2", args=GPT2, inputs="net.py:tokens")
    assert {k: v.shape for k, v in source.inputs(4).tensors.items()} == {"input_ids": ("batch", 7)}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"factory": "broken"}, "net.py:30\n    return 1 / 0"),
        ({"factory": "biuld"}, "did you mean build?"),
        ({"factory": "gone.py:build"}, "relative to the config"),
        ({"factory": "gone.away:build"}, "there is no module gone.away"),
        ({"args": {"dept": 2}}, "did you mean depth?"),
        ({"inputs": "sequences", "batch": {}}, "batch.seq_len: missing"),
        ({"inputs": "build"}, "return a dict"),
        ({"transform": "forget"}, "returned NoneType"),
        ({"transform": "freeze"}, "no trainable parameter"),
        ({"loss": "detached"}, "loss depends on no trainable"),
    ],
)
def test_bad_factories(factory, keys, message):
    assert message in fault(factory(**keys))
