"""Puts traced tensors in the place of a model's own, and takes them out again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from shardplan import torch_private
from shardplan.trace.mutation import current_value
from shardplan.trace.recorder import Recorder
from shardplan.trace.traced import Traced, Untraceable

_HALF = (torch.float16, torch.bfloat16)


def stored_dtype(dtype: torch.dtype, precision: str) -> torch.dtype:
    """The dtype in which a parameter rests, whichever it was loaded in."""
    if precision == "bf16" and dtype.is_floating_point:
        return torch.bfloat16
    return torch.float32 if dtype in _HALF else dtype


def compute_dtype(dtype: torch.dtype, precision: str) -> torch.dtype:
    return stored_dtype(dtype, "fp32" if precision == "fp32" else "bf16")


class StandIns:
    def __init__(self, model: nn.Module, recorder: Recorder, precision: str) -> None:
        self._model = model
        self._recorder = recorder
        self.parameters: dict[str, int] = {}
        self.buffers: dict[str, int] = {}
        for name, parameter in model.named_parameters():
            dtype = compute_dtype(parameter.dtype, precision)
            tensor = self._stand_in(parameter, dtype, parameter.requires_grad)
            tensor.slot.frozen = f"the parameter {name}; change parameters outside forward"
            torch_private.mark_as_parameter(tensor)
            self.parameters[name] = tensor.slot.value
        for name, buffer in model.named_buffers():
            tensor = self._stand_in(buffer, stored_dtype(buffer.dtype, "fp32"), False)
            self.buffers[name] = tensor.slot.value
        self._attributes = {path: dict(vars(module)) for path, module in model.named_modules()}

    def _stand_in(self, real: Tensor, dtype: torch.dtype, differentiable: bool) -> Traced:
        tensor = self._recorder.source(real.shape, dtype, differentiable)
        self._recorder.known[id(real)] = tensor
        return tensor

    @contextmanager
    def installed(self) -> Iterator[None]:
        known = self._recorder.known
        with ExitStack() as stack:
            for module in self._model.modules():
                stack.enter_context(mock.patch.dict(vars(module)))
                for table in torch_private.own_tensors(module):
                    stand_ins = {key: known[id(t)] for key, t in table.items() if t is not None}
                    stack.enter_context(mock.patch.dict(table, stand_ins))
                config = vars(module).get("config")
                if getattr(config, "use_cache", False):
                    stack.enter_context(mock.patch.object(config, "use_cache", False))
            yield

    def updates(self) -> dict[str, int]:
        """The buffers that the traced call changed. Any other change of state is refused."""
        for path, module in self._model.named_modules():
            for key, before in self._attributes.get(path, {}).items():
                if self._is_running_state(before, vars(module).get(key)):
                    self._recorder.modules.append(path)
                    raise Untraceable(
                        f"it changes its attribute {key!r} on every call, and later steps would "
                        "not see the change; keep that state in a buffer"
                    )
        updates = {}
        for name, value in self.buffers.items():
            now = self._recorder.adopt(self._model.get_buffer(name))
            if current_value(self._recorder, now.slot) != value:
                if tuple(now.shape) != tuple(self._recorder.metas[value].fake.shape):
                    raise Untraceable(f"it changes the shape of its buffer {name}")
                updates[name] = current_value(self._recorder, now.detach().slot)
        return updates

    def _is_running_state(self, before: Any, after: Any) -> bool:
        if isinstance(before, Tensor):
            return after is not before and id(before) in self._recorder.known
        return (
            type(before) in (int, float)
            and type(after) is not torch.SymInt
            and (isinstance(after, Tensor) or after != before)
        )
