"""From a config to a model, its batches and its trace."""

from shardplan.models.source import ModelSource, load_loss

__all__ = ["ModelSource", "load_loss"]
