"""What tracing gives. Reading it needs no torch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shardplan.ir.graph import Graph
from shardplan.ir.sizes import Symbolic
from shardplan.trace.inputs import Inputs

if TYPE_CHECKING:
    from torch import Tensor

    from shardplan.trace.reads import Reads


@dataclass(frozen=True)
class Trace:
    graph: Graph
    inputs: Inputs
    output: Any
    """What `forward` returns, with an `Operand` that indexes `graph.outputs` for each tensor."""
    has_loss: bool
    """False when the graph's loss only stands in for one that the script computes."""
    objects: dict[str, Any]
    constants: "dict[str, Tensor]"
    profiles: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """What is known so far of how its ops run. The profiler fills it, and the cache keeps it."""
    step_guards: tuple[Symbolic, ...] = ()
    """Guards in which `batch` means the rows of the whole step, however it is cut."""
    reads: "Reads | None" = field(default=None, compare=False, repr=False)
    """What the model's code read, if that was recorded."""
