"""Compares a traced graph, interpreted unsharded, with the model that it came from."""

import copy

import torch
from torch import Tensor

from shardplan.ir.graph import Operand
from shardplan.ir.sizes import evaluate
from shardplan.sharding.kernels.calls import call
from shardplan.trace.tracer import Trace, find_loss
from shardplan.trace.trees import map_tree, tree_leaves

TOLERANCE = 1e-4


def sizes_of(traced: Trace, batch: dict) -> dict[str, int]:
    tensors = tree_leaves(batch, Tensor)
    return {
        dim: size
        for path, placeholder in traced.inputs.tensors.items()
        for dim, size in zip(placeholder.shape, tensors[path].shape, strict=True)
        if isinstance(dim, str)
    }


def run_graph(traced: Trace, model: torch.nn.Module, batch: dict) -> dict[str, Tensor]:
    """One step's loss, outputs, gradients and buffers. The model is not changed."""
    graph, sizes = traced.graph, sizes_of(traced, batch)
    weights = {k: v.detach().requires_grad_(v.requires_grad) for k, v in model.named_parameters()}
    buffers = dict(model.named_buffers())
    values = {
        value: tensors[name].to(getattr(torch, graph.types[value].dtype))
        for table, tensors in [
            (graph.inputs, tree_leaves(batch, Tensor)),
            (graph.parameters, weights),
            (graph.buffers, buffers),
            (graph.constants, traced.constants),
        ]
        for name, value in table.items()
    }
    for node in graph.nodes:
        op, operands = node.op, [values[value] for value in node.inputs]
        results = call(op.name, op.args, operands, sizes, torch.device("cpu"), traced.objects)
        values.update(zip(node.outputs, results, strict=True))
        for kind, result in zip(op.outputs, results, strict=True):
            for size, actual in zip(kind.shape, result.shape, strict=True):
                if repr(size) in graph.bounds:
                    sizes.setdefault(repr(size), actual)
            shape = [evaluate(size, sizes) for size in kind.shape]
            assert (shape, f"torch.{kind.dtype}") == (list(result.shape), str(result.dtype)), (
                op.text
            )
            assert kind.differentiable == result.requires_grad, op.text
    output = map_tree(traced.output, Operand, lambda _, x: values[graph.outputs[x.index]])
    buffers |= {name: values[value] for name, value in graph.updates.items()}
    return _results(values[graph.loss], output, weights, buffers)


def run_eagerly(model: torch.nn.Module, batch: dict, loss=None) -> dict[str, Tensor]:
    model, batch = copy.deepcopy(model), copy.deepcopy(batch)
    output = model(**batch)
    total = loss(output, batch) if loss else find_loss(output)
    return _results(total, output, dict(model.named_parameters()), dict(model.named_buffers()))


def _results(loss, output, weights, buffers) -> dict[str, Tensor]:
    loss.backward()
    return {
        "loss": loss.reshape(()),
        **{f"output {path}": tensor for path, tensor in tree_leaves(output, Tensor).items()},
        **{f"gradient {name}": w.grad for name, w in weights.items() if w.grad is not None},
        **{f"buffer {name}": tensor for name, tensor in buffers.items()},
    }


def assert_same(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    assert actual.keys() == expected.keys()
    # Some true values are zero and leave only rounding to compare: the gradient of a key's bias,
    # or the running mean of a projection of normalised features.
    norms = {name: float(tensor.detach().double().norm()) for name, tensor in expected.items()}
    floors = {
        kind: 0.01 * max((norms[name] for name in norms if kind in name), default=0)
        for kind in ("gradient", "running_mean")
    }
    for name, tensor in expected.items():
        assert actual[name].shape == tensor.shape, name
        scale = max(norms[name], 1e-12, *(floors[kind] for kind in floors if kind in name))
        error = (actual[name].double() - tensor.double()).norm() / scale
        assert error < TOLERANCE, f"{name} is off by {error:.1e}"


def assert_matches_eager(traced: Trace, model: torch.nn.Module, batch: dict, loss=None) -> None:
    assert traced.graph.holds_for(sizes_of(traced, batch)), traced.graph.guards
    assert_same(run_graph(traced, model, batch), run_eagerly(model, batch, loss))
