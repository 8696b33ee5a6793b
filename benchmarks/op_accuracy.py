"""Each op's estimated bytes against real CPU execution, and each model's FLOPs against torch's."""

import sys
from collections.abc import Iterator

import torch
from harness import on_mesh, problem_for
from torch.utils.flop_counter import FlopCounterMode
from zoo import DIRECTORY, ENTRIES

from shardplan.compat.torch_private import announce_tracing
from shardplan.cost.model import Shared
from shardplan.models import ModelSource
from shardplan.sharding.kernels.calls import call
from shardplan.sharding.position import Position
from shardplan.trace.tracer import find_loss
from shardplan.trace.trees import map_tree


def _key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def op_bytes(name: str) -> Iterator[tuple[str, tuple[int, int], tuple[int, int]]]:
    """Run a zoo model op by op. Yields each op's (output, saved) bytes, estimated and real."""
    problem = problem_for(on_mesh(name, (1,)))
    source, graph = ModelSource(problem.config, DIRECTORY), problem.graph
    factored, cost_model = problem.factorings.on((1,)), problem.cost_model((1,), 1)
    model = source.build_random(0)
    given = source.make_batch(problem.config.batch.global_size, problem.config.batch.seq_len)
    tensors = {**given, **dict(model.named_parameters()), **dict(model.named_buffers())}
    tables = {**graph.inputs, **graph.parameters, **graph.buffers, **graph.constants}
    values = {value: {**tensors, **problem.trace.constants}[key] for key, value in tables.items()}
    scope = Position((1,), (0,)).scope(cost_model.sizes)
    for node, signature in zip(graph.nodes, factored.signatures, strict=True):
        strategy, inputs = signature.strategy({}), [values[value] for value in node.inputs]
        saved: dict[int, int] = {}

        def pack(tensor: torch.Tensor, saved: dict[int, int] = saved) -> torch.Tensor:
            saved[_key(tensor)] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            outputs = call(
                *strategy.call, inputs, scope, torch.device("cpu"), problem.trace.objects
            )
        values.update(zip(node.outputs, outputs, strict=True))
        made = {_key(t): t.untyped_storage().nbytes() for t in outputs}
        real = (
            sum(size for key, size in made.items() if key not in map(_key, inputs)),
            sum(saved.values()),
        )
        cost = cost_model.op(strategy)
        held = {_key(inputs[i]): inputs[i].untyped_storage().nbytes() for i in cost.saved_inputs}
        own = [cost.outputs[i] for i in cost.saved_outputs]
        kept = (
            cost.saved_extra + sum(held.values()) + sum(n for n in own if not isinstance(n, Shared))
        )
        yield node.op.kind, (cost.output_bytes, kept), real


def flops(name: str) -> tuple[int, int]:
    """One step's FLOPs: as a plan states them, and as `FlopCounterMode` counts them on meta."""
    problem = problem_for(on_mesh(name, (1,)))
    factored, cost_model = problem.factorings.on((1,)), problem.cost_model((1,), 1)
    costs = [cost_model.op(factored.signatures[i].strategy({})) for i in factored.training_nodes]
    source = ModelSource(problem.config, DIRECTORY)
    model = source.build_meta()
    batch = source.make_batch(problem.config.batch.global_size, problem.config.batch.seq_len)
    with announce_tracing(), FlopCounterMode(display=False) as counter:
        find_loss(model(**map_tree(batch, torch.Tensor, lambda _, t: t.to("meta")))).backward()
    return int(sum(c.forward.flops + c.backward.flops for c in costs)), counter.get_total_flops()


def main(names: list[str]) -> int:
    kinds, wrong, ops = set(), set(), 0
    print("| model | ops | with other bytes | estimated FLOPs | counted FLOPs |")
    print("|---|---|---|---|---|")
    for name in names or ENTRIES:
        rows = list(op_bytes(name))
        misses = [row for row in rows if row[1] != row[2]]
        kinds.update(row[0] for row in rows)
        wrong.update(misses)
        ops += len(rows)
        try:
            estimated, counted = (f"{n:,}" for n in flops(name))
        except (RuntimeError, NotImplementedError):
            estimated, counted = "", "does not run on meta"
        print(f"| {name} | {len(rows)} | {len(misses)} | {estimated} | {counted} |", flush=True)
    print(f"\n{ops:,} ops of {len(kinds)} kinds. Differing (output, saved) bytes: {sorted(wrong)}")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
