"""Runs an op on `ShardedTensor`s, so that it gives what it would on the whole tensors.

Elementwise ops run on the shards, and common reductions exchange a number for each tensor. A view
is put off until it is used. Any other op gathers its operands, and hands back what it writes.

A plain tensor may differ from rank to rank, as a batch does. So what is computed from one is plain
too, and what is written from one is made equal on the replicas.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.compat import dtensor as compat
from shardplan.compat.dtensor import new_spec, spec_of, wrap
from shardplan.compat.torch_private import NON_FINITE_CHECK, shard_of
from shardplan.errors import InputError
from shardplan.runtime.tensors.operands import (
    Args,
    Kwargs,
    first_spec,
    flattened,
    gives_plain_result,
    is_ours,
    is_plain,
    is_replicated,
    lies_as,
    mapped,
    operands_of,
    written_by,
)
from shardplan.runtime.tensors.reductions import is_reduction, reduce_shards, reduces_by_shards
from shardplan.runtime.tensors.sharded_tensor import (
    ShardedTensor,
    ShardedView,
    adopted,
    base_of,
    is_split,
    read_whole,
    replicated,
    sharded,
)
from shardplan.runtime.tensors.sharded_views import reshape_in_place, view
from shardplan.runtime.tensors.shards import (
    equalize_replicas,
    gather_whole,
    meet_for,
    own_part,
)

_FACTORIES = "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"


def dispatch(op: Any, types: Sequence[type], args: Args, kwargs: Kwargs) -> Any:
    if DTensor in types:
        spec = first_spec(operands_of(args, kwargs))
        args, kwargs = mapped(
            lambda tensor: adopted(tensor, spec) if type(tensor) is DTensor else tensor,
            (args, kwargs),
        )
    return _handler(op)(op, args, kwargs)


@cache
def _handler(op: Any) -> Callable[[Any, Args, Kwargs], Any]:
    name = compat.op_name(op)
    if op.namespace == "c10d":
        return _collective
    if op is NON_FINITE_CHECK:
        return _unscale
    if name in ("is_same_size", "is_pinned", "record_stream"):
        return _without_values
    if name in _FACTORIES:
        return _new_tensor
    if compat.is_composite(op):
        return _decomposed
    if op.is_view:
        return view
    if torch.Tag.inplace_view in op.tags:
        return reshape_in_place
    if compat.is_elementwise_on_lists(op):
        return _elementwise_on_lists
    if compat.is_elementwise(op):
        return _elementwise
    if is_reduction(name):
        return _reduction
    return _on_wholes


def _decomposed(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Such ops arrive whole only under `inference_mode`."""
    return op.decompose(*args, **kwargs)


def _elementwise(op: Any, args: Args, kwargs: Kwargs) -> Any:
    if not kwargs or not any(isinstance(value, Tensor) for value in kwargs.values()):
        shards = _shards_if_alike(args)
        if shards is not None:
            result = op(*shards, **kwargs)
            return args[0] if result is shards[0] else _like(args[0], result)
    operands, written = operands_of(args, kwargs), written_by(op, args, kwargs)
    leader = _leader(operands, written)
    if leader is None:
        return _on_wholes(op, args, kwargs)
    spec = spec_of(leader)
    may_differ = any(is_plain(tensor) and tensor.dim() for tensor in operands)
    if may_differ:
        meet_for(compat.op_name(op), spec)

    def part(tensor: Tensor) -> Tensor:
        if lies_as(tensor, spec):
            return shard_of(tensor)
        if isinstance(tensor, ShardedTensor):
            return own_part(read_whole(tensor, compat.op_name(op)), spec)
        return own_part(tensor, spec)

    parts, named_parts = mapped(part, (args, kwargs))
    result = op(*parts, **named_parts)
    if not written:
        return _like(leader, result)
    if may_differ:
        for tensor in written:
            equalize_replicas(shard_of(tensor), spec)
    return None if result is None else leader


def _shards_if_alike(args: Args) -> list[Any] | None:
    """The short way for what an optimizer does: all tensors lie as the first does."""
    if type(args[0]) is not ShardedTensor:
        return None
    spec, shards = spec_of(args[0]), []
    for each in args:
        if not isinstance(each, Tensor):
            shards.append(each)
        elif lies_as(each, spec):
            shards.append(shard_of(each))
        else:
            return None
    return shards


def _leader(operands: list[Tensor], written: list[Tensor]) -> Tensor | None:
    """The operand whose placements an elementwise op can run in, if there is one."""
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in operands))
    fitting = [each for each in operands if type(each) is ShardedTensor and each.shape == shape]
    if not fitting:
        return None
    if written:
        spec = spec_of(written[0]) if type(written[0]) is ShardedTensor else None
        fits = spec is not None and spec.shape == shape
        return written[0] if fits and all(lies_as(each, spec) for each in written) else None
    if gives_plain_result(operands):
        return None
    return max(fitting, key=is_split)


def _elementwise_on_lists(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """For `_foreach` ops and fused optimizers."""
    shards = _lists_if_alike(args)
    if shards is not None:
        results = op(*shards, **mapped(_shard_or_scalar, kwargs))
        return results and list(map(_like, args[0], results))
    results = []
    for index in range(len(next(each for each in args if isinstance(each, list)))):
        row = [each[index : index + 1] if isinstance(each, list) else each for each in args]
        if any(isinstance(tensor, ShardedTensor) for tensor in operands_of(row, kwargs)):
            results += flattened(_elementwise(op, row, kwargs))
        else:
            results += flattened(op(*row, **kwargs))
    return results if compat.has_results(op) else None


def _lists_if_alike(args: Args) -> list[Any] | None:
    """The short way: each tensor lies as the one at its place in the first list, or is a scalar."""
    if not isinstance(args[0], list) or set(map(type, args[0])) != {ShardedTensor}:
        return None
    specs, shards = list(map(spec_of, args[0])), [list(map(shard_of, args[0]))]
    for each in args[1:]:
        tensors = flattened(each)
        if not tensors:
            shards.append(each)
        elif isinstance(each, list) and all(map(lies_as, each, specs)):
            shards.append(list(map(shard_of, each)))
        elif any(t.dim() for t in tensors) or gives_plain_result([*args[0], *tensors]):
            return None
        else:
            shards.append(mapped(_shard_or_scalar, each))
    return shards


def _shard_or_scalar(tensor: Tensor) -> Tensor:
    if isinstance(tensor, ShardedView):
        return read_whole(tensor, "a foreach op")
    return shard_of(tensor) if isinstance(tensor, ShardedTensor) else tensor


def _reduction(op: Any, args: Args, kwargs: Kwargs) -> Any:
    name, options = compat.op_name(op), compat.by_name(op, args, kwargs)
    given = options.pop("self")
    tensors = flattened(given)
    are_ours = all(type(tensor) is ShardedTensor for tensor in tensors)
    are_ours = are_ours and len({id(spec_of(tensor).mesh) for tensor in tensors}) == 1
    if are_ours and any(map(is_split, tensors)) and reduces_by_shards(name, tensors, options):
        totals, mesh = reduce_shards(name, tensors, options), spec_of(tensors[0]).mesh
        examples = {total.dtype: total for total in totals}
        specs = {dtype: spec_of(replicated(total, mesh)) for dtype, total in examples.items()}
        results = [wrap(ShardedTensor, total, specs[total.dtype]) for total in totals]
        return results if isinstance(given, list) else results[0]
    if len(tensors) > 1 and "out" not in options:
        # One at a time, so that the tensors are never all gathered at once.
        return [op([tensor], *args[1:], **kwargs)[0] for tensor in tensors]
    return _on_wholes(op, args, kwargs)


def _on_wholes(op: Any, args: Args, kwargs: Kwargs) -> Any:
    operands, written = operands_of(args, kwargs), written_by(op, args, kwargs)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if not (written or is_random) and all(map(is_replicated, operands)):
        # The short way, for what is done with statistics.
        mesh, (given, named) = spec_of(operands[0]).mesh, mapped(shard_of, (args, kwargs))
        return mapped(lambda value: replicated(value, mesh), op(*given, **named))
    split = [base_of(tensor) for tensor in operands if is_split(tensor)]
    changed = [base_of(tensor) for tensor in written if isinstance(tensor, ShardedTensor)]
    may_differ = is_random or any(is_plain(tensor) and tensor.dim() for tensor in operands)
    stays_plain = gives_plain_result(operands)
    spec = spec_of(split[0]) if split else first_spec(operands)
    if split or (may_differ and (changed or not stays_plain)):
        meet_for(compat.op_name(op), spec)
    # Views of one tensor share one gathered copy, so that each sees what another is given.
    wholes: dict[int, Tensor] = {}
    originals: dict[int, Tensor] = {}

    def whole(tensor: Tensor) -> Tensor:
        value = tensor
        if isinstance(tensor, ShardedTensor):
            base = base_of(tensor)
            if id(base) not in wholes:
                wholes[id(base)] = gather_whole(shard_of(base), spec_of(base))
            value = wholes[id(base)]
        if isinstance(tensor, ShardedView):
            value = tensor.look(value)
        originals[id(value)] = tensor
        return value

    def returned(value: Tensor) -> Tensor:
        if written and id(value) in originals:
            return originals[id(value)]
        if stays_plain:
            return value
        models = filter(is_ours, operands) if is_random else split
        alike = [spec_of(each) for each in models if each.shape == value.shape]
        result = sharded(value, alike[0]) if alike else replicated(value, spec.mesh)
        if may_differ:
            equalize_replicas(shard_of(result), spec_of(result))
        return result

    given, named = mapped(whole, (args, kwargs))
    results = op(*given, **named)
    for base in changed:
        if wholes[id(base)] is not shard_of(base):
            shard_of(base).copy_(own_part(wholes[id(base)], spec_of(base)))
        if may_differ:
            equalize_replicas(shard_of(base), spec_of(base))
    return mapped(returned, results)


def _new_tensor(op: Any, args: Args, kwargs: Kwargs) -> Tensor:
    """One of the same shape lies alike, as gradients and optimizers' states must."""
    tensor, shard = args[0], shard_of(args[0])
    if type(tensor) is not ShardedTensor or tuple(args[1]) != tensor.shape:
        return op(shard, *args[1:], **kwargs)
    if compat.op_name(op) != "new_empty_strided":
        return _like(tensor, op(shard, shard.shape, *args[2:], **kwargs))
    if tuple(args[2]) == tensor.stride():
        return _like(tensor, op(shard, shard.shape, shard.stride(), **kwargs))
    return op(shard, *args[1:], **kwargs)


def _without_values(op: Any, args: Args, kwargs: Kwargs) -> Any:
    if compat.op_name(op) == "is_same_size":
        return args[0].shape == args[1].shape
    return op(shard_of(base_of(args[0])), *args[1:], **kwargs)


def _unscale(op: Any, args: Args, kwargs: Kwargs) -> None:
    """`GradScaler` must skip the step on all ranks, of every pipeline stage, or on none."""
    grads, found, inverse_scale = mapped(_shard_or_scalar, args)
    op(grads, found, inverse_scale)
    dist.all_reduce(found, dist.ReduceOp.MAX)


def _collective(op: Any, args: Args, kwargs: Kwargs) -> Any:
    if any(map(is_split, operands_of(args, kwargs))):
        raise InputError(
            "A sharded model's weights and gradients are already those of all ranks, so remove "
            "this collective. For a rank's own part, call to_local()."
        )
    return op(*mapped(_shard_or_scalar, args), **kwargs)


def _like(leader: Tensor, result: Any) -> Any:
    """An elementwise op's result on the shards, in the placements of its operand."""
    if not isinstance(result, Tensor):
        return result and [_like(leader, each) for each in result]
    spec, shard = spec_of(leader), shard_of(leader)
    if result.dtype != shard.dtype or result.stride() != shard.stride():
        outline = result
        if is_split(leader):
            outline = torch.empty(spec.shape, dtype=result.dtype, device="meta")
        spec = new_spec(spec.mesh, spec.placements, outline)
    return wrap(ShardedTensor, result, spec)
