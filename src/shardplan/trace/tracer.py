"""Traces a model's forward pass into a graph, without weights and without running a kernel."""

import random
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from shardplan import torch_private
from shardplan.errors import ShardplanError, TraceError
from shardplan.graph.ir import Graph, Operand, leaves
from shardplan.trace.convert import to_graph
from shardplan.trace.inputs import Inputs, Placeholder
from shardplan.trace.mutation import current_value
from shardplan.trace.recorder import Recorder
from shardplan.trace.simplify import simplify
from shardplan.trace.stand_ins import StandIns
from shardplan.trace.traced import Untraceable
from shardplan.trace.trees import map_tree, tree_leaves

LossFunction = Callable[[Any, dict[str, Any]], Tensor]


@dataclass(frozen=True)
class Trace:
    graph: Graph
    inputs: Inputs
    output: Any
    """What `forward` returns, with an `Operand` that indexes `graph.outputs` for each tensor."""
    has_loss: bool
    """False when the graph's loss only stands in for one that the script computes."""
    objects: dict[str, Any]
    constants: dict[str, Tensor]


def trace(
    model: nn.Module,
    inputs: Inputs,
    *,
    precision: str = "fp32",
    loss: LossFunction | None = None,
    on_cuda: bool = False,
) -> Trace:
    """Trace `model` in the mode that it is in. Its own tensors are neither read nor changed."""
    recorder = Recorder(on_cuda)
    # A size of 1 would be taken for a broadcast.
    sizes = {name: recorder.symbols.create(name, max(n, 2)) for name, n in inputs.sizes.items()}
    batch = map_tree(
        inputs.arguments,
        Placeholder,
        lambda _, given: recorder.source([sizes.get(d, d) for d in given.shape], given.dtype),  # type: ignore[arg-type]
    )
    sources = {path: tensor.slot.value for path, tensor in tree_leaves(batch, Tensor).items()}
    stand_ins = StandIns(model, recorder, precision)
    returned: list[int] = []

    def numbered(_: str, tensor: Any) -> Operand:
        returned.append(current_value(recorder, recorder.adopt(tensor).slot))
        return Operand(len(returned) - 1)

    try:
        with stand_ins.installed(), _tracing(model, recorder, precision):
            output = model(**batch)
            found = loss(output, batch) if loss else find_loss(output)
            if loss and not (isinstance(found, Tensor) and found.numel() == 1):
                raise Untraceable("model.loss did not return a scalar tensor")
            objective = found.reshape(()) if found is not None else _stand_in_loss(recorder, output)
            template = map_tree(output, Tensor, numbered)
            total = None if objective is None else current_value(recorder, objective.slot)
            updates = stand_ins.updates()
    except ShardplanError:
        raise
    except Exception as error:
        raise TraceError(_explain(error, recorder.modules[-1] or type(model).__name__)) from error
    graph, objects, constants = to_graph(recorder, sources, stand_ins, total, returned, updates)
    graph = simplify(graph, inputs.sizes)
    return Trace(graph, inputs, template, found is not None, objects, constants)


def find_loss(output: Any) -> Any:
    """A scalar, a `loss` field or key, or a tuple's first item."""
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif hasattr(output, "loss"):
        output = output.loss
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    is_scalar = isinstance(output, Tensor) and all(type(n) is int and n == 1 for n in output.shape)
    return output if is_scalar and output.is_floating_point() else None


def stand_in_loss(outputs: list[Tensor]) -> Any:
    """A loss for a model that returns none, so that its backward can be priced and verified."""
    terms = [output.float().square().mean() for output in outputs if output.requires_grad]
    return sum(terms[1:], terms[0]) if terms else None


def _stand_in_loss(recorder: Recorder, output: Any) -> Any:
    tensors = tree_leaves(output, Tensor).values()
    return stand_in_loss([recorder.kernel("own_rows", source=tensor) for tensor in tensors])


@contextmanager
def _tracing(model: nn.Module, recorder: Recorder, precision: str) -> Iterator[None]:
    before = _python_random_state()
    with ExitStack() as stack:
        for context in (
            warnings.catch_warnings(action="ignore"),
            _following_modules(model, recorder),
            torch_private.announce_tracing(),
            torch_private.intercept_functions(lambda *a, **k: _function(recorder, *a, **k)),
            mock.patch.object(torch, "tensor", _keeping_sizes(torch.tensor)),
            mock.patch.object(torch, "as_tensor", _keeping_sizes(torch.as_tensor)),
            mock.patch.object(torch.autograd, "grad", _refuse_gradient),
            mock.patch.object(torch.autograd, "backward", _refuse_gradient),
            mock.patch.object(torch.backends.mha, "get_fastpath_enabled", lambda: False),
            mock.patch.object(torch.autocast, "__init__", _autocast_on_cpu(recorder.on_cuda)),
            torch.device("cpu"),
            torch.enable_grad(),
            torch.autocast("cpu", torch.bfloat16, precision != "fp32", cache_enabled=False),
            torch_private.composite_ops_whole(),
            recorder,
        ):
            stack.enter_context(context)  # type: ignore[arg-type]
        yield
    if _python_random_state() != before:
        raise Untraceable(
            "it draws from Python's or NumPy's random generator, and the draw would be frozen "
            "into every step; use torch's random ops, and choose with torch.where"
        )


@contextmanager
def _following_modules(model: nn.Module, recorder: Recorder) -> Iterator[None]:
    paths = {id(module): path for path, module in model.named_modules()}

    def enter(module: nn.Module, _: Any) -> None:
        recorder.modules.append(paths.get(id(module), recorder.modules[-1]))
        if torch_private.has_backward_hooks(module):
            raise Untraceable(
                "it has a backward hook, which would see one rank's share of the gradient; put "
                "the hook's work in the backward of a torch.autograd.Function"
            )

    def leave(*_: Any) -> None:
        recorder.modules.pop()

    hooks = nn.modules.module
    with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave):
        yield


def _function(recorder: Recorder, cls: Any, apply: Any, *args: Any, **kwargs: Any) -> Any:
    """Record a custom `autograd.Function` as one op, so that it keeps its own backward."""
    if recorder.is_inferring:
        return apply(*args, **kwargs)
    if cls is torch.utils.checkpoint.CheckpointFunction:
        return args[0](*args[2:])
    if kwargs:
        raise Untraceable(f"it passes keyword arguments to {cls.__name__}.apply")
    return recorder.record(f"function.{cls.__qualname__}", cls.apply, {"args": args})


def _keeping_sizes(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`torch.tensor(x.shape[1])` would fix that size for good."""

    def wrapper(data: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not any(isinstance(x, torch_private.SYMBOLIC_TYPES) for x in leaves(data)):
            return make(data, *args, **kwargs)
        if isinstance(data, list | tuple):
            items = [wrapper(item, *args, **kwargs) for item in data]
            return torch.stack(items)
        default = torch.int64 if isinstance(data, torch.SymInt) else torch.get_default_dtype()
        return torch.scalar_tensor(data, dtype=kwargs.get("dtype") or default)

    return wrapper


def _autocast_on_cpu(on_cuda: bool) -> Callable[..., None]:
    """Traced tensors claim to be on the CPU, so a region meant for the GPU must act on them."""
    original = torch.autocast.__init__

    def init(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if on_cuda and device_type == "cuda":
            outer = torch.is_autocast_enabled("cpu")
            device_type, dtype = "cpu", dtype or (None if outer else torch.float16)
        original(self, device_type, dtype, *args, **kwargs)

    return init


def _refuse_gradient(*args: Any, **kwargs: Any) -> None:
    raise Untraceable("it runs a backward pass inside forward, which shardplan cannot shard")


def _python_random_state() -> object:
    state: Any = np.random.get_state()  # noqa: NPY002  Models use the global generator.
    return random.getstate(), state[1].tobytes(), state[2]


def _explain(error: Exception, module: str) -> str:
    libraries = tuple(
        str(Path(file).parent) + "/" for file in (torch.__file__, torch_private.__file__)
    )
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((*libraries, "<"))]
    own = [frame for frame in own if not frame.filename.endswith("contextlib.py")]
    place = f"\n  at {own[-1].filename}:{own[-1].lineno}\n    {own[-1].line}" if own else ""
    if isinstance(error, Untraceable):
        cause = str(error)
    elif "DataDependent" in type(error).__name__:
        cause = "its path depends on a tensor's values; compute both sides and use torch.where"
    else:
        cause = f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"
    return f"Cannot trace module {module!r}: {cause}.{place}"
