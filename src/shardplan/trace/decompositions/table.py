"""Which decomposition belongs to which op."""

from collections.abc import Callable
from typing import Any, Protocol

Arguments = dict[str, Any]


class Recorder(Protocol):
    on_cuda: bool

    def record(self, name: str, function: Callable[..., Any], args: Arguments) -> Any: ...

    def kernel(self, name: str, **args: Any) -> Any: ...


Decomposition = Callable[[Recorder, Any, Arguments], Any]
DECOMPOSITIONS: dict[str, Decomposition] = {}


def decomposes(*names: str) -> Callable[[Decomposition], Decomposition]:
    """`dropout` stands for every overload of `aten.dropout`, and `to.other` for one. An op from
    outside ATen is named as `library::op`."""

    def decorate(function: Decomposition) -> Decomposition:
        for name in names:
            DECOMPOSITIONS[name.replace("::", ".") if "::" in name else f"aten.{name}"] = function
        return function

    return decorate


def kind(op: Any) -> str:
    """`linear` for `aten.linear.default`."""
    return str(op).split(".")[1]
