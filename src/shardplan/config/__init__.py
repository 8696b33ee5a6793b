"""What the user asks for: the model, the batch, the cluster and the limits of the search."""

from shardplan.config.cluster import Cluster
from shardplan.config.load import LoadedConfig, load_config
from shardplan.config.model import Batch, Config, ModelSpec, Recipe, Search, Train

__all__ = [
    "Batch",
    "Cluster",
    "Config",
    "LoadedConfig",
    "ModelSpec",
    "Recipe",
    "Search",
    "Train",
    "load_config",
]
