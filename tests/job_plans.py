"""Plan files for `job_models.py`."""

import os
from functools import cache

from harness import plan_for
from zoo import DIRECTORY

from shardplan.config import Config
from shardplan.plan import write_plan
from shardplan.plan.model import Source


def tagger_config(args=None, **sections):
    data = {
        "model": {"factory": "job_models.py:Tagger", "inputs": "job_models.py:tokens"},
        "batch": {"global_size": 4, "seq_len": 12},
        "cluster": {"device": "cpu", "devices_per_node": 2},
        "recipe": {"dp_shard": 2},
    }
    data["model"]["args"] = args or {}
    merged = {key: values and data.get(key, {}) | values for key, values in sections.items()}
    return Config.model_validate(data | merged)


@cache
def usual_plan():
    return plan_for(tagger_config())


def saved(plan, folder, name="plan.json"):
    source = Source(config=os.path.relpath(DIRECTORY / "config.toml", folder))
    write_plan(plan.model_copy(update={"source": source}), folder / name)
    return folder / name


def with_width(plan, width):
    """A plan whose config no longer builds the planned model."""
    model = plan.config.model.model_copy(update={"args": {"width": width}})
    return plan.model_copy(update={"config": plan.config.model_copy(update={"model": model})})
