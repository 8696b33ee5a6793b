"""Random graphs under random plans match the unsharded model. `make fuzz` makes 1,000 draws."""

import os

import pytest
from harness import assert_match, factory_config, plan_for

PLANS_PER_GRAPH = 10
GRAPHS = int(os.environ.get("DRAWS", "30")) // PLANS_PER_GRAPH
MESHES = [(2, 2), (2,), (3,), (2,)]


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_a_random_graph(seed):
    model = {"factory": "random_graphs.py:RandomModel", "inputs": "random_graphs.py:tokens"}
    config = factory_config("", "", MESHES[seed % len(MESHES)], 12, {"seed": seed}, model=model)
    first = seed * PLANS_PER_GRAPH
    assert_match(*(plan_for(config, draw) for draw in range(first, first + PLANS_PER_GRAPH)))
