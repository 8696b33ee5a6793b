"""Records a layer of experts as one op.

Spelled out, the layer sorts all tokens of the batch together, which no rank can do alone.
"""

import hashlib
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.torch_private import TorchDispatchMode
from shardplan.hf.experts import Activation, ExpertsCall, intercepting_experts
from shardplan.ir.graph import leaves
from shardplan.sharding.kernels.expert_layers import swiglu
from shardplan.trace.calls import Verbatim
from shardplan.trace.recorder import Recorder


def recording_experts(recorder: Recorder) -> AbstractContextManager[Any]:
    return intercepting_experts(partial(_record, recorder))


def _record(recorder: Recorder, call: ExpertsCall) -> Tensor | None:
    columns = call.up.shape[2 if call.transposed else 1]
    with recorder.inference.untraced():
        examined, usual = _examine(call.activation, columns), _examine(swiglu, columns)
    if examined is None or call.choices.shape != call.shares.shape:
        return None
    digest, pairing = examined
    arguments = {
        "tokens": call.tokens.to(call.up.dtype),
        "choices": call.choices.long(),
        "shares": call.shares,
        "up": call.up,
        "down": call.down,
        "up_bias": call.up_bias,
        "down_bias": call.down_bias,
        # A trace that holds no function of the model's can be cached.
        "activation": None
        if examined == usual
        else Verbatim(f"activation_{digest}", call.activation),
        "pairing": pairing,
        "transposed": call.transposed,
    }
    return recorder.record("shardplan.experts", _result, arguments).to(call.tokens.dtype)


def _result(tokens: Tensor, **others: Any) -> Tensor:
    tracked = any(getattr(x, "requires_grad", False) for x in (tokens, *others.values()))
    return tokens.new_empty(tokens.shape).requires_grad_(tracked)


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
