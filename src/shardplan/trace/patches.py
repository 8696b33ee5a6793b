"""What is changed in torch and Python while a model is traced, and changed back after."""

import builtins
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from shardplan import torch_private
from shardplan.graph.ir import leaves
from shardplan.trace.calls import Verbatim
from shardplan.trace.experts import recording_experts
from shardplan.trace.recorder import Recorder
from shardplan.trace.traced import Traced, Untraceable

_BACKWARD = "it runs a backward pass inside forward, which shardplan cannot shard"
_SEEDING = "it seeds torch's random generator, which shardplan seeds op by op; seed it outside"


@contextmanager
def tracing(model: nn.Module, recorder: Recorder, precision: str) -> Iterator[None]:
    with torch.device("cpu"):
        # torch lists its factories once, here. With a patched one on the list, no later
        # `torch.device` or `set_default_device` would reach the real one.
        torch.empty(0)
    contexts: list[Callable[[], AbstractContextManager[Any]]] = [
        lambda: warnings.catch_warnings(action="ignore"),
        lambda: _following_modules(model, recorder),
        lambda: recording_experts(recorder),
        torch_private.announce_tracing,
        lambda: torch_private.intercept_functions(partial(_function, recorder)),
        lambda: mock.patch.multiple(
            torch, tensor=_keeping_sizes(torch.tensor), as_tensor=_keeping_sizes(torch.as_tensor)
        ),
        lambda: _refusing(torch, "manual_seed", _SEEDING),
        lambda: _refusing(torch.autograd, "grad", _BACKWARD),
        lambda: _refusing(torch.autograd, "backward", _BACKWARD),
        lambda: mock.patch.object(torch.backends.mha, "get_fastpath_enabled", lambda: False),
        lambda: mock.patch.object(torch.autocast, "__init__", _autocast_on_cpu(recorder.on_cuda)),
        lambda: mock.patch.object(builtins, "len", _symbolic_length(len)),
        lambda: torch.device("cpu"),
        torch.enable_grad,
        lambda: torch.autocast("cpu", torch.bfloat16, precision != "fp32", cache_enabled=False),
        torch_private.composite_ops_whole,
        lambda: recorder,
    ]
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        yield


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


def _function(recorder: Recorder, cls: Any, apply: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a custom `autograd.Function` as one op, so that it keeps its own backward."""
    if recorder.inference.is_running:
        return apply(*args, **kwargs)
    if cls is torch.utils.checkpoint.CheckpointFunction:
        return args[0](*args[2:])
    if kwargs:
        raise Untraceable(f"it passes keyword arguments to {cls.__name__}.apply")
    arguments = tuple(map(_verbatim, args))
    return recorder.record(f"function.{cls.__qualname__}", cls.apply, {"args": arguments})


def _verbatim(argument: Any) -> Any:
    """`x[[0, 1]]` is not `x[0, 1]`, so a list of plain values must stay a list."""
    is_plain = all(isinstance(x, int | float | str | None) for x in leaves(argument))
    if is_plain and isinstance(argument, list | tuple):
        return Verbatim(repr(argument), argument)
    return argument


def _keeping_sizes(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`torch.tensor(x.shape[1])` would fix that size for good."""

    def wrapper(data: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not any(isinstance(x, torch_private.SYMBOLIC_TYPES) for x in leaves(data)):
            return make(data, *args, **kwargs)
        if isinstance(data, list | tuple):
            items = [wrapper(item, *args, **kwargs) for item in data]
            return torch.stack(items)
        default = {torch.SymInt: torch.int64, torch.SymBool: torch.bool}.get(type(data))
        dtype = kwargs.get("dtype", args[0] if args else None)
        return torch.scalar_tensor(data, dtype=dtype or default or torch.get_default_dtype())

    return wrapper


def _symbolic_length(length: Callable[[Any], int]) -> Callable[[Any], int]:
    """Python makes `__len__` return a plain int, so `len(x)` would fix the batch size."""
    return lambda x: x.shape[0] if type(x) is Traced and x.dim() else length(x)


def _autocast_on_cpu(on_cuda: bool) -> Callable[..., None]:
    """Traced tensors claim to be on the CPU, so a region meant for the GPU must act on them."""
    original = torch.autocast.__init__

    def init(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if on_cuda and device_type == "cuda":
            outer = torch.is_autocast_enabled("cpu")
            device_type, dtype = "cpu", dtype or (None if outer else torch.float16)
        original(self, device_type, dtype, *args, **kwargs)

    return init


@contextmanager
def _refusing(owner: ModuleType, name: str, reason: str) -> Iterator[None]:
    """A module that is first imported meanwhile may keep the stand-in, so it works afterwards."""
    original, is_tracing = getattr(owner, name), True

    def refuse(*args: Any, **kwargs: Any) -> Any:
        if is_tracing:
            raise Untraceable(reason)
        return original(*args, **kwargs)

    try:
        with mock.patch.object(owner, name, refuse):
            yield
    finally:
        is_tracing = False
