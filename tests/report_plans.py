"""A small, self-consistent plan for the tests of reports, and ways to vary it."""

import io
import json

from shardplan.cli.console import PlainConsole
from shardplan.cli.main import main
from shardplan.plan import Plan, loads

GIB = 2**30
UP, DOWN, NORM = "layers.*.mlp.up", "layers.*.mlp.down", "layers.*.norm"


def weight(role, computed, stored, residency="per_use"):
    return {
        "shape": [64] * len(computed),
        "dims_mapping": computed,
        "stored_dims_mapping": stored,
        "residency": residency,
        "role": role,
    }


def cost(compute_s, repeats=4, **others):
    zeros = ["recompute_s", "network_s", "network_bytes", "activation_bytes", "offloaded_bytes"]
    given = {"repeats": repeats, "compute_s": compute_s, "state_bytes": GIB, **others}
    return dict.fromkeys(zeros, 0) | given


def phase(kind, micro_batch, time_s, first_gib, last_gib):
    def memory(activations):
        return {"parameters": 10 * GIB, "optimizer": 20 * GIB, "activations": activations * GIB}

    return {
        "name": "optimizer" if kind == "optimizer" else "layers.*",
        "kind": kind,
        "micro_batch": micro_batch,
        "segments": 1 if kind == "optimizer" else 4,
        "time_s": time_s,
        "compute_s": 0.9 * time_s,
        "network_s": 0.5 * time_s,
        "host_link_s": 0.1 * time_s * (kind != "optimizer"),
        "first_peak": memory(first_gib),
        "last_peak": memory(last_gib),
    }


def _document():
    return {
        "format_version": 1,
        "source": {"config": "../configs/a.toml"},
        "config": {
            "model": {"hf_type": "llama", "args": {"intermediate_size": 64}},
            "batch": {"global_size": 64, "seq_len": 1024},
            "cluster": {
                "device": "h100-sxm",
                "nodes": 2,
                "memory_limit": 60 * GIB,
                "bf16_flops": 1e15,
                "price_per_device_hour": 2.25,
            },
        },
        "graph": {"digest": "a", "modules": {"": "b", UP: "c", DOWN: "d", NORM: "e"}},
        "mesh": {"shape": [2, 8], "data_axes": [0]},
        "micro_batches": 4,
        "pipeline_stages": 1,
        "parameters": {
            "embed.weight": weight("vocabulary-parallel", [[1], []], [[1], []], "accumulated"),
            "layers.*.mlp.gate.weight": weight("column-parallel", [[1], []], [[1, 0], []]),
            f"{UP}.weight": weight("column-parallel", [[1], []], [[1, 0], []]),
            f"{UP}.bias": weight("column-parallel", [[1]], [[1]]),
            f"{DOWN}.weight": weight("row-parallel", [[], [1]], [[0], [1]], "held"),
            f"{NORM}.weight": weight("replicated", [[]], [[]], "accumulated"),
        },
        "ops": {
            f"{UP}:linear": {"out[0]": [0], "out[2]": [1]},
            f"{DOWN}:linear": {"out[0]": [0], "in0[2]": [1]},
            f"{NORM}:sort": {},
        },
        "schedule": {
            "recompute": ["layers.{0..2}.mlp.up:linear"],
            "offload": ["layers.{0..3}.norm:mul"],
        },
        "ops_without_rule": [],
        "estimate": {
            "cost_model": 1,
            "step_time_s": 1.0,
            "peak_memory_bytes": 50 * GIB,
            "flops": 64 * 10**14,
            "recomputed_flops": 64 * 10**13,
            "offloaded_bytes": 2 * GIB,
            "host_memory_bytes": GIB,
            "network_bytes": 8 * GIB,
            "time": {"compute_s": 0.7, "recompute_s": 0.1, "network_s": 0.16, "optimizer_s": 0.04},
            "memory": {"parameters": 10 * GIB, "optimizer": 20 * GIB, "activations": 20 * GIB},
            "collectives": [
                {"kind": "all_reduce", "axes": [1], "count": 32, "bytes": 6 * GIB, "time_s": 0.2},
                {"kind": "all_gather", "axes": [0], "count": 64, "bytes": 2 * GIB, "time_s": 0.1},
            ],
            "modules": {
                "embed": cost(0.05, repeats=1),
                UP: cost(0.3, recompute_s=0.1, network_s=0.1, network_bytes=2 * GIB),
                DOWN: cost(
                    0.3, network_s=0.2, network_bytes=6 * GIB, collectives=["all_reduce[1] x32"]
                ),
                NORM: cost(0.05, activation_bytes=GIB, offloaded_bytes=2 * GIB),
            },
            "timeline": [
                *(
                    step
                    for micro_batch in ("first", "middle", "last")
                    for step in (
                        phase("forward", micro_batch, 0.08, 5, 20),
                        phase("backward", micro_batch, 0.16, 20, 5),
                    )
                ),
                phase("optimizer", "last", 0.04, 0, 0),
            ],
        },
        "solver": {"status": "effort_limit", "gap": 0.012},
        "baselines": [
            recipe("DDP", 0.9, 200, fits=False),
            recipe("FSDP", 1.5, 40, fits=True),
            recipe("FSDP + TP", 1.25, 55, fits=True),
        ],
        "alternatives": {
            f"{UP}:linear": [
                {"split": {"out[0]": [0, 1]}, "extra_time_s": 0.25, "extra_memory_bytes": -GIB},
                {"split": {"out[0]": [0]}, "extra_time_s": -0.01, "extra_memory_bytes": 11 * GIB},
            ]
        },
    }


def recipe(name, step_time_s, gib, fits):
    return {
        "name": name,
        "settings": "full recomputation",
        "step_time_s": step_time_s,
        "peak_memory_bytes": gib * GIB,
        "fits": fits,
    }


def make_plan(edits=None, rename=None) -> Plan:
    """`edits` maps a path, with `/` between its keys, to a new value, or to None to remove it."""
    document = _document()
    for path, value in (edits or {}).items():
        *parents, last = path.split("/")
        table = document
        for key in parents:
            table = table[key]
        if value is None:
            del table[last]
        else:
            table[last] = value
    text = json.dumps(document)
    for old, new in (rename or {}).items():
        text = text.replace(old, json.dumps(new)[1:-1])
    return loads(text)


def screen(renderable, width=100) -> str:
    console = PlainConsole(file=io.StringIO(), width=width)
    console.print(renderable)
    return console.file.getvalue()


def words(text: str) -> str:
    """`text` without its line breaks and padding."""
    return " ".join(text.split())


def runner(capsys):
    """A function that runs the command in this process, and gives its status, stdout and stderr."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
