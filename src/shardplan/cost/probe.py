"""Profiles an op by running it, forward and backward, on fake tensors.

Each factor that can be split gets a different prime as its size. Every byte and FLOP count that
is seen then factors into the sizes that it depends on, so one run prices all strategies.
"""

import itertools
import math
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from shardplan.cost.profile import Amount, Kernel, Pass, Profile, Storage
from shardplan.graph.ir import Op, TensorType, leaves
from shardplan.graph.sizes import Sizes, Symbolic, evaluate, symbols_in
from shardplan.kernels.calls import Objects, call, tensors_in
from shardplan.spmd.rule import Call
from shardplan.spmd.signature import Signature, Strategy
from shardplan.torch_private import FakeTensorMode, TorchDispatchMode, storage_id
from shardplan.trace.inputs import dtype_name

_PRIMES = [n for n in range(37, 400) if all(n % d for d in range(2, 20))]
_NO_KERNEL = ("empty", "new_empty", "detach", "_assert", "lift_fresh", "_unsafe_view")


class Profiler:
    def __init__(self, objects: Objects, on_cuda: bool) -> None:
        self._objects, self._on_cuda = objects, on_cuda
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._variants: dict[Strategy, tuple[Strategy, list[str]]] = {}
        self._profiles: dict[Hashable, Profile] = {}

    def profile(self, strategy: Strategy, sizes: Sizes) -> Profile:
        if strategy not in self._variants:
            variant = _most_split(strategy)
            self._variants[strategy] = variant, _fixed_symbols(variant)
        variant, symbols = self._variants[strategy]
        key = variant, *(sizes.get(name) for name in symbols)
        if key not in self._profiles:
            self._profiles[key] = self._measure(variant, sizes)
        return self._profiles[key]

    def _measure(self, strategy: Strategy, sizes: Sizes) -> Profile:
        signature = strategy.signature
        op, atoms = signature.op, signature.input_atoms + signature.output_atoms
        numbers = [evaluate(size, sizes) for tensor in atoms for size in tensor.sizes]
        numbers += [leaf for leaf in leaves([*op.args.values()]) if type(leaf) is int]
        primes = [p for p in _PRIMES if all(n % p for n in numbers if n)][: len(signature.sizes)]
        scope = {**sizes, "length": lambda _, axes: primes[axes[0]], "start": lambda *_: 0}
        layouts = zip(atoms, strategy.inputs + strategy.outputs, strict=True)
        shapes = [[evaluate(n, scope) for n in a.local_shape(layout)] for a, layout in layouts]
        name, args = _as_on_cuda(*strategy.call) if self._on_cuda else strategy.call
        log = _Log(primes, self._on_cuda)
        try:
            with self._mode, torch.enable_grad():
                inputs = [
                    _fake(kind, shape) for kind, shape in zip(op.inputs, shapes, strict=False)
                ]
                return log.run(
                    lambda: call(name, args, inputs, scope, torch.device("cpu"), self._objects),
                    inputs,
                    len(op.outputs),
                )
        except Exception:
            # Fake tensors cannot run an op whose result's size depends on its data.
            return _assumed(op, [log.amount(math.prod(shape)) for shape in shapes])


def _most_split(strategy: Strategy) -> Strategy:
    """The strategy with the same kernel and most factors split, each on an axis of its own."""
    signature, kernel = strategy.signature, strategy.call[0]
    splits = {factor: (factor,) for factor, axes in enumerate(strategy.splits) if axes}
    for factor in range(len(signature.sizes)):
        if signature.strategy({**splits, factor: (factor,)}).call[0] == kernel:
            splits[factor] = (factor,)
    return signature.strategy(splits)


def _fixed_symbols(strategy: Strategy) -> list[str]:
    """The symbols whose values a profile holds as numbers."""
    signature: Signature = strategy.signature
    tensors = zip(
        signature.input_atoms + signature.output_atoms,
        strategy.inputs + strategy.outputs,
        strict=True,
    )
    whole = [
        s
        for atoms, at in tensors
        for s, axes in zip(atoms.sizes, at.splits, strict=True)
        if not axes
    ]
    return sorted(
        {name for size in whole if isinstance(size, Symbolic) for name in symbols_in(size)}
    )


def _as_on_cuda(name: str, args: Any) -> Call:
    """A CPU op that saves and allocates what the CUDA kernel does."""
    if "dropout_p" in args:
        # CUDA's fused attention redraws its dropout mask; the CPU would store s x s of them.
        return name, {**args, "dropout_p": 0.0}
    if name == "aten.dropout.default":
        return "aten.native_dropout.default", args
    if name == "aten.rms_norm.default":
        # The fused kernel saves its input and one statistic a row, as layer norm does.
        return "aten.native_layer_norm.default", {**args, "bias": None, "eps": 1e-6}
    return name, args


def _fake(kind: TensorType, shape: Sequence[int]) -> Tensor:
    strides, stride = [0] * len(shape), 1
    for position, dim in enumerate(reversed(kind.order or range(len(shape)))):
        strides[dim] = stride
        stride *= shape[dim] * (1 if kind.dense or position else 2)
    tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, kind.dtype))
    return tensor.requires_grad_(kind.differentiable)


def _assumed(op: Op, elements: list[Amount]) -> Profile:
    """The profile of an op that reads everything once, and saves all of its inputs."""
    kinds = op.inputs + op.outputs
    sizes = [
        n._replace(coefficient=n.coefficient * t.item_size)
        for n, t in zip(elements, kinds, strict=True)
    ]
    inputs, outputs = sizes[: len(op.inputs)], tuple(sizes[len(op.inputs) :])
    kernel = Kernel("memory", "float32", tuple(sizes))
    tracked = any(kind.differentiable for kind in op.outputs)
    grads = tuple(
        n if tracked and t.differentiable else None for n, t in zip(inputs, op.inputs, strict=True)
    )
    backward = Pass((kernel,), tuple(filter(None, grads))) if tracked else Pass()
    saved = frozenset(range(len(inputs)) if tracked else ())
    return Profile(Pass((kernel,), outputs), outputs, saved, frozenset(), (), backward, grads)


class _Log(TorchDispatchMode):
    def __init__(self, primes: Sequence[int], on_cuda: bool) -> None:
        super().__init__()
        self._primes, self._on_cuda = primes, on_cuda
        self._kernels: list[Kernel] = []
        self._allocations: list[Amount] = []

    def amount(self, number: int, scale: float = 1) -> Amount:
        factors = []
        for factor, prime in enumerate(self._primes):
            while number and number % prime == 0:
                number //= prime
                factors.append(factor)
        return Amount(number * scale, tuple(factors))

    def run(self, forward: Any, inputs: list[Tensor], count: int) -> Profile:
        packed: dict[int, Amount] = {}

        def pack(tensor: Tensor) -> Tensor:
            packed[storage_id(tensor)] = self._size(tensor)
            return tensor.detach()

        with self, torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            outputs = forward()[:count]
        forward_pass = self._take()
        given, made = [list(map(storage_id, tensors)) for tensors in (inputs, outputs)]
        tracked = [i for i, output in enumerate(outputs) if output.requires_grad]
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        seeds = [torch.empty_like(output) for output in outputs]
        found: Iterable[Tensor | None] = [None] * len(wanted)
        if tracked:
            ends = [outputs[i] for i in tracked]
            with self:
                found = torch.autograd.grad(
                    ends, wanted, [seeds[i] for i in tracked], allow_unused=True
                )
        each = iter(found)
        grads = [next(each) if tensor.requires_grad else None for tensor in inputs]
        return Profile(
            forward_pass,
            tuple(self._storage(output, inputs) for output in outputs),
            frozenset(i for i, key in enumerate(given) if key in packed),
            frozenset(i for i, key in enumerate(made) if key in packed),
            tuple(size for key, size in packed.items() if key not in given + made),
            self._take(),
            tuple(None if grad is None else self._storage(grad, seeds) for grad in grads),
        )

    def _take(self) -> Pass:
        taken = Pass(tuple(self._kernels), tuple(self._allocations))
        self._kernels.clear()
        self._allocations.clear()
        return taken

    def _size(self, tensor: Tensor, sign: int = 1) -> Amount:
        return self.amount(tensor.untyped_storage().nbytes(), sign)

    def _storage(self, tensor: Tensor, others: list[Tensor]) -> Storage:
        keys = list(map(storage_id, others))
        return keys.index(storage_id(tensor)) if storage_id(tensor) in keys else self._size(tensor)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        read, written = tensors_in([args, [*(kwargs or {}).values()]]), tensors_in(result)
        name, given = op.overloadpacket.__name__, set(map(storage_id, read))
        for tensor in {storage_id(t): t for t in written if storage_id(t) not in given}.values():
            self._allocations.append(self._size(tensor))
            weakref.finalize(
                tensor.untyped_storage(), self._allocations.append, self._size(tensor, -1)
            )
        if written and not op.is_view and not name.startswith(_NO_KERNEL):
            self._kernels.append(self._kernel(op, args, kwargs or {}, result, read, written))
        return result

    def _kernel(
        self,
        op: Any,
        args: Any,
        kwargs: Any,
        result: Any,
        read: list[Tensor],
        written: list[Tensor],
    ) -> Kernel:
        name = op.overloadpacket.__name__
        if name in ("embedding", "gather", "index", "index_select"):
            read = [*read[1:], *written]
        traffic = tuple(self._touched(tensor) for tensor in read + written)
        dtype = dtype_name((read or written)[0].dtype)
        if "flash_attention" in name:
            return self._attention(name.endswith("backward"), args, kwargs, traffic)
        if name == "_grouped_mm":
            return Kernel(
                "matmul", dtype, traffic, self.amount(_grouped_flops(read[0], read[1], written[0]))
            )
        if op.overloadpacket not in flop_registry:
            return Kernel("memory", dtype, traffic)
        flops = self.amount(flop_registry[op.overloadpacket](*args, **kwargs, out_val=result))
        if "conv" in name:
            return Kernel("convolution", dtype, traffic, flops)
        left, right = read[-2:]
        dims = math.prod(left.shape[:-2]), left.shape[-2], right.shape[-1], left.shape[-1]
        return Kernel("matmul", dtype, traffic, flops, gemm=tuple(map(self.amount, dims)))

    def _touched(self, tensor: Tensor) -> Amount:
        distinct = itertools.compress(tensor.shape, tensor.stride())
        return self.amount(math.prod(distinct), tensor.element_size())

    def _attention(self, backward: bool, args: Any, kwargs: Any, traffic: Any) -> Kernel:
        query, key, value = args[backward : backward + 3]
        causal = kwargs.get("is_causal") or args[-1] is True
        widths = 2 * (query.shape[-1] + value.shape[-1]) * (1 + backward)
        flops = self.amount(math.prod(query.shape[:-1]) * key.shape[-2], widths)
        if backward and self._on_cuda:
            # The kernel sums the queries' gradient in fp32, and expands grouped heads' gradients.
            grouped = 2 * query.element_size() * (query.shape[-3] != key.shape[-3])
            self._allocations += [self.amount(query.numel(), s * (4 + grouped)) for s in (1, -1)]
        kind = "attention_backward" if backward else "attention"
        executed = (0.5 if causal else 1) * (1.25 if backward else 1)
        return Kernel(kind, dtype_name(query.dtype), traffic, flops, executed)


def _grouped_flops(left: Tensor, right: Tensor, result: Tensor) -> int:
    if left.dim() == right.dim() == 2:
        return 2 * left.numel() * right.shape[-1]
    return 2 * result.numel() * left.shape[-1]
