"""Plans every causal language model of transformers, and compares it with the unsharded model.

PYTHONPATH=tests python benchmarks/census/run.py [--table FILE] [TYPE ...]
"""

import argparse
import math
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import transformers
from harness import errors_of, plan_for
from page import CRASHED, MATCHES, NOT_RUN, REFUSED, WRONG, Outcome, page
from shrink import ATTEMPTS, tiny_config
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shardplan.config import Config
from shardplan.errors import ShardplanError
from shardplan.hf.config import silenced
from shardplan.jobs.compare import TOLERANCE

ROWS, LENGTH, MESH, RANDOM_PLANS = 4, 12, [2], 2
MOST_PARAMETERS = 20_000_000


def runs_in_eager_mode(config):
    """Raises whatever transformers does."""
    config.get_text_config().use_cache = False
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config)
    if skeleton.num_parameters() > MOST_PARAMETERS:
        raise ValueError("it stays too large")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
    tokens = torch.randint(4, 100, (2, LENGTH))
    # Some inconsistent numbers of heads fail only with a mask, and the tracer always makes one.
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 1]])).long()
    loss = model(input_ids=tokens, attention_mask=mask, labels=tokens).loss
    loss.backward()
    if not loss.isfinite():
        raise ValueError("its loss is not finite")


def save_tiny_config(model_type, folder):
    """Returns None, or the first attempt's error if no attempt runs."""
    errors = []
    for attempt in ATTEMPTS:
        try:
            tiny_config(model_type, attempt).save_pretrained(folder)
            runs_in_eager_mode(transformers.AutoConfig.from_pretrained(folder))
            return None
        except Exception as error:
            errors.append(error)
    return errors[0]


def examine(model_type, folder):
    if error := save_tiny_config(model_type, folder):
        return Outcome(NOT_RUN, first_sentence(error))
    config = Config.model_validate(
        {
            "model": {"hf": str(folder), "task": "causal-lm"},
            "batch": {"global_size": ROWS, "seq_len": LENGTH},
            "cluster": {"device": "cpu", "devices_per_node": math.prod(MESH)},
            "search": {"mesh": MESH},
        }
    )
    try:
        plans = [plan_for(config, seed) for seed in range(RANDOM_PLANS)]
        found = [each for errors in errors_of(*plans) for each in errors]
    except ShardplanError as error:
        return Outcome(REFUSED, str(error).partition("\n")[0])
    except Exception as error:
        traceback.print_exc()
        return Outcome(CRASHED, str(error).strip().rpartition("\n")[2])
    worst = max(found, key=lambda each: each.error)
    if not worst.error < TOLERANCE:
        return Outcome(WRONG, f"{worst.kind} of {worst.worst} is off by {worst.error:.1e}")
    return Outcome(MATCHES, ops_without_rule=tuple(plans[0].ops_without_rule))


def first_sentence(error):
    return re.split(r"(?<=\.) ", " ".join(str(error).split()))[0][:120]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--table", type=Path, help="where to write the manual's page")
    options = parser.parse_args()
    outcomes = {}
    with tempfile.TemporaryDirectory() as scratch, silenced(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for model_type in options.types:
            outcome = outcomes[model_type] = examine(model_type, Path(scratch) / model_type)
            print(model_type, outcome.status, outcome.reason, *outcome.ops_without_rule, flush=True)
    if options.table:
        options.table.write_text(page(outcomes, transformers.__version__))
    sys.exit(any(outcome.status in (WRONG, CRASHED) for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
