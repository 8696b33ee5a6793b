"""Puts traced tensors in the place of a model's own, and takes them out again."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn

from shardplan.compat import torch_private
from shardplan.hf.fp32_tensors import precisions
from shardplan.trace.mutation import current_value
from shardplan.trace.recorder import Recorder
from shardplan.trace.traced import Traced, Untraceable

_HALF = (torch.float16, torch.bfloat16)


def stored_dtype(dtype: torch.dtype, precision: str) -> torch.dtype:
    """The dtype in which a parameter is stored, whichever it was loaded in."""
    if precision == "bf16" and dtype.is_floating_point:
        return torch.bfloat16
    return torch.float32 if dtype in _HALF else dtype


def compute_dtype(dtype: torch.dtype, precision: str) -> torch.dtype:
    return stored_dtype(dtype, "fp32" if precision == "fp32" else "bf16")


class FakeWeights:
    """For one call of `forward`."""

    def __init__(self, model: nn.Module, recorder: Recorder, precision: str) -> None:
        self._model = model
        self._recorder = recorder
        self.parameters: dict[str, int] = {}
        self.buffers: dict[str, int] = {}
        self._installed: list[tuple[str, dict[str, Any], dict[str, Any], bool]] = []
        for path, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                self._refuse(f"{path}.", "it is TorchScript; use the module that it was made from")
        precision_of = precisions(model, precision)
        for name, parameter in model.named_parameters():
            self._check(name, parameter)
            dtype = compute_dtype(parameter.dtype, precision_of[name])
            tensor = self._fake(parameter, dtype, parameter.requires_grad)
            tensor.slot.frozen = f"the parameter {name}; change parameters outside forward"
            torch_private.mark_as_parameter(tensor)
            self.parameters[name] = tensor.slot.value
        for name, buffer in model.named_buffers():
            self._check(name, buffer)
            tensor = self._fake(buffer, stored_dtype(buffer.dtype, "fp32"), False)
            self.buffers[name] = tensor.slot.value

    @contextmanager
    def installed(self) -> Iterator[None]:
        known = self._recorder.known
        with ExitStack() as stack:
            for path, module in self._model.named_modules():
                parameters, buffers = torch_private.own_tensors(module)
                for table in (parameters, buffers):
                    stack.callback(_refill, table, dict(table))
                    table.update({key: known[id(t)] for key, t in table.items() if t is not None})
                    self._installed.append((path, table, dict(table), table is buffers))
                self._install_attributes(vars(module), stack)
            yield

    def updates(self) -> dict[str, int]:
        """The buffers that the call changed. A change to any other of its tensors is refused."""
        self._check_assignments()
        updates = {}
        for name, value in self.buffers.items():
            now = self._recorder.adopt(self._model.get_buffer(name))
            if current_value(self._recorder, now.slot) != value:
                before = self._recorder.metas[value].fake
                if tuple(now.shape) != tuple(before.shape):
                    self._refuse(name, f"it changes the shape of its buffer {name}")
                updates[name] = current_value(self._recorder, now.detach().to(before.dtype).slot)
        return updates

    def _check(self, name: str, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            self._refuse(name, f"{name} is lazy and has no shape yet; call the model once first")
        if torch_private.has_backward_hooks(tensor):
            self._refuse(
                name,
                f"{name} has a gradient hook, which would not run; do the hook's work after "
                "backward, or in the backward of a torch.autograd.Function",
            )

    def _fake(self, real: Tensor, dtype: torch.dtype, differentiable: bool) -> Traced:
        tensor = self._recorder.source(real.shape, dtype, differentiable)
        self._recorder.known[id(real)] = tensor
        self._recorder.inference.models_own.add(id(real))
        return tensor

    def _install_attributes(self, attributes: dict[str, Any], stack: ExitStack) -> None:
        # Autocast passes over a tensor on another device, so plain tensors need fake tensors too.
        for key, real in list(attributes.items()):
            if type(real) is Tensor and not real.requires_grad and real.layout == torch.strided:
                attributes[key] = self._recorder.adopt(real)
                stack.callback(_take_out, attributes, key, attributes[key], real)
        config = attributes.get("config")
        if getattr(config, "use_cache", False):
            stack.enter_context(mock.patch.object(config, "use_cache", False))

    def _check_assignments(self) -> None:
        held = Counter(id(t) for *_, before, _ in self._installed for t in before.values())
        for path, table, before, is_buffer in self._installed:
            for key in table | before:
                old, new, name = before.get(key), table.get(key), f"{path}.{key}".lstrip(".")
                if new is old:
                    continue
                if not is_buffer:
                    self._refuse(name, f"it replaces the parameter {name}; do that outside forward")
                if old is None or new is None:
                    self._refuse(name, f"it adds or removes the buffer {name}; do that in __init__")
                if held[id(old)] > 1:
                    self._refuse(name, f"it replaces the shared buffer {name}; write with copy_")

    def _refuse(self, name: str, reason: str) -> NoReturn:
        self._recorder.modules.append(name.rpartition(".")[0])
        raise Untraceable(reason)


def _refill(table: dict[str, Any], content: dict[str, Any]) -> None:
    table.clear()
    table.update(content)


def _take_out(attributes: dict[str, Any], key: str, fake: Tensor, real: Tensor) -> None:
    if attributes.get(key) is fake:
        attributes[key] = real
