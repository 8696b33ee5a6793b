"""Records the ops that a model runs, without running them.

Shapes are inferred on fake tensors once per distinct call, so a repeated block costs little.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardplan import kernels, torch_private
from shardplan.graph.ir import Operand, leaves, map_arguments
from shardplan.kernels.calls import arrange, tensors_in
from shardplan.torch_private import SymbolTable, TorchDispatchMode, size_key, storage_id
from shardplan.trace import mutation
from shardplan.trace.decompositions import DECOMPOSITIONS
from shardplan.trace.traced import Meta, Slot, Traced, Untraceable, View

MAX_NODES = 200_000
_CPU = torch.device("cpu")
_VALUE_READS = {"aten.item", "aten._local_scalar_dense", "aten.is_nonzero", "aten.equal"}
_VALUE_READS |= {"aten.allclose"}
_SAME_IF_SAME_SHAPE = {"slice", "view", "reshape", "expand", "alias", "narrow", "flatten"}
_COMPARISONS = {f"aten.{name}.Scalar" for name in ("lt", "le", "gt", "ge")}


@dataclass(eq=False)
class Call:
    """A distinct op call: its tensors are `Operand`s, and its sizes may be symbolic."""

    name: str
    function: Callable[..., Any]
    args: dict[str, Any]
    inputs: list[Meta]
    outputs: list[Meta]
    result: Any
    """The result's structure, with an `Operand` for each output."""
    view: bool
    identity: bool
    random: bool


class Record(NamedTuple):
    call: Call
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    module: str


class Recorder(TorchDispatchMode):
    def __init__(self, on_cuda: bool) -> None:
        super().__init__()
        self.symbols = SymbolTable()
        self.on_cuda = on_cuda
        self.metas: list[Meta] = []
        self.records: list[Record] = []
        self.modules = [""]
        self.is_inferring = False
        self.known: dict[int, Traced] = {}
        """The stand-in of each real tensor that the model holds, by `id`."""
        self.constants: dict[int, Tensor] = {}
        self._literals: set[int] = set()
        self._producers: dict[int, Record] = {}
        self._calls: dict[Hashable, Call] = {}
        self._interned: dict[Hashable, Meta] = {}
        self._ordinary_dispatch = torch_private.dispatch_state()

    def source(self, shape: Any, dtype: torch.dtype, differentiable: bool = False) -> Traced:
        """A tensor that enters the graph from outside."""
        with self._faking():
            meta = self._intern(torch.empty(shape, dtype=dtype, requires_grad=differentiable))
        return Traced(Slot(self._new_value(meta), meta))

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = str(op)
        if name.startswith(("prim.", "profiler.", "aten._assert", "aten.sym_constrain")):
            return op(*args, **(kwargs or {})) if name.startswith("p") else None
        if name.startswith(("c10d", "_c10d")):
            raise Untraceable(
                "it calls torch.distributed itself; write the model as for one device, with the "
                "whole batch, and shardplan will add the communication"
            )
        if name == "aten.lift_fresh.default":
            literal = self._traced(args[0])
            self._literals.add(literal.slot.value)
            literal.slot.frozen = None
            return literal
        bound = {
            key: map_arguments(value, self.adopt)
            for key, value in _bind(op, args, kwargs or {}).items()
        }
        with self:
            if name.rpartition(".")[0] in _VALUE_READS:
                return self._read(op, bound)
            if torch_private.schema(op).is_mutable:
                return mutation.run_in_place(self, op, bound)
            decompose = DECOMPOSITIONS.get(name) or DECOMPOSITIONS.get(name.rpartition(".")[0])
            if decompose and (result := decompose(self, op, bound)) is not NotImplemented:
                return result
            return self.record(name, op, bound)

    def kernel(self, name: str, **args: Any) -> Any:
        """Record a call of one of shardplan's own kernels."""
        return self.record(f"shardplan.{name}", getattr(kernels, name), args)

    def record(self, name: str, function: Callable[..., Any], args: dict[str, Any]) -> Any:
        tensors: list[Traced] = []

        def numbered(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            tensors.append(self._traced(leaf))
            return Operand(len(tensors) - 1)

        template = {key: map_arguments(value, numbered) for key, value in args.items()}
        values = [self._operand(tensor) for tensor in tensors]
        call = self._call(name, function, template, [self.metas[value] for value in values])
        if call.identity and values[0] == tensors[0].slot.value:
            return tensors[0]
        outputs = self.emit(call, values)
        results = []
        for position, (value, meta) in enumerate(zip(outputs, call.outputs, strict=True)):
            view = None
            if call.view:
                rest = dict(list(args.items())[1:])
                view = View(tensors[0].slot, function, rest, position, tensors[0].slot.value)
            results.append(Traced(Slot(value, meta, view)))
        return _filled(call.result, results)

    def emit(self, call: Call, values: list[int]) -> tuple[int, ...]:
        if call.view and call.outputs == call.inputs[:1] and _kind(call) in _SAME_IF_SAME_SHAPE:
            return (values[0],)
        if len(self.records) == MAX_NODES:
            raise Untraceable(f"it runs more than {MAX_NODES:,} ops, which is shardplan's limit")
        outputs = tuple(self._new_value(meta) for meta in call.outputs)
        self.records.append(Record(call, tuple(values), outputs, self.modules[-1]))
        self._producers.update(dict.fromkeys(outputs, self.records[-1]))
        return outputs

    def _operand(self, tensor: Traced) -> int:
        value = mutation.current_value(self, tensor.slot)
        if self.metas[value].differentiable and not torch.is_grad_enabled():
            detach = torch.ops.aten.detach.default
            call = self._call(str(detach), detach, {"self": Operand(0)}, [self.metas[value]])
            return self.emit(call, [value])[0]
        return value

    def _call(
        self, name: str, function: Callable[..., Any], args: dict[str, Any], inputs: list[Meta]
    ) -> Call:
        key = name, tuple(map(_argument_key, leaves(_marked(list(args.values()))))), *inputs
        if key in self._calls:
            return self._calls[key]
        fakes = [meta.fake for meta in inputs]
        with self._faking(), torch.enable_grad():
            result = _run(name, function, self._for_inference(name, args), fakes)
            outputs = tensors_in(result)
            view = bool(inputs and outputs) and storage_id(outputs[0]) == storage_id(fakes[0])
            identity = view and result is fakes[0] and name.startswith("aten.")
            metas = [self._intern(output) for output in outputs]
        numbers = iter(range(len(outputs)))
        structure = _mapped(
            result, lambda x: Operand(next(numbers)) if isinstance(x, Tensor) else x
        )
        random = _is_random(function, args)
        call = Call(name, function, args, inputs, metas, structure, view, identity, random)
        if not self.symbols.forget_pending_sizes():
            self._calls[key] = call
        return call

    def _for_inference(self, name: str, args: dict[str, Any]) -> dict[str, Any]:
        # With dropout the CPU falls back to unfused attention, whose strides a GPU's do not have.
        if self.on_cuda and name == "aten.scaled_dot_product_attention.default":
            return {**args, "dropout_p": 0.0}
        return args

    @contextmanager
    def _faking(self) -> Iterator[None]:
        self.is_inferring = True
        try:
            with (
                torch_private.without_dispatch_modes(),
                self._ordinary_dispatch(),
                torch_private.python_kernels(),
                self.symbols.fake_mode,
            ):
                yield
        finally:
            self.is_inferring = False

    def _intern(self, fake: Tensor) -> Meta:
        if fake.layout != torch.strided:
            raise Untraceable("it uses a sparse tensor; use a dense one")
        key = *map(size_key, (*fake.shape, *fake.stride())), fake.dtype, fake.requires_grad
        if key not in self._interned:
            own = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype)
            self._interned[key] = Meta(own.requires_grad_(fake.requires_grad), fake.requires_grad)
        return self._interned[key]

    def _new_value(self, meta: Meta) -> int:
        self.metas.append(meta)
        return len(self.metas) - 1

    def adopt(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return self._traced(leaf)
        return _CPU if isinstance(leaf, torch.device) else leaf

    def _traced(self, tensor: Tensor) -> Traced:
        if isinstance(tensor, Traced):
            return tensor
        if id(tensor) not in self.known:
            if tensor.requires_grad:
                raise Untraceable(
                    "it uses a trainable tensor that is not one of the model's parameters; "
                    "register it as an nn.Parameter, or pass it in as an input"
                )
            constant = self.known[id(tensor)] = self.source(tensor.shape, tensor.dtype)
            constant.slot.frozen = "a tensor that outlives the call; register it as a buffer"
            self.constants[constant.slot.value] = tensor
        return self.known[id(tensor)]

    def _read(self, op: Any, args: dict[str, Any]) -> Any:
        """Answer `bool(x)` or `x.item()`, where the answer is the same for every batch."""
        values = [
            mutation.current_value(self, tensor.slot) for tensor in tensors_in([*args.values()])
        ]
        template = dict(args) | {
            key: Operand(i) for i, key in enumerate(k for k in args if isinstance(args[k], Tensor))
        }
        with torch_private.without_dispatch_modes(), self._ordinary_dispatch():
            computed: dict[int, Tensor] = {}
            return _run(str(op), op, template, [self._compute(value, computed) for value in values])

    def _compute(self, value: int, computed: dict[int, Tensor]) -> Tensor:
        if value in self._literals:
            return self.constants[value]
        record = self._producers.get(value)
        if record is None or record.call.random:
            raise Untraceable(
                "it reads a tensor's value in Python, as `if x > 0` and `x.item()` do, and a plan "
                "must hold for every batch; compute both sides and choose with torch.where"
            )
        if value not in computed:
            call = record.call
            args = {key: map_arguments(item, _pinned) for key, item in call.args.items()}
            drawn = self._producers.get(record.inputs[0]) if call.name in _COMPARISONS else None
            if drawn and drawn.call.name == "aten.rand.default":
                # Layer drop with probability 0 compares a draw with a bound that no draw passes.
                ends = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
                low, high = _run(call.name, call.function, args, [ends])
                if low == high:
                    return low
            inputs = [self._compute(source, computed) for source in record.inputs]
            results = tensors_in(_run(call.name, call.function, args, inputs))
            computed.update(zip(record.outputs, results, strict=True))
        return computed[value]


def _bind(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        argument.name: args[i] if i < len(args) else kwargs.get(argument.name, _default(argument))
        for i, argument in enumerate(torch_private.schema(op).arguments)
    }


def _default(argument: Any) -> Any:
    return argument.default_value if argument.has_default_value() else None


def _run(name: str, function: Any, args: dict[str, Any], tensors: list[Tensor]) -> Any:
    def filled(leaf: Any) -> Any:
        return tensors[leaf.index] if isinstance(leaf, Operand) else leaf

    positional, keywords = arrange(name, args)
    keywords = {key: map_arguments(value, filled) for key, value in keywords.items()}
    return function(*map_arguments(positional, filled), **keywords)


def _mapped(result: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(result, list | tuple):
        items = [_mapped(item, function) for item in result]
        return items if isinstance(result, list) else tuple(items)
    return function(result)


def _filled(structure: Any, tensors: list[Traced]) -> Any:
    return _mapped(structure, lambda x: tensors[x.index] if isinstance(x, Operand) else x)


def _marked(argument: Any) -> Any:
    """Add each list's length, so that flattening loses nothing."""
    if isinstance(argument, list | tuple):
        return [len(argument), *map(_marked, argument)]
    return argument


def _argument_key(leaf: Any) -> Hashable:
    # 1, 1.0 and True are equal, but promote differently.
    return type(leaf), size_key(leaf) if isinstance(leaf, Hashable) else id(leaf)


def _pinned(leaf: Any) -> Any:
    """A symbolic number's traced value. Reading it makes the graph hold for that value only."""
    for symbolic, plain in zip(torch_private.SYMBOLIC_TYPES, (int, float, bool), strict=True):
        if isinstance(leaf, symbolic):
            return plain(leaf)
    return leaf


def _kind(call: Call) -> str:
    return call.name.split(".")[1]


def _is_random(function: Any, args: dict[str, Any]) -> bool:
    if not isinstance(function, torch_private.OpOverload):
        return False
    if function.namespace != "aten":
        return True
    switched_off = args.get("train") is False or args.get("training") is False
    never = any(args.get(name) == 0 for name in ("dropout_p", "dropout"))
    return torch.Tag.nondeterministic_seeded in function.tags and not switched_off and not never
