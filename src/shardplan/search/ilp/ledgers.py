"""What the program's variables add up to, in seconds and in bytes, for each block type."""

from collections import defaultdict
from typing import NamedTuple

from shardplan.cost.model import Cost, Work
from shardplan.program.pipeline import Direction
from shardplan.search.ilp.linear import Linear
from shardplan.search.space import BlockType, Weight

LINKS = (0, 1)
"""Inside a node, and across nodes."""
RESOLUTION = 2**24
"""CP-SAT counts in whole numbers. A typical step, and a typical peak, are this many units."""
PerLink = tuple[Linear, Linear]


class Option(NamedTuple):
    cost: Cost
    chosen: Linear


def _per_link() -> PerLink:
    return Linear(), Linear()


class PassLedger:
    """The seconds of one block's ops and reshards, in one direction."""

    def __init__(self) -> None:
        self.seconds = Linear()
        self.on_link = _per_link()
        self.least_s = 0.0
        """With the fastest option for every op."""

    def spend(self, work: Work, times: Linear, share: float) -> None:
        self.seconds.add(times, work.seconds * share)
        for transfer in work.transfers:
            self.on_link[transfer.link].add(times, transfer.seconds * share)


class Ledger:
    """Figures are for one block, and one micro-batch, unless it says otherwise."""

    def __init__(self) -> None:
        self.passes: dict[Direction, PassLedger] = {
            "forward": PassLedger(),
            "backward": PassLedger(),
        }

        # The seconds of its weights' collectives.
        self.first_gather = _per_link()
        """In the step's first micro-batch. Those of the others are in `gather`."""
        self.gather = _per_link()
        self.regather = _per_link()
        """For backward."""
        self.last_scatter = _per_link()
        self.scatter = _per_link()
        self.all_reduce = _per_link()
        self.all_reduce_after_scatter = _per_link()

        # The bytes of its weights.
        self.state = Linear()
        """Shards of the parameters and of the optimizer's state."""
        self.held = Linear()
        """Gathered for the whole step."""
        self.held_until_backward = Linear()
        self.regathered = Linear()
        self.prefetched = Linear()
        self.raw_gradients = Linear()
        """As autograd makes them."""
        self.reduce_buffers = Linear()
        self.gradients = Linear()
        """As they are kept between micro-batches."""
        self.gradient_shards = Linear()
        self.raw_gradient_of: dict[Weight, Linear] = defaultdict(Linear)
        self.gradient_shard_of: dict[Weight, Linear] = defaultdict(Linear)

        # Its activations.
        self.kept = Linear()
        """Bytes over all its repeats, as is `offloaded`."""
        self.offloaded = Linear()
        self.returning = Linear()
        """The bytes that are prefetched from the host for the block that offloads most."""
        self.working = Linear()
        """The most bytes that its own backward holds."""
        self.host_copies_s = Linear()
        self.host_copies: list[tuple[Linear, float]] = []
        """For each tensor, whether any block offloads it, and the seconds of that copy."""


Ledgers = dict[BlockType | None, Ledger]
"""The ledger of None stays empty. It is the neighbour of the first segment and of the last."""
