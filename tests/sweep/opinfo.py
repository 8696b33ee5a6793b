"""Samples from OpInfo, the table that torch tests its own ops with."""

from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as table

from sweep.runner import Sample

# These need CUDA, or sparse tensors, which shardplan refuses.
_NOT_APPLICABLE = ("jiterator", "sparse", "to_sparse", "torch.ops.aten._flash", "_scaled_mm")
# One reads memory outside its tensor, and the other has no gradient for an arbitrary loss.
_ILL_DEFINED = ("as_strided.partial_views", "linalg.eig")
_PREFERRED = (torch.float64, torch.float32, torch.int64, torch.complex128)


def full_name(info: Any) -> str:
    return f"{info.name}.{info.variant_test_name}".removesuffix(".")


OPINFOS = {
    full_name(info): info
    for info in table.op_db
    if not info.name.startswith(_NOT_APPLICABLE)
    and full_name(info) not in _ILL_DEFINED
    and set(_PREFERRED) & info.supported_dtypes("cpu")
}


def samples(name: str, limit: int | None = None) -> Iterator[Sample]:
    """An op's samples; with `limit`, that many spread evenly over them."""
    info = OPINFOS[name]
    dtype = next(dtype for dtype in _PREFERRED if dtype in info.supported_dtypes("cpu"))
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    found = list(
        info.sample_inputs(
            "cpu", dtype, set_seed=False, requires_grad=differentiable and dtype != torch.int64
        )
    )
    count = min(len(found), limit or len(found))
    for number in range(count):
        sample = found[-1 - number * len(found) // count]
        yield Sample(_unseeded(info.op), (sample.input, *sample.args), sample.kwargs)
        if number < 2:
            yield from (
                Sample(a.op, (sample.input, *sample.args), sample.kwargs) for a in info.aliases
            )


def _unseeded(function: Callable[..., Any]) -> Callable[..., Any]:
    """OpInfo seeds the generator around random ops, which a traced function may not do."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(table, "wrapper_set_seed", lambda op, /, *a, **k: op(*a, **k)):
            return function(*args, **kwargs)

    return call
