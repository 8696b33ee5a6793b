"""Gives one tensor of a meta model the value that the model's own initialisation would.

The initialisers of the tensor's module and of that module's ancestors run while this tensor alone
is real. It starts out poisoned, which shows whatever they leave unwritten.
"""

import inspect
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.building import seeded
from shardplan.compat.torch_private import TorchDispatchMode, own_tensors, schema, write_count
from shardplan.errors import InputError
from shardplan.hf.adapters import adapter_initializer, adapter_of, base_of, plain_name
from shardplan.hf.pretrained_models import is_pretrained_model
from shardplan.trace.trees import tree_leaves

Rule = Callable[[], object]
_METHODS = ("reset_parameters", "_reset_parameters", "init_weights")
_FIX = (
    "Set it in a reset_parameters() of its module or of a parent, pass weights= that hold it, "
    "or build the model with real tensors."
)


class Initializer:
    def __init__(self, model: nn.Module, seed: int, device: torch.device) -> None:
        self._model, self._seed, self._device = model, seed, device
        self._prefix = base_of(model)[0]
        self._written = {name: write_count(tensor) for name, tensor in _named_tensors(model)}

    def make(self, name: str, dtype: torch.dtype) -> Tensor:
        """The whole tensor. It depends on the seed and the name alone, so not on the plan.

        Call it under `tensors_hidden`.
        """
        lineage = self._lineage(name)
        # transformers builds meta models uninitialised, and promises that its rules are complete.
        if (
            not any(map(is_pretrained_model, lineage))
            and self._repeated[name] < self._written[name]
        ):
            raise InputError(
                f"A constructor initialises {name} in a way that no reset_parameters() repeats, "
                f"and the meta device kept no values. {_FIX}"
            )
        for rules in self._attempts(name, lineage):
            run = partial(self._run, name, lineage, rules, dtype)
            is_float = dtype.is_floating_point or dtype.is_complex
            value = run(torch.nan if is_float else 0)
            if not _has_nan(value) if is_float else torch.equal(value, run(1)):
                return value
            del value
        raise InputError(f"{name} is on the meta device, and nothing initialises all of it. {_FIX}")

    @cached_property
    def _repeated(self) -> dict[str, int]:
        """How often the rules write to each tensor. Even a meta tensor counts its writes."""
        rules = {}
        with tensors_hidden(self._model), torch.no_grad(), seeded(0):
            tensors = dict(_named_tensors(self._model))
            for name in tensors:
                if not any(map(is_pretrained_model, lineage := self._lineage(name))):
                    for rule in self._attempts(name, lineage)[-1]:
                        rules[(rule.func, rule.args) if isinstance(rule, partial) else rule] = rule
            for rule in rules.values():
                with suppress(Exception):  # `_run` meets the same fault, and explains it.
                    rule()
        return {name: write_count(tensor) for name, tensor in tensors.items()}

    def _lineage(self, name: str) -> list[nn.Module]:
        path = name.split(".")[:-1]
        return [self._model.get_submodule(".".join(path[:n])) for n in range(len(path) + 1)]

    def _attempts(self, name: str, lineage: Sequence[nn.Module]) -> list[list[Rule]]:
        """Lists of rules to try, in the order in which a constructor would run them."""
        if found := adapter_of(self._model, name):
            return [[*_own_rules(lineage[-1]), adapter_initializer(self._model, name, *found)]]
        roots = [i for i, module in enumerate(lineage) if hasattr(type(module), "_init_weights")]
        outer = [rule for m in lineage[: min(roots, default=None)][::-1] for rule in _own_rules(m)]
        if not roots:
            return [outer]
        inner = [rule for module in lineage[roots[0] :][::-1] for rule in _own_rules(module)]
        visits: list[Rule] = []
        for index in reversed(range(roots[0], len(lineage))):
            root: Any = lineage[max(i for i in roots if i <= index)]
            if _accepts(root._init_weights, lineage[index]):
                visits.append(partial(root._init_weights, lineage[index]))
        complete = [*inner, *visits, *outer]
        # The modules' own rules are mostly overwritten, so they are worth skipping.
        return (
            [[*visits, *outer], complete] if is_pretrained_model(lineage[roots[0]]) else [complete]
        )

    def _run(
        self,
        name: str,
        lineage: Sequence[nn.Module],
        rules: list[Rule],
        dtype: torch.dtype,
        poison: float,
    ) -> Tensor:
        owner, attribute = lineage[-1], name.rpartition(".")[2]
        meta = getattr(owner, attribute)
        real = torch.full(meta.shape, poison, dtype=dtype, device=self._device)
        if isinstance(meta, nn.Parameter):
            real = nn.Parameter(real, meta.requires_grad)
        seed = zlib.crc32(f"{plain_name(name, self._prefix)} {self._seed}".encode())
        with _tables_restored(lineage), self._seeded(seed), torch.no_grad():
            setattr(owner, attribute, real)
            try:
                with _MetaWritesSkipped():
                    for rule in rules:
                        rule()
            except Exception as error:
                raise InputError(
                    f"Cannot initialise {name} while the rest of the model is on the meta device "
                    f"({type(error).__name__}: {error}). Pass weights=, or build the model with "
                    "real tensors."
                ) from error
            finally:
                value = getattr(owner, attribute)
                setattr(owner, attribute, meta)
        if value.is_meta or value.shape != meta.shape:
            return real.detach().fill_(poison)
        return value.detach().to(self._device, dtype)

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        gpus = [self._device] if self._device.type == "cuda" else []
        with seeded(seed), torch.random.fork_rng(gpus):
            if gpus:
                torch.cuda.manual_seed(seed)
            yield


class _MetaWritesSkipped(TorchDispatchMode):
    """Also refuses to write meta values to a real tensor, which some kernels skip in silence."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if schema(func).is_mutable and args and isinstance(args[0], Tensor):
            if args[0].is_meta and torch.Tag.inplace_view not in func.tags:
                return args[0]
            sources = tree_leaves(args[1:], Tensor).values()
            if not args[0].is_meta and any(source.is_meta for source in sources):
                raise ValueError("its value is computed from another tensor of the model")
        return func(*args, **(kwargs or {}))


@contextmanager
def tensors_hidden(model: nn.Module) -> Iterator[None]:
    """Puts new meta tensors in place of the model's own, which initialisers must not change."""
    fakes: dict[int, Tensor] = {}
    with _tables_restored(list(model.modules())):
        for module in model.modules():
            for table in own_tensors(module):
                for key, tensor in table.items():
                    if tensor is not None:
                        meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                        if isinstance(tensor, nn.Parameter):
                            meta = nn.Parameter(meta, tensor.requires_grad)
                        table[key] = fakes.setdefault(id(tensor), meta)
        yield


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


@contextmanager
def _tables_restored(modules: Sequence[nn.Module]) -> Iterator[None]:
    """An initialiser may assign new tensors instead of writing to the old ones."""
    with ExitStack() as stack:
        for module in modules:
            for table in own_tensors(module):
                stack.callback(table.update, dict(table))
        yield


def _own_rules(module: nn.Module) -> list[Rule]:
    names = _METHODS[:2] if is_pretrained_model(module) else (*_METHODS, "_init_weights")
    methods = [getattr(module, name) for name in names if hasattr(type(module), name)]
    return [method for method in methods if _accepts(method)][:1]


def _accepts(method: Callable[..., Any], *arguments: object) -> bool:
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        return False
    return True


def _has_nan(tensor: Tensor) -> bool:
    return any(part.isnan().any() for part in tensor.reshape(-1).split(2**22))
