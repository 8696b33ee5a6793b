"""Random sequences of a script's habits, under random plans, never train another model in silence.

`make fuzz` makes 500 draws. `DRAWS=500 pytest -k 'plan-7]'` repeats those of one plan.
One refusal is allowed, and shown as a warning: freezing or thawing under pipeline stages.
"""

import os
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from habits import HABITS, OPTIMIZERS, Habit, Script, accumulates, shows_its_state
from harness import plan_for, sharded
from pool import on_ranks
from zoo import zoo_config

from shardplan import ShardplanError
from shardplan.config import Config
from shardplan.jobs.compare import TOLERANCE, differences

DRAWS_PER_PLAN, HABITS_PER_DRAW = 5, 6
PLANS = int(os.environ.get("DRAWS", "10")) // DRAWS_PER_PLAN
# The numbers of ranks and of pipeline stages, and each stage's mesh.
CLUSTERS = [(2, 1, [2]), (4, 2, [2]), (4, 1, [2, 2]), (2, 1, [2]), (2, 2, [1])]
CLUSTERS += [(2, 2, [1]), (2, 1, [2]), (3, 1, [3]), (2, 1, [2]), (4, 1, [2, 2])]
MODELS = [{"own model", "adapters"}, {"own model"}, {"own model"}] * 8
MODELS.insert(10, {"transformers", "adapters"})
LAST = [Habit(run, frozenset()) for run in (accumulates, shows_its_state)]


def config_for(traits, ranks, stages, mesh):
    model = {"factory": "habit_models.py:Model", "inputs": "habit_models.py:tokens"}
    if "transformers" in traits:
        model = zoo_config("llama").model.model_dump(exclude_unset=True)
        model["args"]["num_hidden_layers"] = 2
    if "adapters" in traits:
        model["transform"] = "habit_models.py:two_adapters"
    search = {"mesh": mesh, "pipeline_stages": stages, "offload_optimizer": True}
    sections = {"batch": {"global_size": 24, "seq_len": 5}, "train": {"precision": "fp32"}}
    cluster = {"device": "cpu", "devices_per_node": ranks}
    return Config.model_validate({"model": model, "cluster": cluster, "search": search, **sections})


def _difference(found, expected, stages):
    """A pipeline stage sees only its own parameters."""
    if found.keys() - expected.keys() or (stages == 1 and found.keys() != expected.keys()):
        return f"only one side has {sorted(found.keys() ^ expected.keys())}"

    def tensors(seen):
        return {key: None if seen[key] is None else _plain(seen[key]) for key in found}

    (worst,) = differences({"seen": tensors(found)}, {"seen": tensors(expected)})
    return None if worst.error < TOLERANCE else f"{worst.worst} is off by {worst.error:.1e}"


def _plain(value):
    return torch.tensor(value.tolist() if torch.is_tensor(value) else value, dtype=torch.float64)


def _draw(plan, traits, seed, folder):
    """How the draw ended, and after which habits. All ranks return the same."""
    chance = random.Random(seed)
    model, reference, source = sharded(plan)
    names, optimizer = [name for name, _ in reference.named_parameters()], chance.choice(OPTIMIZERS)
    ours, plain = (
        Script(each, model, names, source, optimizer, folder / str(seed))
        for each in (model, reference)
    )
    usable = [habit for habit in HABITS if habit.needs <= traits]
    done, may_refuse = [], False
    for habit in [*chance.choices(usable, k=HABITS_PER_DRAW), *LAST]:
        done.append(habit.run.__name__)
        may_refuse |= habit.freezes and plan.pipeline_stages > 1
        choices = chance.random()
        expected = habit.run(plain, random.Random(choices)) or {}
        try:
            found = habit.run(ours, random.Random(choices)) or {}
            outcome = False, _difference(found, expected, plan.pipeline_stages)
        except ShardplanError as error:
            outcome = True, str(error)
        except Exception as error:
            error.add_note(f"Draw {seed}: {done}")
            raise
        outcomes = [None] * dist.get_world_size()
        dist.all_gather_object(outcomes, outcome)
        if all(is_refused for is_refused, _ in outcomes):
            message = outcomes[0][1]
            is_documented = may_refuse and "frozen or unfrozen" in message
            return "refused" if is_documented else "wrongly refused", seed, done, message
        if problems := [problem for _, problem in outcomes if problem]:
            return "differed", seed, done, problems[0]
    return "matched", seed, done, None


@pytest.mark.parametrize("number", range(PLANS), ids="plan-{}".format)
def test_no_habit_differs_in_silence_and_no_ordinary_one_is_refused(number, tmp_path):
    ranks, stages, mesh = CLUSTERS[number % len(CLUSTERS)]
    traits = MODELS[number % len(MODELS)] | {"stages" if stages > 1 else "one stage"}
    plan = plan_for(config_for(traits, ranks, stages, mesh), number)
    assert plan.pipeline_stages == stages
    seeds = range(number * DRAWS_PER_PLAN, (number + 1) * DRAWS_PER_PLAN)
    draws = [on_ranks(ranks, _draw, plan, traits, seed, tmp_path)[0] for seed in seeds]
    for ending, seed, done, message in draws:
        if ending == "refused":
            warnings.warn(f"Draw {seed} was refused after {done}: {message}", stacklevel=1)
    failures = [draw for draw in draws if draw[0] not in ("matched", "refused")]
    assert not failures, "\n".join(map(str, failures))
