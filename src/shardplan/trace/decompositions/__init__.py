"""Ops that are traced as other ops, because their parts split better than the whole.

A decomposition is ordinary torch code, run under the recorder. It returns `NotImplemented` to
have the op recorded as it is. Importing a module registers its decompositions.
"""

from shardplan.trace.decompositions import heavy, losses, norms, plain_forms, reductions
from shardplan.trace.decompositions.table import DECOMPOSITIONS

__all__ = ["DECOMPOSITIONS", "heavy", "losses", "norms", "plain_forms", "reductions"]
