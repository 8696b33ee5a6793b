"""Random graphs under random plans match the unsharded model. `make fuzz` makes 1,000 draws."""

import itertools
import os

import pytest
from harness import assert_match, built, factory_config, plan_for
from zoo import DIRECTORY

from shardplan.jobs.compare import TOLERANCE, differences, unsharded_step
from shardplan.models import ModelSource

PLANS_PER_GRAPH = 10
GRAPHS = int(os.environ.get("DRAWS", "30")) // PLANS_PER_GRAPH
MESHES = [(2, 2), (2,), (3,), (2,)]


def config_of(seed):
    model = {"factory": "random_graphs.py:RandomModel", "inputs": "random_graphs.py:tokens"}
    return factory_config("", "", MESHES[seed % len(MESHES)], 12, {"seed": seed}, model=model)


def can_judge(config):
    """Where fp32 rounding alone takes the unsharded model past the tolerance, it is no judge."""
    source = ModelSource(config, DIRECTORY)
    models = built(source), built(source).double()
    steps = (unsharded_step(model, [source.make_batch(12, None)], None) for model in models)
    return all(each.error < TOLERANCE for each in differences(*steps))


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_a_random_graph(seed):
    config = next(filter(can_judge, map(config_of, itertools.count(seed, 1000))))
    first = seed * PLANS_PER_GRAPH
    assert_match(*(plan_for(config, draw) for draw in range(first, first + PLANS_PER_GRAPH)))
