"""The tensors that a model's code sees while it is traced."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from shardplan import torch_private


class Untraceable(Exception):  # noqa: N818
    """Something that the model does and a graph cannot. The tracer adds where it happened."""


@dataclass(eq=False)
class Meta:
    """A tensor's sizes, strides and dtype, shared by all tensors that have the same."""

    fake: torch.Tensor
    differentiable: bool


@dataclass(eq=False)
class View:
    """How a tensor was made from the one whose memory it shares."""

    parent: "Slot"
    op: Any
    args: dict[str, Any]
    """The arguments after the first."""
    position: int
    """Which of the op's results it is."""
    parent_value: int


@dataclass(eq=False)
class Slot:
    """The graph value that a tensor holds now. Writing in place puts a new value in the slot."""

    value: int
    meta: Meta
    view: View | None = None
    frozen: str | None = None
    """Why the tensor may not be written to, if it may not."""


class Traced(torch.Tensor):
    slot: Slot
    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: type["Traced"], slot: Slot) -> "Traced":
        tensor = torch_private.tensor_without_data(cls, slot.meta.fake, slot.meta.differentiable)
        tensor.slot = slot
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "This tensor was made while shardplan traced the model, and holds no data. Return it "
            "from forward to use it outside."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"<traced tensor {self.dtype} {tuple(self.shape)}>"

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        raise Untraceable("it assigns to a tensor's .data; compute a new tensor instead")

    def tolist(self) -> Any:
        return [row.tolist() for row in self.unbind()] if self.dim() else self.item()

    def numpy(self, *, force: bool = False) -> NoReturn:
        raise Untraceable("it converts a tensor to NumPy; use torch ops instead")

    def register_hook(self, hook: Any) -> NoReturn:
        raise Untraceable(
            "it registers a gradient hook, which would see one rank's share of the gradient; "
            "put the hook's work in the backward of a torch.autograd.Function"
        )

    def retain_grad(self) -> NoReturn:
        raise Untraceable("it retains an activation's gradient, which no rank has whole")
