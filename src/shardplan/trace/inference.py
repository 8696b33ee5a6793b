"""Infers the results of an op on fake tensors, once for each distinct call."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shardplan.compat import torch_private
from shardplan.compat.torch_private import SymbolTable, TorchDispatchMode, size_key, storage_id
from shardplan.ir.graph import Operand
from shardplan.sharding.kernels.calls import tensors_in
from shardplan.trace.calls import Call, arguments_key, bind, map_result, run
from shardplan.trace.guards import harmless_tests, is_about_layout
from shardplan.trace.shape_cache import ShapeCache
from shardplan.trace.traced import Meta, Traced, Untraceable

_MANY_CALLS = 300
_RECURRENT = {f"aten.{cell}.input" for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


class Inference:
    def __init__(self, on_cuda: bool) -> None:
        self.symbols = SymbolTable()
        self.is_running = False
        self.models_own: set[int] = set()
        """The `id` of each of the model's real parameters and buffers."""
        self._on_cuda = on_cuda
        self._calls: dict[Hashable, Call] = {}
        self._interned: dict[Hashable, Meta] = {}
        self._shapes = ShapeCache(self.source)
        self._ordinary_dispatch = torch_private.dispatch_state()

    def source(self, shape: Any, dtype: torch.dtype, differentiable: bool) -> Meta:
        key = *map(size_key, shape), dtype, differentiable, "source"
        if key not in self._interned:
            with self._faking():
                fake = torch.empty(shape, dtype=dtype, requires_grad=differentiable)
                self._interned[key] = self._intern(fake)
        return self._interned[key]

    def call(
        self, name: str, function: Callable[..., Any], args: dict[str, Any], inputs: list[Meta]
    ) -> Call:
        # Two Function classes may share a name, as when a factory makes them.
        callee = name, getattr(function, "__self__", None)
        key = callee, arguments_key(args), *inputs
        if key in self._calls:
            return self._calls[key]
        if len(self._calls) == _MANY_CALLS:
            # Where few calls are alike, torch's own cache takes longer than the inference.
            self.symbols.fake_mode.cache_enabled = False
        general_key = self._shapes.key(function, args, inputs)
        if output := self._shapes.result(general_key, inputs):
            call = Call(name, function, args, inputs, [output], Operand(0), [None], False, False)
        else:
            call = self._inferred(name, function, args, inputs)
            if self.symbols.forget_pending_sizes():
                return call
            self._shapes.remember(general_key, call)
        self._calls[key] = call
        return call

    def _inferred(
        self, name: str, function: Callable[..., Any], args: dict[str, Any], inputs: list[Meta]
    ) -> Call:
        fakes = [meta.fake for meta in inputs]
        with self._faking(), torch.enable_grad():
            # Equal inputs share one fake tensor, which would hide which of them a result views.
            if name.startswith("function."):
                fakes = [_writable(fake) for fake in fakes]
            else:
                fakes = [
                    _twin(x) if id(x) in map(id, fakes[:i]) else x for i, x in enumerate(fakes)
                ]
            with self.symbols.ignoring(harmless_tests(name, args)):
                result = self._infer(name, function, args, fakes)
            outputs = tensors_in(result)
            storages = {storage_id(fake): i for i, fake in reversed(list(enumerate(fakes)))}
            aliases = [storages.get(storage_id(output)) for output in outputs]
            identity = bool(fakes) and result is fakes[0] and name.startswith("aten.")
            metas = [self._intern(output) for output in outputs]
        numbers = iter(range(len(outputs)))
        shape = map_result(result, lambda x: Operand(next(numbers)) if isinstance(x, Tensor) else x)
        is_random = _is_random(function, args)
        return Call(name, function, args, inputs, metas, shape, aliases, identity, is_random)

    @contextmanager
    def untraced(self) -> Iterator[None]:
        """Ops run as they do outside a trace."""
        outer, self.is_running = self.is_running, True
        try:
            with torch_private.without_dispatch_modes(), self._ordinary_dispatch():
                yield
        finally:
            self.is_running = outer

    @contextmanager
    def _faking(self) -> Iterator[None]:
        with (
            self.untraced(),
            torch_private.python_kernels(),
            self.symbols.fake_mode,
            self.symbols.ignoring(is_about_layout),
        ):
            yield

    def _infer(self, name: str, function: Any, args: dict[str, Any], fakes: list[Tensor]) -> Any:
        if name.startswith("function."):
            return self._infer_function(name, function, args, fakes)
        if name in _RECURRENT:
            # Torch's own inference unrolls the sequence, and so fixes its length.
            time = int(args["batch_first"])
            output, *states = run(name, function, args, [fakes[0].narrow(time, 0, 1), *fakes[1:]])
            # torch 2.11 infers a needless dim in an LSTM's last states.
            states = [state.squeeze(1) if state.dim() == 4 else state for state in states]
            steps = fakes[0].shape[time], fakes[0].shape[1 - time], output.shape[2]
            return output.transpose(0, time).expand(steps).contiguous().transpose(0, time), *states
        if function is torch_private.grouped_matmul() and fakes[0].dtype == torch.float32:
            # The kernels take fp32, but their inference does not.
            return _infer_grouped_matmul(*fakes[:2])
        if name == "aten.bincount.default" and args["weights"] is not None:
            # torch 2.11 infers whole numbers, whatever the weights.
            dtype = torch.float32 if fakes[1].dtype == torch.float32 else torch.float64
            counts = run(name, function, args, fakes)
            return counts if counts.dtype == dtype else counts.to(dtype)
        if self._on_cuda and name == "aten.scaled_dot_product_attention.default":
            # With dropout the CPU falls back to unfused attention, which has other strides.
            args = {**args, "dropout_p": 0.0}
        return run(name, function, args, fakes)

    def _infer_function(
        self, name: str, apply: Any, args: dict[str, Any], fakes: list[Tensor]
    ) -> Any:
        label = apply.__self__.__name__
        writes = [torch_private.write_count(tensor) for tensor in fakes]
        with _InsideFunction(self, label):
            result = run(name, apply, args, fakes)
        if writes != [torch_private.write_count(tensor) for tensor in fakes]:
            raise Untraceable(f"{label} changes an argument in place; return a new tensor instead")
        return result

    def _intern(self, fake: Tensor) -> Meta:
        if fake.layout != torch.strided:
            raise Untraceable("it uses a sparse tensor; use a dense one")
        key = *map(size_key, (*fake.shape, *fake.stride())), fake.dtype, fake.requires_grad
        if key not in self._interned:
            self._interned[key] = Meta(_twin(fake), fake.requires_grad, self.symbols)
        return self._interned[key]


class _InsideFunction(TorchDispatchMode):
    """Watches the ops of a custom Function, which is given nothing but its arguments when run."""

    def __init__(self, inference: Inference, label: str) -> None:
        super().__init__()
        self._inference = inference
        self._label = label

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        bound = bind(op, args, kwargs or {})
        for tensor in tensors_in(list(bound.values())):
            is_real_weight = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.requires_grad
            if (
                isinstance(tensor, Traced)
                or is_real_weight
                or id(tensor) in self._inference.models_own
            ):
                raise Untraceable(
                    f"{self._label} uses a parameter, buffer or activation that is not one of its "
                    "arguments; pass that tensor to apply"
                )
        with self._inference.symbols.ignoring(harmless_tests(str(op), bound)):
            return op(*args, **(kwargs or {}))


def _twin(fake: Tensor) -> Tensor:
    own = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype)
    return own.requires_grad_(fake.requires_grad)


def _writable(fake: Tensor) -> Tensor:
    """A copy that is no leaf, so that a write to it is found, and does not just fail."""
    return _twin(fake).clone() if fake.requires_grad else _twin(fake)


def _infer_grouped_matmul(left: Tensor, right: Tensor) -> Tensor:
    if right.dim() != 3:
        raise Untraceable("its grouped matmul has no matrix for each group, which needs bf16")
    result = left.new_empty((*left.shape[:-1], right.shape[-1]))
    return result.requires_grad_(left.requires_grad or right.requires_grad)


def _is_random(function: Any, args: dict[str, Any]) -> bool:
    if not isinstance(function, torch_private.OpOverload):
        return False
    if function.namespace != "aten":
        return True
    switched_off = args.get("train") is False or args.get("training") is False
    never = any(args.get(name) == 0 for name in ("dropout_p", "dropout"))
    return torch.Tag.nondeterministic_seeded in function.tags and not switched_off and not never
