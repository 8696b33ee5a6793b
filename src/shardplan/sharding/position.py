"""Which part of each split size falls to one rank."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from shardplan.ir.sizes import Sizes
from shardplan.sharding.layout import Axes, Mesh, part


class Rows(int):
    """A batch size that remembers how many rows each data rank was given, so that a batch
    split over the data axes is split where it already lies."""

    shares: tuple[int, ...]
    axes: Axes

    def __new__(cls, shares: Sequence[int], axes: Axes) -> Self:
        rows = super().__new__(cls, sum(shares))
        rows.shares, rows.axes = tuple(shares), axes
        return rows


@dataclass(frozen=True)
class Position:
    mesh: Mesh
    coordinates: tuple[int, ...]

    @staticmethod
    def of_rank(mesh: Mesh, rank: int) -> "Position":
        coordinates = []
        for size in reversed(mesh):
            rank, coordinate = divmod(rank, size)
            coordinates.append(coordinate)
        return Position(mesh, tuple(reversed(coordinates)))

    def index(self, axes: Axes) -> int:
        """This rank's number among those that differ from it along `axes` only."""
        index = 0
        for axis in axes:
            index = index * self.mesh[axis] + self.coordinates[axis]
        return index

    def peers(self, axes: Axes) -> list["Position"]:
        """The ranks that differ from this one along `axes` only, in order."""
        ranges = [
            range(size) if axis in axes else [self.coordinates[axis]]
            for axis, size in enumerate(self.mesh)
        ]
        return [replace(self, coordinates=place) for place in itertools.product(*ranges)]

    def bounds(self, size: int, axes: Axes) -> tuple[int, int]:
        start, length, given = 0, int(size), 0
        if isinstance(size, Rows):
            shares = size.shares
            while given < len(axes) and size.axes[: given + 1] == axes[: given + 1]:
                each = len(shares) // self.mesh[axes[given]]
                first = each * self.coordinates[axes[given]]
                start += sum(shares[:first])
                shares = shares[first : first + each]
                length, given = sum(shares), given + 1
        for axis in axes[given:]:
            offset, length = part(length, self.mesh[axis], self.coordinates[axis])
            start += offset
        return start, length

    def scope(self, sizes: Sizes) -> dict[str, Any]:
        """`sizes`, with the functions that local sizes are written in."""
        return {
            **sizes,
            "start": lambda size, axes: self.bounds(size, axes)[0],
            "length": lambda size, axes: self.bounds(size, axes)[1],
        }
