"""Graphs are cut at the boundaries of their blocks, and equal blocks are folded."""

import re

import pytest
from harness import long
from torch import nn
from toys import WIDTH, Toy, trace_toy
from zoo import zoo_source

from shardplan.ir.segments import find_segments, segment_name


def zoo_graph(name, **args):
    model = zoo_source(name).config.model.args | args
    source = zoo_source(name, model={"args": model})
    return source.trace(source.build_meta()).graph


def pattern(graph, stack):
    """A letter for the kind of each block of `stack`, each of which must be one whole segment."""
    blocks = {}
    for index, node in enumerate(graph.nodes):
        if block := re.match(rf"{stack}\.\d+", node.module):
            blocks.setdefault(block[0], []).append(index)
    kinds = {tuple(segment.nodes): segment.kind for segment in find_segments(graph)}
    found = [kinds[tuple(nodes)] for nodes in blocks.values()]
    return "".join("ABCDEFGH"[list(dict.fromkeys(found)).index(kind)] for kind in found)


@long
@pytest.mark.parametrize(
    ("name", "args", "patterns"),
    [
        ("gpt2", {}, {"transformer.h": "AAA"}),
        ("llama-lora", {}, {"base_model.model.model.layers": "ABB"}),
        ("t5", {}, {"encoder.block": "ABB", "decoder.block": "ABB"}),
        ("resnet", {}, {"resnet.encoder.stages.0.layers": "ABB"}),
        (
            "qwen3",
            {
                "num_hidden_layers": 4,
                "use_sliding_window": True,
                "sliding_window": 5,
                "layer_types": ["sliding_attention", "full_attention"] * 2,
            },
            {"model.layers": "ABAB"},
        ),
    ],
)
def test_each_block_is_one_segment(name, args, patterns):
    graph = zoo_graph(name, **args)
    assert {stack: pattern(graph, stack) for stack in patterns} == patterns


def test_projections_of_one_input_are_not_repeats():
    graph = zoo_graph("bert", num_hidden_layers=1)
    segments = find_segments(graph)
    assert [segment.kind for segment in segments] == list(range(len(segments)))
    holders = {
        segment.kind
        for segment in segments
        for index in segment.nodes
        if graph.nodes[index].module.endswith(("query", "key", "value"))
    }
    assert len(holders) == 1


def test_a_sequential_chain_folds_layer_by_layer():
    graph = zoo_graph("mlp", depth=5)
    segments = find_segments(graph)
    assert [segment.kind for segment in segments] == [0, 1, 1, 1, 1, 1, 6]
    assert [segment_name(graph, s) for s in segments] == [f"layers.{2 * i}" for i in range(7)]


def test_repeats_are_found_without_modules():
    def body(self, x):
        for up, down in zip(self.weights[::2], self.weights[1::2], strict=True):
            x = x + (x @ up).relu() @ down
        return x

    def setup(self):
        shapes = [(WIDTH, 10), (10, WIDTH)] * 4
        self.weights = nn.ParameterList(nn.Linear(*shape[::-1]).weight for shape in shapes)

    graph = trace_toy(Toy(lambda self, x: body(self, self.a(x)), setup)).graph
    repeated = [segment for segment in find_segments(graph) if segment.kind == 1]
    kinds = [[graph.nodes[index].op.kind for index in segment.nodes] for segment in repeated]
    assert kinds == [["matmul", "relu", "matmul", "add"]] * 4


def test_a_u_net_is_cut_between_its_stages():
    graph = zoo_graph("unet")
    segments = find_segments(graph)
    assert [index for s in segments for index in s.nodes] == list(range(len(graph.nodes)))
    assert len(segments) > 2
    for segment in segments[1:]:
        sides = (graph.nodes[segment.nodes.start + step].module for step in (-1, 0))
        before, after = (re.match(r"(down|up)\.\d|\w*", module)[0] for module in sides)
        assert before != after or not before
