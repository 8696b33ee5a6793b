"""Which layouts one op needs and gives, for the layouts that its inputs have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import torch
from torch import Tensor

from shardplan.compat import torch_private
from shardplan.errors import InputError
from shardplan.ir.graph import ITEM_SIZES, Op, Operand, TensorType, map_arguments
from shardplan.ir.sizes import symbol
from shardplan.ops.names import find_operator
from shardplan.sharding.infer import lone_signature, merge
from shardplan.sharding.kernels.calls import tensors_in
from shardplan.sharding.layout import Atoms, Layout, Mesh
from shardplan.sharding.registry import rule_for
from shardplan.sharding.rule import Reduction, replicated
from shardplan.trace.inputs import dtype_name


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A whole tensor's shape and dtype, and how it lies on a mesh."""

    shape: tuple[int | None, ...]
    """None for a size of a result that depends on the data."""
    dtype: str
    dims_mapping: list[list[int]]
    """Per dim, the mesh axes that split it, major to minor."""
    partial: list[int]
    """The mesh axes over which a reduction is pending."""
    partial_op: Reduction

    def __init__(
        self,
        shape: Sequence[int | None],
        dtype: str | torch.dtype = "float32",
        dims_mapping: Sequence[int | Sequence[int]] | None = None,
        partial: Sequence[int] = (),
        partial_op: Reduction = "sum",
    ) -> None:
        if not _is_list(shape) or not all(size is None or _is_count(size) for size in shape):
            raise InputError(f"shape is {shape!r}. Give a list of sizes, such as (8, 16).")
        name = str(dtype).removeprefix("torch.")
        if name not in ITEM_SIZES:
            raise InputError(f"dtype {dtype!r} is not one of {', '.join(sorted(ITEM_SIZES))}.")
        given = [-1] * len(shape) if dims_mapping is None else dims_mapping
        if not _is_list(given) or len(given) != len(shape):
            raise InputError(
                f"dims_mapping {dims_mapping!r} needs one entry per dim of shape {tuple(shape)}."
            )
        mapping: list[Any] = [[] if e == -1 else list(e) if _is_list(e) else [e] for e in given]  # type: ignore[arg-type]
        if not _is_list(partial):
            raise InputError(f"partial is {partial!r}. Give a list of mesh axes, such as [0].")
        axes = [axis for entry in (*mapping, partial) for axis in entry]
        if not all(map(_is_count, axes)) or len(set(axes)) < len(axes):
            raise InputError(
                f"dims_mapping {dims_mapping!r} and partial {list(partial)} must name mesh axes by "
                "number, each at most once. -1 or [] leaves a dim whole."
            )
        if partial_op not in get_args(Reduction):
            raise InputError(f"partial_op {partial_op!r} is not one of {get_args(Reduction)}.")
        vars(self).update(
            shape=tuple(shape),
            dtype=name,
            dims_mapping=mapping,
            partial=list(partial),
            partial_op=partial_op,
        )


@dataclass(frozen=True)
class Sharding:
    inputs: list[TensorSpec]
    """Per tensor argument, in the schema's order with lists flattened, the layout it must have."""
    outputs: list[TensorSpec]


def infer_sharding(
    op: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    mesh: Sequence[int],
) -> Sharding:
    """The layouts that `op` runs with, keeping as much of its arguments' layouts as it can.

    Args:
        op: an operator such as `torch.ops.aten.mm.default`, or its name.
        args: its arguments, with a `TensorSpec` for each tensor. Sizes are those of whole tensors.
        mesh: the number of devices along each axis.
    """
    if not _is_list(mesh) or not mesh or not all(_is_count(size) and size for size in mesh):
        raise InputError(f"mesh is {mesh!r}. Give the devices along each axis, such as (2, 4).")
    shape = tuple(mesh)
    operator = find_operator(op)
    if not isinstance(operator, torch_private.OpOverload):
        overloads = ", ".join(f"{operator}.{name}" for name in operator.overloads())
        raise InputError(f"Name one overload of {operator}: {overloads}.")
    call, specs = _describe(operator, args, kwargs or {}, shape)
    given = [[tuple(axes) for axes in spec.dims_mapping] for spec in specs]
    if _is_in_place(operator):
        # The result is the first argument itself, so the others must follow its layout.
        call = replace(call, name=call.name.replace(f".{call.kind}.", f".{call.kind[:-1]}."))
        given = given[:1]
    signature = lone_signature(call, rule_for(call, shape[-1]) or replicated(call))
    strategy = merge(signature, given, shape)
    return Sharding(
        list(map(_spec, call.inputs, signature.input_atoms, strategy.inputs)),
        list(map(_spec, call.outputs, signature.output_atoms, strategy.outputs)),
    )


def _describe(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], mesh: Mesh
) -> tuple[Op, list[TensorSpec]]:
    specs: list[TensorSpec] = []

    def numbered(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            raise InputError(f"{operator} was given a tensor. Describe it with a TensorSpec.")
        if not isinstance(leaf, TensorSpec):
            return leaf
        axes = [axis for entry in (*leaf.dims_mapping, leaf.partial) for axis in entry]
        if max(axes, default=0) >= len(mesh):
            raise InputError(f"{leaf} names axis {max(axes)}, which the mesh {mesh} does not have.")
        if None in leaf.shape:
            raise InputError(f"{leaf} has an unknown size. Give each size of an argument.")
        specs.append(leaf)
        return Operand(len(specs) - 1)

    if not _is_list(args):
        raise InputError(f"args is {args!r}. Give a list of {operator}'s arguments.")
    declared = torch_private.schema(operator).arguments
    given = {**dict(zip((argument.name for argument in declared), args, strict=False)), **kwargs}
    bound = {a.name: map_arguments(given.get(a.name, a.default_value), numbered) for a in declared}
    inputs = tuple(TensorType(spec.shape, spec.dtype) for spec in specs)  # type: ignore[arg-type]
    return Op(str(operator), bound, inputs, _result_types(operator, args, kwargs)), specs


def _result_types(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[TensorType, ...]:
    def fake(leaf: Any) -> Any:
        if not isinstance(leaf, TensorSpec):
            return leaf
        return torch.empty(leaf.shape, dtype=getattr(torch, leaf.dtype))  # type: ignore[arg-type]

    try:
        with torch_private.SymbolTable().fake_mode:
            keywords = {name: map_arguments(value, fake) for name, value in kwargs.items()}
            results = tensors_in(operator(*map_arguments(args, fake), **keywords))
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise InputError(f"{operator} does not accept these arguments: {cause}") from error
    return tuple(
        TensorType(
            tuple(size if isinstance(size, int) else symbol(str(size)) for size in result.shape),
            dtype_name(result.dtype),
        )
        for result in results
    )


def _is_in_place(operator: Any) -> bool:
    schema = torch_private.schema(operator)
    return schema.is_mutable and schema.name.endswith("_")


def _spec(tensor: TensorType, atoms: Atoms, layout: Layout) -> TensorSpec:
    shape = [size if isinstance(size, int) else None for size in tensor.shape]
    mapping = atoms.dims_mapping(layout)
    return TensorSpec(shape, tensor.dtype, mapping, layout.partial, layout.reduction)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0
