"""Turns in-place ops, and writes through views, into pure ops."""

from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from shardplan.compat import torch_private
from shardplan.sharding.kernels.calls import arrange, tensors_in
from shardplan.trace.traced import Slot, Traced, Untraceable, View

if TYPE_CHECKING:
    from shardplan.trace.recorder import Recorder

_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "alias", "ravel"}
_OWN_INVERSE = {"transpose", "t", "mT", "numpy_T", "swapaxes", "swapdims"}
_PURE_NAMES = {"normal_": "normal_functional", "bernoulli_": "bernoulli"}
_SHARED = (
    "it writes in place to memory that the input and the output of a custom Function, or of an op "
    "on several tensors, share; clone the tensor first"
)


def current_value(recorder: "Recorder", slot: Slot) -> int:
    """A slot's value. A view is taken again if the tensor under it has been written to."""
    view = slot.view
    if view and current_value(recorder, view.parent) != view.parent_value:
        view.parent_value = view.parent.value
        # The view keeps its own link to autograd, whatever the mode in which it is read.
        with torch.set_grad_enabled(view.tracked):
            slot.value = _take(view, _snapshot(recorder, view.parent)).slot.value
    return slot.value


def run_in_place(recorder: "Recorder", op: Any, args: dict[str, Any]) -> Any:
    declared = torch_private.schema(op).arguments
    written = [a for a in declared if a.alias_info and a.alias_info.is_write]
    targets: list[Any] = tensors_in([args[argument.name] for argument in written])
    kind = op.overloadpacket.__name__
    rest = {key: value for key, value in args.items() if key not in {a.name for a in written}}
    if kind in ("requires_grad_", "detach_"):
        if targets[0].slot.frozen:
            raise Untraceable(f"it changes requires_grad of {targets[0].slot.frozen}")
        if kind == "detach_" or not args["requires_grad"]:
            _rebind(targets[0], Traced(targets[0].slot).detach())
        return targets[0]
    if all(argument.kwarg_only for argument in written):
        results = tensors_in(_call(op.overloadpacket, op, rest))
    elif written != declared[:1] or kind in ("resize_", "set_", "as_strided_"):
        raise Untraceable(f"it changes its arguments in place with {op}; use the op that copies")
    elif torch.Tag.inplace_view in op.tags:
        if targets[0].slot.frozen:
            raise Untraceable(f"it writes in place to {targets[0].slot.frozen}")
        _rebind(targets[0], _pure(op, kind, {**args, "self": Traced(targets[0].slot)}))
        return targets[0]
    else:
        results = tensors_in(_pure(op, kind, args))
    for target, result in zip(targets, results, strict=True):
        _write(recorder, target.slot, result.to(target.dtype).expand(target.shape))
        if result.requires_grad:
            target.requires_grad = True
    if not torch_private.schema(op).returns:
        return None
    return targets[0] if len(targets) == 1 else tuple(targets)


def _call(overloads: Any, like: Any, args: dict[str, Any]) -> Any:
    """Call whichever of `overloads` takes the arguments of the op `like`."""
    by_keyword = {a.name for a in torch_private.schema(like).arguments if a.kwarg_only}
    positional = [value for key, value in args.items() if key not in by_keyword]
    return overloads(*positional, **{key: args[key] for key in args if key in by_keyword})


def _pure(op: Any, kind: str, args: dict[str, Any]) -> Any:
    target = next(iter(args.values()))
    if kind == "copy_":
        return args["src"].to(target.dtype).expand(target.shape).clone()
    if kind in ("fill_", "zero_"):
        value = args.get("value", 0)
        return value.clone() if isinstance(value, Tensor) else torch.full_like(target, value)
    name = f"__{kind[3:]}" if kind.startswith("__i") else _PURE_NAMES.get(kind, kind[:-1])
    namespace = getattr(torch.ops, op.namespace)
    if not kind.endswith("_") or not hasattr(namespace, name):
        raise Untraceable(f"it changes a tensor in place with {op}, which has no form that copies")
    return _call(getattr(namespace, name), op, args)


def _rebind(tensor: Any, other: Any) -> None:
    torch_private.take_shape_of(tensor, other)
    tensor.slot = other.slot


def _write(recorder: "Recorder", slot: Slot, new: Any) -> None:
    if slot.frozen:
        raise Untraceable(f"it writes in place to {slot.frozen}")
    view = slot.view
    tracked = recorder.metas[current_value(recorder, slot)].differentiable
    if tracked and not torch.is_grad_enabled():
        _refuse_untracked_write(slot)
    if view is None:
        slot.value = current_value(recorder, _laid_out_like(slot.meta.fake, new).slot)
    elif not view.tracked:
        _refuse_untracked_write(view.parent)
    elif view.op is torch.ops.aten.detach.default:
        if recorder.metas[current_value(recorder, view.parent)].differentiable or new.requires_grad:
            _refuse_untracked_write(view.parent)
        _write(recorder, view.parent, new)
    else:
        _write(recorder, view.parent, _put(view, _snapshot(recorder, view.parent), new))


def _refuse_untracked_write(slot: Slot) -> NoReturn:
    while slot.view:
        slot = slot.view.parent
    if slot.frozen:
        raise Untraceable(f"it writes in place to {slot.frozen}")
    raise Untraceable(
        "it changes a tensor in place behind autograd's back, under no_grad or through "
        "detach(); compute a new tensor instead"
    )


def _laid_out_like(target: Tensor, new: Tensor) -> Any:
    """A write leaves its target's strides as they were, and a later `view` relies on them."""
    if new.dim() < 2:
        return new
    strides = [torch_private.example(stride) for stride in target.stride()]
    order = sorted(range(new.dim()), key=lambda dim: -strides[dim])
    if order == sorted(order):
        return new.contiguous()
    if strides == [torch_private.example(stride) for stride in new.stride()]:
        return new
    return new.permute(order).contiguous().permute([order.index(dim) for dim in sorted(order)])


def _snapshot(recorder: "Recorder", slot: Slot) -> Traced:
    value = current_value(recorder, slot)
    return Traced(Slot(value, recorder.metas[value]))


def _take(view: View, parent: Tensor) -> Any:
    if view.op is None:
        raise Untraceable(_SHARED)
    first = torch_private.schema(view.op).arguments[0].name
    args = {first: parent, **view.args}
    if view.op is torch.ops.aten.view.default:
        # The new value may lie differently in memory from the one that it replaces.
        return parent.reshape(args["size"])
    positional, keywords = arrange(str(view.op), args)
    return tensors_in(view.op(*positional, **keywords))[view.position]


def _put(view: View, parent: Tensor, new: Tensor) -> Tensor:
    """`parent` with `new` in the place of the view."""
    if view.op is None:
        raise Untraceable(_SHARED)
    kind, args = view.op.overloadpacket.__name__, view.args
    if kind in _RESHAPES:
        return new.reshape(parent.shape)
    if kind in _OWN_INVERSE:
        return _take(view, new)
    if kind == "permute":
        order = [dim % parent.dim() for dim in args["dims"]]
        return new.permute([order.index(dim) for dim in range(parent.dim())])
    if kind == "slice":
        return parent.slice_scatter(new, args["dim"], args["start"], args["end"], args["step"])
    if kind in ("select", "unbind"):
        return parent.select_scatter(new, args["dim"], args.get("index", view.position))
    # Any other view: find which elements it shows, by taking it of their positions.
    positions = _take(view, torch.arange(parent.numel()).view(parent.shape))
    return parent.flatten().index_put([positions], new).view(parent.shape)
