"""The built-in rules, by family. Importing a module registers its rules."""

from shardplan.spmd.rules import (
    attention,
    factories,
    indexing,
    losses,
    matmul,
    norms,
    pointwise,
    reductions,
    shapes,
)

__all__ = [
    "attention",
    "factories",
    "indexing",
    "losses",
    "matmul",
    "norms",
    "pointwise",
    "reductions",
    "shapes",
]
