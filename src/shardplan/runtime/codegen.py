"""Writes a segment's instructions as straight-line Python."""

import keyword
import linecache
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardplan.graph.ir import Named, Operand
from shardplan.graph.sizes import BATCH, STEP_BATCH, Symbolic, symbols_in
from shardplan.kernels.calls import Objects, arrange, function_for, named_object, tensors_in
from shardplan.program.lower import Body, Compute, Convert, Instruction, Program, Stage
from shardplan.spmd.batching import VALUE_ARGUMENTS
from shardplan.spmd.layout import real_axes
from shardplan.torch_private import OpOverload, schema


@dataclass(frozen=True)
class Code:
    source: str
    forward: Callable[..., tuple[torch.Tensor, ...]]
    """`forward(frame, *inputs)` returns the outputs."""
    replay: Callable[..., object]
    """`replay(frame, *replay_inputs)` runs the recomputed instructions again."""


def generate(program: Program, stage: Stage, objects: Objects, compiled: bool = False) -> Code:
    body, writer = stage.body, _Writer(program, stage, objects)
    source = writer.function("forward", body.inputs, body.instructions, body.outputs)
    if body.replayed:
        source += "\n\n" + writer.function("replay", body.replay_inputs, body.replayed, ())
    filename = f"<shardplan segment {id(body):x}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), writer.namespace)
    return Code(source, writer.namespace["forward"], writer.namespace.get("replay", tuple))


class _Writer:
    def __init__(self, program: Program, stage: Stage, objects: Objects) -> None:
        self._decisions = program.decisions
        self._graph = program.decisions.factored.graph
        self._body: Body = stage.body
        self._start = stage.segment.nodes.start
        self._objects = objects
        self.namespace: dict[str, Any] = {"math": math, "torch": torch, "tensors_in": tensors_in}
        self.namespace.update(inf=math.inf, nan=math.nan)

    def function(
        self,
        name: str,
        inputs: Sequence[int],
        instructions: Sequence[Instruction],
        outputs: Sequence[int],
    ) -> str:
        last_use = {t: i for i, each in enumerate(instructions) for t in each.inputs + each.outputs}
        lines = []
        unheld = set(self._body.replay_inputs) if name == "forward" else set()
        for i, instruction in enumerate(instructions):
            for tensor in instruction.inputs if instruction.fate == "recompute" else ():
                lines += [f"frame.hold({tensor}, x{tensor})"] * (tensor in unheld)
                unheld.discard(tensor)
            lines += self._lines(instruction)
            touched = dict.fromkeys(instruction.inputs + instruction.outputs)
            if dead := [t for t in touched if last_use[t] == i and t not in outputs]:
                lines.append(f"del {_names(dead)}")
        lines.append(f"return ({_names(outputs)}{',' * (len(outputs) == 1)})")
        header = f"def {name}({', '.join(['frame', *(f'x{t}' for t in inputs)])}):"
        return (
            "\n    ".join(
                [header, "size, length, start = frame.sizes, frame.length, frame.start", *lines]
            )
            + "\n"
        )

    def _lines(self, instruction: Instruction) -> Iterator[str]:
        number = self._body.instructions.index(instruction)
        targets = _names(instruction.outputs)

        def called(function: str, *arguments: str) -> str:
            if instruction.fate == "keep":
                return f"{function}({', '.join(arguments)})"
            return f"frame.track({', '.join([str(number), function, *arguments])})"

        if isinstance(instruction, Convert):
            self.namespace[f"layouts{number}"] = instruction
            steps = ", ".join(f"{step.kind}{list(step.axes)}" for step in instruction.steps)
            source = _names(instruction.inputs)
            yield f"{targets} = {called(f'frame.converter(layouts{number})', source)}  # {steps}"
        else:
            yield from self._compute(instruction, called)

    def _compute(self, instruction: Compute, called: Callable[..., str]) -> Iterator[str]:
        strategy, op = instruction.strategy, instruction.strategy.signature.op
        name, args = strategy.call
        replicas = tuple(a for a in real_axes(self._decisions.mesh) if a not in strategy.axes)
        own_backward = op.has_custom_backward and replicas
        operands = [f"x{tensor}" for tensor in instruction.inputs]
        if own_backward:
            operands = [f"frame.shared_gradient({replicas}, {x})" for x in operands]
        if self._decisions.factored.batching.obstacle is None:
            args = {k: _over_step(v) if k in VALUE_ARGUMENTS else v for k, v in args.items()}
        positional, keywords = arrange(name, args)
        arguments = [self._source(argument, operands) for argument in positional]
        arguments += [f"{key}={self._source(value, operands)}" for key, value in keywords.items()]
        function = re.sub(r"\W", "_", name.removeprefix("aten.").removesuffix(".default")) + "_"
        self.namespace[function] = function_for(name, self._objects)
        if op.random:
            yield f"frame.seed({instruction.place[0]}, {strategy.axes})"
        targets, call = _names(instruction.outputs), called(function, *arguments)
        plain = len(op.outputs) == 1 and name not in self._objects
        plain = plain and _returns_one_tensor(self.namespace[function])
        statement = f"{targets} = {call}" if plain else f"[{targets}] = tensors_in({call})"
        yield f"{statement}  # {self._graph.names[self._start + instruction.place[0]]!a}"
        for tensor, kind in zip(instruction.outputs, op.outputs, strict=True):
            if own_backward and kind.differentiable:
                yield f"x{tensor} = frame.whole_gradient({replicas}, x{tensor})"
            if instruction.scaled:
                yield f"x{tensor} = x{tensor} * (size[{STEP_BATCH!r}] / size[{BATCH!r}])"
            for dim, size in enumerate(kind.shape):
                if repr(size) in self._graph.bounds:
                    yield f"size.setdefault({repr(size)!r}, x{tensor}.shape[{dim}])"

    def _source(self, argument: Any, operands: Sequence[str]) -> str:
        if isinstance(argument, tuple):
            return f"[{', '.join(self._source(item, operands) for item in argument)}]"
        if isinstance(argument, Operand):
            return operands[argument.index]
        if isinstance(argument, Symbolic):
            names = symbols_in(argument) - set(keyword.kwlist)
            return re.sub(
                r"\w+", lambda m: f"size[{m[0]!r}]" if m[0] in names else m[0], repr(argument)
            )
        if not isinstance(argument, Named):
            return repr(argument)
        if argument.name in self._objects:
            self.namespace[argument.name] = named_object(argument, self._objects)
        return f"frame.{argument.name}" if argument.name in ("device", "ranks") else argument.name


def _returns_one_tensor(function: Any) -> bool:
    return isinstance(function, OpOverload) and [
        str(result.type) for result in schema(function).returns
    ] == ["Tensor"]


def _over_step(argument: Any) -> Any:
    if not isinstance(argument, Symbolic):
        return argument
    terms = tuple(re.sub(rf"\b{BATCH}\b", STEP_BATCH, term) for term in argument.terms)
    return Symbolic(terms, argument.coefficient)


def _names(tensors: Sequence[int]) -> str:
    return ", ".join(f"x{tensor}" for tensor in tensors)
