"""Records a Hugging Face layer of experts as one op, through transformers' experts interface.

Spelled out, the layer sorts all tokens of the batch together, which no rank can do alone.
"""

import hashlib
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from shardplan.compat.torch_private import TorchDispatchMode
from shardplan.ir.graph import leaves
from shardplan.sharding.kernels.expert_layers import swiglu
from shardplan.trace.calls import Verbatim
from shardplan.trace.recorder import Recorder

Activation = Callable[[Tensor], Tensor]

_ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")
_EQUIVALENT = (None, "eager", "auto", "grouped_mm", "batched_mm")
"""Transformers' own implementations. One that a user registered may compute something else."""


def recording_experts(recorder: Recorder) -> AbstractContextManager[Any]:
    moe = sys.modules.get("transformers.integrations.moe")
    interface: Any = getattr(moe, "ALL_EXPERTS_FUNCTIONS", None)
    if not hasattr(interface, "get_interface"):
        return nullcontext()
    look_up = interface.get_interface

    def get_interface(name: str | None, default: Any) -> Any:
        found = look_up(name, default)
        return partial(_record, recorder, found) if name in _EQUIVALENT else found

    return mock.patch.object(interface, "get_interface", get_interface)


def _record(recorder: Recorder, spelled_out: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    is_unusual = any(
        getattr(module, flag, False) for flag in ("has_post_expert_norm", "_is_expert_parallel")
    )
    given: list[Any] = [*args, *(kwargs.get(name) for name in _ARGUMENTS[len(args) :])]
    if is_unusual or [getattr(x, "ndim", None) for x in given] != [2, 2, 2]:
        return spelled_out(module, *args, **kwargs)
    tokens, choices, shares = given
    name = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
    up, down, activation = getattr(module, name), module.down_proj, _activation(module)
    columns = up.shape[2 if module.is_transposed else 1]
    with recorder.inference.untraced():
        examined, usual = _examine(activation, columns), _examine(swiglu, columns)
    if examined is None or choices.shape != shares.shape:
        return spelled_out(module, *args, **kwargs)
    arguments = {
        "tokens": tokens.to(up.dtype),
        "choices": choices.long(),
        "shares": shares,
        "up": up,
        "down": down,
        "up_bias": getattr(module, f"{name}_bias") if module.has_bias else None,
        "down_bias": module.down_proj_bias if module.has_bias else None,
        # A trace that holds no function of the model's can be cached.
        "activation": None
        if examined == usual
        else Verbatim(f"activation_{examined[0]}", activation),
        "pairing": examined[1],
        "transposed": module.is_transposed,
    }
    return recorder.record("shardplan.experts", _result, arguments).to(tokens.dtype)


def _result(tokens: Tensor, **others: Any) -> Tensor:
    tracked = any(getattr(x, "requires_grad", False) for x in (tokens, *others.values()))
    return tokens.new_empty(tokens.shape).requires_grad_(tracked)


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


def _examine(activation: Activation, columns: int) -> tuple[str, str | None] | None:
    """A digest of what an activation does, and which columns it combines. None for one that has
    weights or draws random numbers."""
    sample = torch.arange(2.0 * columns).view(2, columns).sin() * 3
    try:
        with _Transcript(sample) as transcript:
            result = activation(sample)
    except Exception:
        return None
    return transcript.digest.hexdigest()[:8], _pairing(activation, sample, result)


def _pairing(activation: Activation, sample: Tensor, result: Tensor) -> str | None:
    """The layout under which some of the columns give their part of the result, if any does."""
    width = result.shape[1]
    some = torch.arange(1, width, 2)
    layouts = {"single": some} if sample.shape[1] == width else {}
    if sample.shape[1] == 2 * width:
        layouts["halves"] = torch.cat([some, some + width])
        layouts["interleaved"] = torch.stack([2 * some, 2 * some + 1], 1).flatten()
    for name, columns in layouts.items():
        try:
            part = activation(sample[:, columns])
        except RuntimeError:
            continue
        if part.shape[1] == len(some) and torch.allclose(part, result[:, some], atol=1e-5):
            return name
    return None


class _Transcript(TorchDispatchMode):
    """Hashes the ops that a function runs, and how they are connected."""

    def __init__(self, argument: Tensor) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self._tensors = [argument]

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        given = list(leaves([args, [*(kwargs or {}).values()]]))
        numbers = {id(tensor): number for number, tensor in enumerate(self._tensors)}
        outside = any(isinstance(x, Tensor) and id(x) not in numbers for x in given)
        if outside or torch.Tag.nondeterministic_seeded in op.tags:
            raise ValueError("not a function of its argument alone")
        words = [f"#{numbers[id(x)]}" if isinstance(x, Tensor) else repr(x) for x in given]
        self.digest.update(f"{op}{words}".encode())
        result = op(*args, **(kwargs or {}))
        self._tensors += [x for x in leaves(result) if isinstance(x, Tensor)]
        return result
