"""An op call as the recorder holds it, and how to run one."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from shardplan.compat import torch_private
from shardplan.ir.graph import Operand, leaves, map_arguments
from shardplan.sharding.kernels.calls import arrange
from shardplan.trace.traced import Meta

SAME_IF_SAME_SHAPE = {"slice", "view", "reshape", "expand", "alias", "narrow", "flatten", "detach"}


@dataclass(eq=False)
class Call:
    """A distinct op call: its tensors are `Operand`s, and its sizes may be symbolic."""

    name: str
    function: Any
    args: dict[str, Any]
    inputs: list[Meta]
    outputs: list[Meta]
    result: Any
    """The result's structure, with an `Operand` for each output."""
    aliases: list[int | None]
    """For each output, the input whose memory it shares."""
    identity: bool
    random: bool

    @property
    def view(self) -> bool:
        return bool(self.aliases) and all(alias == 0 for alias in self.aliases)

    @property
    def kind(self) -> str:
        return self.name.split(".")[1]


class Record(NamedTuple):
    call: Call
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    module: str


@dataclass(frozen=True)
class Verbatim:
    """An argument of a user's Function that must reach it as it is, and not as a tuple."""

    text: str
    value: Any = field(compare=False)


def bind(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of an op, by its name in the schema."""
    return {
        argument.name: args[i] if i < len(args) else kwargs.get(argument.name, _default(argument))
        for i, argument in enumerate(torch_private.schema(op).arguments)
    }


def _default(argument: Any) -> Any:
    return argument.default_value if argument.has_default_value() else None


def run(name: str, function: Any, args: dict[str, Any], tensors: Sequence[Tensor]) -> Any:
    def filled(leaf: Any) -> Any:
        if isinstance(leaf, Verbatim):
            return leaf.value
        return tensors[leaf.index] if isinstance(leaf, Operand) else leaf

    positional, keywords = arrange(name, args)
    keywords = {key: map_arguments(value, filled) for key, value in keywords.items()}
    return function(*map_arguments(positional, filled), **keywords)


def map_result(result: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(result, list | tuple):
        items = [map_result(item, function) for item in result]
        return items if isinstance(result, list) else tuple(items)
    return function(result)


def arguments_key(args: dict[str, Any]) -> Hashable:
    return tuple(map(_argument_key, leaves(_marked(list(args.values())))))


def _marked(argument: Any) -> Any:
    """Add each list's length, so that flattening loses nothing."""
    if isinstance(argument, list | tuple):
        return [len(argument), *map(_marked, argument)]
    return argument


def _argument_key(leaf: Any) -> tuple[Any, Any]:
    # 1, 1.0 and True are equal, but promote differently.
    if isinstance(leaf, torch_private.SYMBOLIC_TYPES):
        return type(leaf), torch_private.size_key(leaf)
    return type(leaf), leaf if isinstance(leaf, Hashable) else id(leaf)
