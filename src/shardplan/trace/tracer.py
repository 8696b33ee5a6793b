"""Traces a model's forward pass into a graph, without weights and without running a kernel."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.errors import ShardplanError, TraceError
from shardplan.graph.ir import Operand
from shardplan.graph.sizes import symbol
from shardplan.trace import blame
from shardplan.trace.convert import to_graph
from shardplan.trace.inputs import Inputs, Placeholder
from shardplan.trace.mutation import current_value
from shardplan.trace.patches import tracing
from shardplan.trace.python_state import PythonState
from shardplan.trace.recorder import Recorder
from shardplan.trace.replay import Step, check_repeats
from shardplan.trace.result import Trace
from shardplan.trace.simplify import simplify
from shardplan.trace.size_one import extended_to, have_same_values
from shardplan.trace.stand_ins import StandIns
from shardplan.trace.traced import Untraceable
from shardplan.trace.trees import map_tree, tree_leaves

LossFunction = Callable[[Any, dict[str, Any]], Tensor]


def trace(
    model: nn.Module,
    inputs: Inputs,
    *,
    precision: str = "fp32",
    loss: LossFunction | None = None,
    on_cuda: bool = False,
) -> Trace:
    """Trace `model` in the mode that it is in. Its own tensors are neither read nor changed.

    The graph holds for `inputs.sizes`, and for any other sizes that pass its guards.
    """
    # A size of 1 would be taken for a broadcast, so it is traced as 2 where that does as well.
    traced = _Tracer(model, inputs, precision, loss, on_cuda, fixed=()).trace()
    ones = [name for name, size in inputs.sizes.items() if size == 1]
    if not ones or traced.graph.holds_for(inputs.sizes):
        return traced
    special = _Tracer(model, inputs, precision, loss, on_cuda, fixed=ones).trace()
    has_same_constants = have_same_values(traced.constants, special.constants)
    extended = has_same_constants and extended_to(traced.graph, special.graph, inputs.sizes)
    return replace(traced, graph=extended) if extended else special


def find_loss(output: Any) -> Any:
    """A scalar, a `loss` field or key, or a tuple's first item."""
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif hasattr(output, "loss"):
        output = output.loss
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    return output if _is_scalar(output) and output.is_floating_point() else None


def stand_in_loss(outputs: list[Tensor]) -> Any:
    """A loss for a model that returns none, so that its backward can be priced and verified."""
    terms = [output.float().square().mean() for output in outputs if output.requires_grad]
    return sum(terms[1:], terms[0]) if terms else None


class _Tracer:
    def __init__(
        self,
        model: nn.Module,
        inputs: Inputs,
        precision: str,
        loss: LossFunction | None,
        on_cuda: bool,
        fixed: Collection[str],
    ) -> None:
        self._model, self._inputs, self._precision, self._loss = model, inputs, precision, loss
        self._recorder = Recorder(on_cuda)
        self._fixed = fixed
        self._sizes: dict[int | str, Any] = {
            name: size if name in fixed else self._recorder.symbols.create(name, max(size, 2))
            for name, size in inputs.sizes.items()
        }

    def trace(self) -> Trace:
        recorder, state = self._recorder, PythonState(self._model, [self._loss])
        try:
            step = self._call()
            converted = to_graph(recorder, step)
            check_repeats(recorder, state, step, self._call)
        except ShardplanError:
            raise
        except Exception as error:
            raise TraceError(self._explain(error)) from error
        finally:
            state.restore()
        graph, objects, constants = converted
        pins = [symbol(f"{name} == 1") for name in self._fixed]
        graph = replace(graph, guards=(*graph.guards, *pins))
        graph = simplify(graph, self._inputs.sizes, recorder.on_cuda)
        read = {*(value for node in graph.nodes for value in node.inputs), *step.results}
        graph = replace(graph, constants={k: v for k, v in graph.constants.items() if v in read})
        constants = {name: constants[name] for name in graph.constants}
        return Trace(graph, self._inputs, step.output, step.has_loss, objects, constants)

    def _call(self) -> Step:
        recorder = self._recorder
        batch = map_tree(self._inputs.arguments, Placeholder, self._input)
        inputs = {path: tensor.slot.value for path, tensor in tree_leaves(batch, Tensor).items()}
        stand_ins = StandIns(self._model, recorder, self._precision)
        outputs: list[int] = []

        def numbered(_: str, tensor: Tensor) -> Operand:
            outputs.append(self._value(tensor))
            return Operand(len(outputs) - 1)

        with stand_ins.installed(), tracing(self._model, recorder, self._precision):
            output = self._model(**batch)
            found = self._loss(output, batch) if self._loss else find_loss(output)
            if self._loss and not _is_scalar(found):
                raise Untraceable("model.loss did not return a scalar tensor")
            if found is None:
                tensors = tree_leaves(output, Tensor).values()
                total = stand_in_loss([recorder.kernel("own_rows", source=x) for x in tensors])
            else:
                total = found.reshape(())
            template = map_tree(output, Tensor, numbered)
            loss = None if total is None else self._value(total)
            updates = stand_ins.updates()
        parameters, buffers = stand_ins.parameters, stand_ins.buffers
        return Step(
            inputs, parameters, buffers, loss, found is not None, template, outputs, updates
        )

    def _input(self, _: str, given: Placeholder) -> Tensor:
        return self._recorder.source(
            [self._sizes.get(dim, dim) for dim in given.shape], given.dtype
        )

    def _value(self, tensor: Tensor) -> int:
        return current_value(self._recorder, self._recorder.adopt(tensor).slot)

    def _explain(self, error: Exception) -> str:
        path = self._recorder.modules[-1]
        if isinstance(error, Untraceable):
            cause = str(error)
        elif "DataDependent" in type(error).__name__:
            cause = "its path depends on a tensor's values; compute both sides and use torch.where"
        else:
            cause = blame.describe(error)
        if isinstance(error, Untraceable) and error.line:
            place = blame.quote(*error.line)
        else:
            place = blame.source_line(error) or _definition(self._model.get_submodule(path))
        return f"Cannot trace module {path or type(self._model).__name__!r}: {cause}.{place}"


def _is_scalar(output: Any) -> bool:
    return isinstance(output, torch.Tensor) and all(type(n) is int and n == 1 for n in output.shape)


def _definition(module: nn.Module) -> str:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    is_known = code is not None and blame.is_users(code.co_filename)
    return blame.quote(code.co_filename, code.co_firstlineno) if code and is_known else ""
