"""The ops that graphs call as `shardplan.NAME`: what one rank does where no ATen op does it."""

from shardplan.kernels.local import attend_with_heads, index_each_row, own_rows, share_of_mean
from shardplan.kernels.statistics import mean_and_variance, moments, normalise_channels
from shardplan.kernels.vocabulary import class_terms, masked_embedding

__all__ = [
    "attend_with_heads",
    "class_terms",
    "index_each_row",
    "masked_embedding",
    "mean_and_variance",
    "moments",
    "normalise_channels",
    "own_rows",
    "share_of_mean",
]
