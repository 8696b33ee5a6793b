"""transformers' own Trainer, which is an optional extra."""

from typing import Any

from shardplan.errors import InputError
from shardplan.hf.versions import check_version

try:
    import accelerate  # noqa: F401
    from transformers import trainer
except ImportError:
    raise InputError(
        'shardplan.trainer needs its extra: pip install "shardplan[trainer]"'
    ) from None

check_version("transformers")

StockTrainer: Any = trainer.Trainer
TRAINING_ARGS_NAME = trainer.TRAINING_ARGS_NAME
