"""transformers' experts interface, through which its mixtures of experts run their experts."""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

from torch import Tensor

Activation = Callable[[Tensor], Tensor]

GROUPED_MATMUL_FALLBACK = "transformers::grouped_mm_fallback"
"""The op that transformers calls in place of torch's, while it is traced in another dtype than
bfloat16."""
_ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")
_EQUIVALENT = (None, "eager", "auto", "grouped_mm", "batched_mm")
"""Transformers' own implementations. One that a user registered may compute something else."""


class ExpertsCall(NamedTuple):
    tokens: Tensor
    choices: Tensor
    shares: Tensor
    up: Tensor
    down: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None
    activation: Activation
    transposed: bool


Handler = Callable[[ExpertsCall], Tensor | None]
"""Returns the layer's result, or None to leave the call to transformers."""


def intercepting_experts(handle: Handler) -> AbstractContextManager[Any]:
    moe = sys.modules.get("transformers.integrations.moe")
    interface: Any = getattr(moe, "ALL_EXPERTS_FUNCTIONS", None)
    if not hasattr(interface, "get_interface"):
        return nullcontext()
    look_up = interface.get_interface

    def get_interface(name: str | None, default: Any) -> Any:
        found = look_up(name, default)
        return partial(_run, handle, found) if name in _EQUIVALENT else found

    return mock.patch.object(interface, "get_interface", get_interface)


def _run(handle: Handler, stock: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    is_unusual = any(
        getattr(module, flag, False) for flag in ("has_post_expert_norm", "_is_expert_parallel")
    )
    given: list[Any] = [*args, *(kwargs.get(name) for name in _ARGUMENTS[len(args) :])]
    if is_unusual or [getattr(x, "ndim", None) for x in given] != [2, 2, 2]:
        return stock(module, *args, **kwargs)
    tokens, choices, shares = given
    name = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
    call = ExpertsCall(
        tokens,
        choices,
        shares,
        up=getattr(module, name),
        down=module.down_proj,
        up_bias=getattr(module, f"{name}_bias") if module.has_bias else None,
        down_bias=module.down_proj_bias if module.has_bias else None,
        activation=_activation(module),
        transposed=module.is_transposed,
    )
    result = handle(call)
    return stock(module, *args, **kwargs) if result is None else result


def _activation(module: Any) -> Activation:
    """The layer's activation, cut loose from its weights."""
    if not getattr(module, "has_gate", True):
        return module.act_fn
    gate = module._apply_gate
    if not inspect.ismethod(gate):
        return gate
    attributes = {**vars(module), **dict(module.named_children())}
    public = {key: value for key, value in attributes.items() if not key.startswith("_")}
    return partial(gate.__func__, SimpleNamespace(**public))
