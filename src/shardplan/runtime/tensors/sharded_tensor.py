"""The type of a sharded model's parameters, and of their gradients and all that is made from them.

It is a DTensor that acts as the whole tensor would. A stock one may stand for a sum that is yet to
be taken, so that `item()` reads one rank's part, and it indexes into a gathered copy, so that an
edit is lost. `dispatch.py` runs the ops; this file has what does not pass through the dispatcher.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from shardplan.compat.dtensor import (
    Spec,
    allow_foreach,
    new_spec,
    set_own_gradient_hook,
    set_shard,
    spec_of,
    wrap,
)
from shardplan.compat.torch_private import shard_of
from shardplan.errors import InputError
from shardplan.runtime.distributed.ranks import Ranks
from shardplan.runtime.tensors.shards import (
    equalize_replicas,
    gather_whole,
    mean_over_ranks,
    meet_for,
    own_part,
    register,
    split_axes,
)

_STOCK: Any = Tensor


def _reader(name: str) -> Any:
    def read(self: "ShardedTensor", *args: Any) -> Any:
        return getattr(read_whole(self, name), name)(*args)

    return read


def _reducer(name: str) -> Any:
    """A penalty's gradient is averaged over the ranks while it is still one number. Left to the
    weight's own hook, it would be as large as the whole weight."""

    def reduce(self: "ShardedTensor", *args: Any, **kwargs: Any) -> Tensor:
        result = getattr(Tensor, name)(self, *args, **kwargs)
        if result.requires_grad and type(result) is ShardedTensor and not result.dim():
            result.register_hook(partial(_as_gradient, spec_of(result)))
        return result

    return reduce


class ShardedTensor(DTensor):
    """Its placements are `Shard` or `Replicate`, and never `Partial`.

    This type is the one test of whether a tensor is ours. Other DTensors are left alone.
    """

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        from shardplan.runtime.tensors import dispatch  # It imports this module.

        return dispatch.dispatch(op, types, args, kwargs or {})

    # `torch.tensor([norm, ...])` reads its items with the dispatcher's Python layer turned off.
    item, tolist = _reader("item"), _reader("tolist")
    __bool__, __int__, __index__ = _reader("__bool__"), _reader("__int__"), _reader("__index__")
    __float__, __complex__ = _reader("__float__"), _reader("__complex__")

    sum, mean, norm = _reducer("sum"), _reducer("mean"), _reducer("norm")

    def numpy(self, *, force: bool = False) -> Any:
        array = read_whole(self, "numpy").numpy(force=force)
        if is_split(self) and self.device_mesh.device_type == "cpu":
            # A plain tensor would share its memory with the array. An edit of this copy is lost.
            array.flags.writeable = False
        return array

    def __repr__(self) -> str:  # type: ignore[override]
        if split_axes(spec_of(self)):
            # Debuggers and logs call this on one rank. The text says that it shows a local tensor.
            return super().__repr__()
        return repr(read_whole(self, "repr"))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def full_tensor(self, **options: Any) -> Tensor:  # type: ignore[override]
        if self.requires_grad and torch.is_grad_enabled():
            return super().full_tensor(**options)
        return read_whole(self, "full_tensor").detach()

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        if split_axes(spec_of(self)):
            meet_for("full_tensor", spec_of(self))
        return super().redistribute(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A pickler keeps every tensor until it is done, and a device has no room for them all.
        whole = read_whole(self, "torch.save or pickle").detach().cpu()
        if isinstance(self, torch.nn.Parameter):
            whole = torch.nn.Parameter(whole, self.requires_grad)
        return whole.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copied = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(copied, self.requires_grad)
        return copied.requires_grad_(self.requires_grad)

    def storage(self) -> NoReturn:
        raise InputError(
            "A sharded tensor has no memory of its own for safetensors or others to read. Call "
            "shardplan.save and shardplan.export, or take full_tensor() of each on every rank."
        )

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """`nn.Parameter` calls this too, so every parameter gets the hook."""
        if self.is_leaf:
            set_own_gradient_hook(self, partial(_as_gradient, spec_of(self)))
        return super().requires_grad_(requires_grad)

    def _set_data(self, value: Tensor) -> None:
        if isinstance(self, ShardedView):
            raise InputError("Assign to the .data of the sharded tensor itself, not of its view.")
        set_shard(self, shard_of(laid_out_like(self, value, ".data")).detach())

    before_grad: Callable[[], None] | None = None
    """Completes a gradient whose reduction was put off."""

    def _get_grad(self) -> Tensor | None:
        if self.before_grad:
            self.before_grad()
        return _STOCK.grad.__get__(self)

    def _set_grad(self, value: Tensor | None) -> None:
        if self.before_grad:
            self.before_grad()
        _STOCK.grad.__set__(self, None if value is None else laid_out_like(self, value, ".grad"))

    data = property(_STOCK.data.__get__, _set_data)  # type: ignore[assignment]
    grad = property(_get_grad, _set_grad, _STOCK.grad.__delete__)  # type: ignore[assignment]


class ShardedView(ShardedTensor):
    """A view of a split tensor, such as one row. It holds no values: a read gathers the base, and
    a write goes back to the base's shards."""

    base: ShardedTensor
    look: Callable[[Tensor], Tensor]
    """Takes this view of the whole base."""

    def to_local(self, **_: Any) -> Tensor:  # type: ignore[override]
        return self.clone().to_local()  # type: ignore[attr-defined]

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        return self.clone().redistribute(*args, **kwargs)  # type: ignore[attr-defined]


allow_foreach(ShardedTensor)


def sharded_parameter(
    shard: Tensor, like: Tensor, placements: Sequence[Placement], ranks: Ranks
) -> torch.nn.Parameter:
    """`like` has the whole parameter's shape, and says whether it is trained."""
    register(ranks)
    outline = torch.empty(like.shape, dtype=shard.dtype, device="meta")
    spec = new_spec(ranks.device_mesh, placements, outline)
    return torch.nn.Parameter(wrap(ShardedTensor, shard, spec), like.requires_grad)


def is_split(tensor: Tensor) -> bool:
    """Whether some of the tensor's values are on other ranks only."""
    if isinstance(tensor, ShardedView):
        return True
    return isinstance(tensor, ShardedTensor) and bool(split_axes(spec_of(tensor)))


def base_of(tensor: Any) -> ShardedTensor:
    return tensor.base if isinstance(tensor, ShardedView) else tensor


def read_whole(tensor: ShardedTensor, what: str) -> Tensor:
    base = base_of(tensor)
    if is_split(base):
        meet_for(what, spec_of(base))
    whole = gather_whole(shard_of(base), spec_of(base))
    return tensor.look(whole) if isinstance(tensor, ShardedView) else whole


def replicated(whole: Tensor, mesh: Any) -> ShardedTensor:
    """For a tensor that is the same on all of the mesh's ranks."""
    return wrap(ShardedTensor, whole, new_spec(mesh, [Replicate()] * mesh.ndim, whole))


def sharded(whole: Tensor, spec: Spec) -> ShardedTensor:
    """A copy of this rank's part of `whole`, in the placements of `spec`."""
    shard = own_part(whole.detach(), spec).clone(memory_format=torch.contiguous_format)
    like = torch.empty(spec.shape, dtype=whole.dtype, device="meta")
    if (like.dtype, like.stride()) != (spec.tensor_meta.dtype, spec.stride):
        spec = new_spec(spec.mesh, spec.placements, like)
    return wrap(ShardedTensor, shard, spec)


def adopted(tensor: DTensor, spec: Spec) -> ShardedTensor:
    """A stock DTensor that the script has brought together with one of ours, as one of ours."""
    mesh = tensor.device_mesh
    if mesh != spec.mesh:
        raise InputError(
            "A DTensor on another mesh cannot be combined with a sharded model's tensors. Take its "
            "full_tensor() first."
        )
    if mesh.get_coordinate() != spec.mesh.get_coordinate():
        raise InputError(
            "This DTensor was saved by another rank, and holds only that rank's shard. Load each "
            "rank's own file, or save with shardplan.save on every rank."
        )
    if any(type(each) not in (Shard, Replicate) for each in tensor.placements):
        return replicated(tensor.full_tensor().detach(), spec.mesh)
    return wrap(ShardedTensor, shard_of(tensor).detach(), spec_of(tensor))


def laid_out_like(like: ShardedTensor, value: Tensor, what: str) -> ShardedTensor:
    """`value`, which is whole or sharded in any way, in the placements of `like`."""
    spec = spec_of(like)
    if type(value) is ShardedTensor and spec_of(value) is spec and value.device == like.device:
        return value
    if (value.shape, value.dtype, value.device) != (like.shape, like.dtype, like.device):
        raise InputError(
            f"The {what} of a sharded tensor must stay {like.dtype} {list(like.shape)} on "
            f"{like.device}, and cannot become {value.dtype} {list(value.shape)} on "
            f"{value.device}. Change the model before apply; train.precision sets the dtype."
        )
    if isinstance(value, DTensor):
        return _resharded(value, spec)
    meet_for(f"an assignment to {what}", spec)
    result = sharded(value, spec)
    equalize_replicas(shard_of(result), spec)
    return result


def _resharded(value: DTensor, spec: Spec) -> ShardedTensor:
    ours = value if isinstance(value, ShardedTensor) else adopted(value, spec)
    is_alike = type(ours) is ShardedTensor and ours.placements == spec.placements
    if is_alike and shard_of(ours).is_contiguous():
        return ours
    return sharded(read_whole(ours, "a change of placements"), spec)


def _as_gradient(spec: Spec, gradient: Tensor | None) -> Tensor | None:
    """For the gradient of what the script itself computed from a weight, such as a penalty."""
    if gradient is None:
        return None
    if gradient.requires_grad:
        raise InputError("create_graph does not work on a sharded model's parameters.")
    if isinstance(gradient, DTensor):
        return _resharded(gradient, spec)
    # It came by way of a plain tensor, such as this rank's loss, so it is averaged as in DDP.
    meet_for("backward", spec)
    return sharded(mean_over_ranks(gradient, spec), spec)
