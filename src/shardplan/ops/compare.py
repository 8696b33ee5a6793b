"""Compares each strategy of one op with the unsharded op, forward and backward."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shardplan.errors import InputError
from shardplan.ir.graph import Op
from shardplan.ir.sizes import Sizes, evaluate
from shardplan.ops.ranks import FirstTakesAll, ShapeError, run_on_ranks, shard_of
from shardplan.sharding.infer import lone_signature
from shardplan.sharding.kernels.calls import Objects, call
from shardplan.sharding.layout import Mesh
from shardplan.sharding.position import Position
from shardplan.sharding.registry import rule_for
from shardplan.sharding.signature import Strategy

MESHES: tuple[Mesh, ...] = ((2,), (3,), (2, 2))
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}


class WrongRuleError(InputError):
    """A rule that allows a split under which the op computes something else."""


class Comparison:
    """One call of an op, with its unsharded results and gradients."""

    def __init__(self, op: Op, tensors: Sequence[Tensor], sizes: Sizes, objects: Objects) -> None:
        self.op, self._sizes, self._objects = op, sizes, objects
        self._inputs = [
            tensor.detach().requires_grad_(kind.differentiable)
            for tensor, kind in zip(tensors, op.inputs, strict=True)
        ]
        state = torch.get_rng_state()
        self.outputs = self._run_whole()
        # Every user's op is marked as random, for want of knowing.
        self.is_random = op.random and (
            op.name.startswith("aten.")
            or not torch.equal(state, torch.get_rng_state())
            or any(map(difference, self._run_whole(), self.outputs))
        )
        """Ranks draw their own numbers for such a call, so only its shapes can be compared."""
        self._tolerance = tolerance_for([*self._inputs, *self.outputs])
        self._weights = [torch.randn_like(x) if x.requires_grad else None for x in self.outputs]
        self._gradients = gradients(self.outputs, self._weights, self._inputs)

    def strategies(self, meshes: Sequence[Mesh]) -> Iterator[tuple[Strategy, Mesh]]:
        """The strategy that splits nothing, then all that use the whole of a mesh."""
        for number, mesh in enumerate(meshes):
            if (rule := rule_for(self.op, mesh[-1])) is None:
                continue
            signature = lone_signature(self.op, rule)
            sizes = [evaluate(size, self._sizes) for size in signature.sizes]
            for strategy in signature.strategies(mesh, sizes):
                if len(strategy.axes) == len(mesh) or not (strategy.axes or number):
                    yield strategy, mesh

    def check(self, strategy: Strategy, mesh: Mesh, *, empty_shards: bool = False) -> None:
        try:
            problem = self._problem(strategy, mesh, FirstTakesAll if empty_shards else Position)
        except ShapeError as error:
            problem = str(error)
        except Exception as error:
            problem = f"a rank fails with {type(error).__name__}: {error}"
        if problem:
            factors = [name for name in strategy.signature.parts if strategy.is_split(name)]
            named = ", ".join(
                repr(name.rstrip("0123456789") if "." in name else name) for name in factors
            )
            shapes = ", ".join(tensor.describe() for tensor in self.op.inputs)
            raise WrongRuleError(
                f"The rule of {self.op.name} is wrong for ({shapes}). With {named or 'nothing'} "
                f"split as {strategy.labelled()} on the mesh {mesh}"
                f"{', and ranks left with nothing' * empty_shards}, {problem}. Write '_' for a dim "
                "that the op needs whole."
            )

    def _run_whole(self) -> list[Tensor]:
        device = self._inputs[0].device if self._inputs else torch.device("cpu")
        return call(self.op.name, self.op.args, self._inputs, self._sizes, device, self._objects)

    def _problem(self, strategy: Strategy, mesh: Mesh, position_type: type[Position]) -> str | None:
        pieces = run_on_ranks(
            strategy, self._inputs, mesh, self._sizes, self._objects, position_type
        )
        if self.is_random:
            return None
        weights: list[Tensor | None] = []
        for piece in pieces:
            whole, weight = self.outputs[piece.output], self._weights[piece.output]
            atoms = strategy.signature.output_atoms[piece.output]
            place = atoms, strategy.outputs[piece.output], piece.position, self._sizes
            wanted = shard_of(whole.detach(), *place)
            if problem := difference(piece.value, wanted, self._tolerance, magnitude([whole])):
                return f"output {piece.output} {problem}"
            weights.append(None if weight is None else shard_of(weight, *place))
        got = gradients([piece.value for piece in pieces], weights, self._inputs)
        for slot, pair in enumerate(zip(got, self._gradients, strict=True)):
            # A gradient that cancels to zero keeps the rounding of the terms that made it.
            if problem := difference(*pair, self._tolerance, magnitude(self._gradients)):
                return f"the gradient of input {slot} {problem}"
        return None


def gradients(
    outputs: Sequence[Tensor], weights: Sequence[Tensor | None], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """Per input, the gradient of the weighted outputs, or zeros where it has none."""
    pairs = [
        (x, w) for x, w in zip(outputs, weights, strict=True) if x.requires_grad and w is not None
    ]
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    found: dict[int, Tensor | None] = {}
    if pairs and wanted:
        roots, seeds = zip(*pairs, strict=True)
        results = torch.autograd.grad(roots, wanted, seeds, retain_graph=True, allow_unused=True)
        found = dict(zip(map(id, wanted), results, strict=True))
    return [torch.zeros_like(x) if (g := found.get(id(x))) is None else g for x in inputs]


def tolerance_for(tensors: Sequence[Tensor]) -> float:
    """The rounding to allow, relative to a tensor's largest element, in the coarsest dtype."""
    return max((_TOLERANCES.get(tensor.dtype.to_real(), 0.0) for tensor in tensors), default=0.0)


def magnitude(tensors: Sequence[Tensor]) -> float:
    inexact = [x.detach() for x in tensors if x.numel() and x.dtype.to_real() in _TOLERANCES]
    return max((float(x.abs().nan_to_num(0, 0, 0).max()) for x in inexact), default=0.0)


def difference(got: Tensor, wanted: Tensor, tolerance: float = 0, scale: float = 0) -> str | None:
    """How two tensors differ by more than rounding, if they do. Integers must be equal."""
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return f"is {got.dtype}{list(got.shape)}, and not {wanted.dtype}{list(wanted.shape)}"
    got, wanted = got.detach(), wanted.detach()
    if wanted.dtype.to_real() in _TOLERANCES:
        # The floor is for a result that is nothing but rounding.
        allowed = tolerance * max(scale, 0.01)
        agree = torch.isclose(got, wanted, rtol=0, atol=allowed, equal_nan=True)
    else:
        agree = got == wanted
    if agree.all():
        return None
    return f"has {got[~agree][0].item()} where the unsharded op has {wanted[~agree][0].item()}"
