"""Finds the runs of memory-bound ops that `train.compile` turns into single kernels.

An op joins a run if nothing outside the run reads its results. So only a run's last op has
results that reach memory, and the fate of that op is the fate of the run.
"""

from collections import defaultdict
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from shardplan.ir.graph import Op
from shardplan.program.decisions import ActivationPolicy, Place
from shardplan.program.lower import Body, Compute, Instruction

# What Inductor writes its own loops for. Matmuls and attention stay library calls under it too.
# Random ops stay out, so that they draw what they would in an eager run.
_BY_ELEMENT = """
    __and__ __or__ _to_copy abs add addcdiv addcmul bitwise_and bitwise_not bitwise_or celu clamp
    clamp_max clamp_min clip clone contiguous cos div elu eq erf erfc exp expm1 ge gelu glu gt
    hardsigmoid hardswish hardtanh le leaky_relu lerp log log1p logical_and logical_not logical_or
    lt masked_fill maximum minimum mish mul ne neg pow reciprocal relu relu6 rsqrt rsub selu sigmoid
    silu sin softplus sqrt square sub tanh to type_as where cat stack constant_pad_nd
"""
_VIEWS = """
    _unsafe_view alias chunk detach expand flatten narrow permute reshape select slice split
    split_with_sizes squeeze t transpose unbind unflatten unsqueeze view
"""
_REDUCING = """
    amax amin group_norm layer_norm linalg_vector_norm log_softmax logsumexp mean rms_norm softmax
    sum var class_terms share_of_mean
"""
REDUCTIONS = frozenset(_REDUCING.split())
_FUSIBLE = REDUCTIONS | {*_BY_ELEMENT.split(), *_VIEWS.split()}
_DTYPES = {"bfloat16", "float16", "float32", "float64", "bool", "int32", "int64"}


@dataclass(frozen=True, eq=False)
class Fused:
    """A run of ops as one instruction. Its backward works them out again from its inputs."""

    members: tuple[Compute, ...]
    inputs: tuple[int, ...]

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.members[-1].outputs

    @property
    def place(self) -> Place:
        return self.members[-1].place

    @property
    def fate(self) -> ActivationPolicy:
        return self.members[-1].fate


_FUSED: WeakKeyDictionary[Body, Body] = WeakKeyDictionary()


def fused(body: Body) -> Body:
    """`body`, with a `Fused` in the place of each run's last op."""
    if body not in _FUSED:
        runs = {run.members[-1]: run for run in runs_in(body)}
        inner = {member for run in runs.values() for member in run.members[:-1]}
        instructions = [runs.get(each, each) for each in body.instructions if each not in inner]  # type: ignore[arg-type]
        _FUSED[body] = Body(body.inputs, body.outputs, tuple(instructions))  # type: ignore[arg-type]
    return _FUSED[body]


def runs_in(body: Body) -> list[Fused]:
    readers: dict[int, set[Compute | None]] = defaultdict(set)
    """Per tensor, the last op of each run that reads it; None for any other reader."""
    for tensor in body.outputs:
        readers[tensor].add(None)
    runs: dict[Compute, list[Compute]] = defaultdict(list)
    for each in reversed(body.instructions):
        last = None
        if isinstance(each, Compute) and _is_fusible(each):
            wanting = set().union(*(readers[tensor] for tensor in each.outputs))
            last = wanting.pop() if len(wanting) == 1 else None
            last = last or (None if op_of(each).view else each)
            if last:
                runs[last].insert(0, each)
        for tensor in each.inputs:
            readers[tensor].add(last)
    return [_joined(members) for members in runs.values() if _is_worth_compiling(members)]


def op_of(instruction: Compute) -> Op:
    return instruction.strategy.signature.op


def _is_fusible(instruction: Compute) -> bool:
    op, (namespace, kind, *overload) = op_of(instruction), instruction.strategy.call[0].split(".")
    return (
        namespace in ("aten", "shardplan")
        and kind in _FUSIBLE
        and not instruction.scaled
        and (kind, *overload) not in {("view", "dtype"), ("where", "default")}
        and all(tensor.dtype in _DTYPES for tensor in op.inputs + op.outputs)
    )


def _is_worth_compiling(members: list[Compute]) -> bool:
    """One ATen op is one kernel already, and masks and position tables are made once a pass."""
    ops = [op_of(member) for member in members if not op_of(member).view]
    is_several = len(ops) > 1 or not ops[0].name.startswith("aten.")
    return is_several and any(output.differentiable for output in ops[-1].outputs)


def _joined(members: list[Compute]) -> Fused:
    made = {tensor for member in members for tensor in member.outputs}
    read = dict.fromkeys(tensor for member in members for tensor in member.inputs)
    return Fused(tuple(members), tuple(tensor for tensor in read if tensor not in made))


def as_planned(instruction: Instruction | Fused) -> Instruction:
    """The instruction of the plain body whose results these are."""
    return instruction.members[-1] if isinstance(instruction, Fused) else instruction
