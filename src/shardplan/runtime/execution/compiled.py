"""Runs a function of memory-bound ops as compiled kernels, one forward and one backward.

Left to itself, `torch.compile` would choose what to save for backward, and the plan could not say
how much memory that is. So each direction is compiled apart, and only inputs are saved.
"""

import itertools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.torch_private import (
    compile_errors,
    fake_mode_of,
    inputs_read_by,
    is_dispatch_watched,
    without_dispatch_modes,
)
from shardplan.errors import InputError

Kernel = Callable[[list[Tensor], list[Any]], Sequence[Tensor]]
"""Takes tensors, and the numbers that depend on the batch or the rank."""

_SERIAL = itertools.count()


class Compiled:
    def __init__(self, function: Callable[..., Sequence[Tensor]], count: int) -> None:
        """`function` takes `count` tensors, then numbers."""
        self._function, self._count = function, count
        self._forward = _Kernel(lambda tensors, numbers: function(*tensors, *numbers))
        self._backwards: dict[tuple[bool, ...], _Backward] = {}

    def __call__(self, *args: Any) -> Sequence[Tensor]:
        tensors = args[: self._count]
        if not all(tensor.numel() for tensor in tensors):
            return self._function(*args)
        numbers = [int(n) if isinstance(n, int) else n for n in args[self._count :]]
        if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors):
            return self._forward(tensors, numbers)
        wanted = tuple([tensor.requires_grad for tensor in tensors])
        if wanted not in self._backwards:
            self._backwards[wanted] = _Backward(self._function, tensors, numbers)
        return _Apply.apply(self._forward, self._backwards[wanted], numbers, *tensors)


class _Backward:
    """The gradients of a function's inputs, from those inputs and its results' gradients."""

    def __init__(
        self, function: Callable[..., Any], tensors: Sequence[Tensor], numbers: list[Any]
    ) -> None:
        self._function = function
        self._wanted = [slot for slot, tensor in enumerate(tensors) if tensor.requires_grad]
        self._count = len(tensors)
        self.reached: list[int] = []
        """The inputs that get a gradient."""
        self.tracked: list[bool] = []
        """Per result, whether it has one."""
        self.reads = inputs_read_by(lambda *given: self._gradients([*given], numbers), tensors)
        self.kernel = _Kernel(self._gradients)

    def _gradients(self, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
        inputs, seeds = [t.detach() for t in tensors[: self._count]], tensors[self._count :]
        # This only ever runs to be traced, which must stay on one thread.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            leaves = [inputs[slot].requires_grad_() for slot in self._wanted]
            results = self._function(*inputs, *numbers)
            self.tracked = [result.requires_grad for result in results]
            ends = list(itertools.compress(results, self.tracked))
            seeds = seeds or _any_like(ends)
            grads = torch.autograd.grad(ends, leaves, seeds, allow_unused=True) if ends else ()
        self.reached = [slot for slot, g in zip(self._wanted, grads, strict=False) if g is not None]
        return [grad for grad in grads if grad is not None]


def _any_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Made from shapes alone, so that they do not count as reading the tensors."""
    return [torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in tensors]


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, forward: "_Kernel", backward: _Backward, numbers: list[Any], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.backward, ctx.numbers = backward, numbers
        ctx.kinds = [(tensor.shape, tensor.dtype) for tensor in tensors]
        ctx.save_for_backward(*(t if i in backward.reads else None for i, t in enumerate(tensors)))
        results = tuple(forward(tensors, numbers))
        pairs = zip(results, backward.tracked, strict=True)
        ctx.mark_non_differentiable(*(result for result, tracked in pairs if not tracked))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        backward: _Backward = ctx.backward
        # An input that backward does not read is needed for its shape alone.
        inputs = [
            grads[0].new_empty((), dtype=dtype).expand(shape) if saved is None else saved
            for saved, (shape, dtype) in zip(ctx.saved_tensors, ctx.kinds, strict=True)
        ]
        seeds = itertools.compress(grads, backward.tracked)
        made = backward.kernel([*inputs, *seeds], ctx.numbers)
        found = dict(zip(backward.reached, made, strict=True))
        return None, None, None, *map(found.get, range(len(inputs)))


class _Kernel:
    """Compiled for the first shapes that it meets, and once more for all others."""

    def __init__(self, function: Kernel) -> None:
        self._function = function
        # Dynamo need not read the function: it is straight-line code, which AOTAutograd traces.
        opaque = torch.compiler.allow_in_graph(lambda tensors, numbers: function(tensors, numbers))

        def call(tensors: list[Tensor], numbers: list[Any]) -> Sequence[Tensor]:
            return opaque(tensors, numbers)

        # Dynamo keeps its variants, and its limit on them, by code object and name.
        code = call.__code__.replace(co_name=f"fused_{next(_SERIAL)}")
        self._compiled = torch.compile(FunctionType(code, globals(), closure=call.__closure__))

    @torch.no_grad()
    def __call__(self, tensors: Sequence[Tensor], numbers: list[Any]) -> Sequence[Tensor]:
        if not is_dispatch_watched():
            return self._run([tensor.detach() for tensor in tensors], numbers)
        # Under a meter or on fake tensors, the kernel shows as one op that makes its results.
        with without_dispatch_modes():
            if mode := fake_mode_of(tensors):
                with mode:
                    results = self._function([*tensors], numbers)
            else:
                results = self._run([tensor.detach() for tensor in tensors], numbers)
        return [result.clone() for result in results]

    def _run(self, tensors: list[Tensor], numbers: list[Any]) -> Sequence[Tensor]:
        try:
            with torch.autocast(tensors[0].device.type, enabled=False):
                return self._compiled(tensors, numbers)
        except compile_errors() as error:
            raise InputError(
                f"torch.compile failed: {str(error).strip().splitlines()[0]}\nIt needs a C++ "
                "compiler, and Triton on a GPU. Install those, or plan with train.compile = false."
            ) from error
