"""What a subclass of DTensor needs of torch's private API."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

Spec = Any
"""A DTensor's `mesh` and `placements`, and the `shape` and `stride` of the whole tensor."""
_Kind = TypeVar("_Kind", bound=DTensor)
_FUSED_UPDATES = "_fused_adam_", "_fused_adamw_", "_fused_adagrad_", "_fused_sgd_"
_UNTAGGED_ELEMENTWISE = {
    *("_pin_memory", "_to_copy", "copy", "fill", "floor_divide", "masked_fill", "zero"),
    *("empty_like", "full_like", "ones_like", "zeros_like"),
}


def spec_of(tensor: Any) -> Spec:
    return tensor._spec


def new_spec(mesh: DeviceMesh, placements: Sequence[Placement], like: Tensor) -> Spec:
    """`like` has the whole tensor's shape, strides and dtype."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    return DTensorSpec(mesh, tuple(placements), TensorMeta(like.shape, like.stride(), like.dtype))


def wrap(kind: type[_Kind], shard: Tensor, spec: Spec) -> _Kind:
    return kind.__new__(kind, shard, spec, requires_grad=False)  # type: ignore[return-value]


def set_shard(tensor: DTensor, shard: Tensor) -> None:
    tensor._local_tensor = shard


def follow_reshape(tensor: DTensor, spec: Spec, op: Any, args: Any, kwargs: Any) -> None:
    """Give a DTensor the shape that an op such as `unsqueeze_` has just given its shard."""
    from torch.utils._python_dispatch import return_and_correct_aliasing

    tensor._spec = spec
    return_and_correct_aliasing(op, args, kwargs, tensor)


def set_own_gradient_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> None:
    """Unlike `register_hook`, this works on a frozen tensor, and is not taken for a user's."""
    hooks: Any = tensor._backward_hooks or OrderedDict()
    hooks["shardplan"] = hook
    tensor._backward_hooks = hooks


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def allow_foreach(kind: type[Tensor]) -> None:
    """Optimizers and clipping choose their fast kernels by a tensor's exact type."""
    from torch.optim.optimizer import _foreach_supported_types as in_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as in_clipping

    in_optimizers.append(kind)
    in_clipping.append(kind)


def replace_state_dict(model: nn.Module, replace: Callable[[Any], Any]) -> None:
    """Have `model.state_dict()` return `replace(state_dict)`. Public hooks cannot return one."""
    model._register_state_dict_hook(lambda _, state, *__: replace(state))


def intercept_clipping_norm(handler: Callable[..., Tensor]) -> None:
    """Have `clip_grad_norm_`, however it was imported, take its norm by calling
    `handler(stock, parameters, grads, ...)`."""
    module: Any = nn.utils.clip_grad
    stock = module._get_total_norm

    def total_norm(*args: Any, **kwargs: Any) -> Tensor:
        return handler(stock, sys._getframe(1).f_locals["parameters"], *args, **kwargs)

    module._get_total_norm = total_norm


def op_name(op: Any) -> str:
    return op.overloadpacket.__name__


def is_composite(op: Any) -> bool:
    return op._can_decompose()


def is_elementwise(op: Any) -> bool:
    return _is_elementwise(op_name(op).removesuffix("_"))


def is_elementwise_on_lists(op: Any) -> bool:
    name = op_name(op)
    if name.startswith("_foreach_"):
        return _is_elementwise(name.removeprefix("_foreach_").removesuffix("_"))
    return name in _FUSED_UPDATES


def _is_elementwise(name: str) -> bool:
    if name in _UNTAGGED_ELEMENTWISE:
        return True
    # Few in-place ops are tagged, so the op's other forms answer. But `max` has one form that is
    # elementwise and others that reduce.
    forms = getattr(torch.ops.aten, name, None)
    if forms is None or name in ("max", "min", "equal"):
        return False
    return any(torch.Tag.pointwise in getattr(forms, form).tags for form in forms.overloads())


def has_results(op: Any) -> bool:
    return bool(op._schema.returns)


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip(_argument_names(op), args, strict=False)), **kwargs}


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return [args[i] if i < len(args) else kwargs.get(name) for i, name in _written_places(op)]


@cache
def _argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


@cache
def _written_places(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write]
