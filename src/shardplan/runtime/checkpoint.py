"""`shardplan.save` and `shardplan.load`. Tensors are kept by name, so any plan can load them."""

import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import checkpoint as dcp
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardplan.errors import InputError
from shardplan.runtime import checkpoint_folder as folder
from shardplan.runtime import random_state
from shardplan.runtime.agreement import first_disagreement, gathered, meet, together
from shardplan.runtime.export_layout import describe_export
from shardplan.runtime.model import ShardedModel
from shardplan.runtime.optimizers import check_optimizer
from shardplan.runtime.parking import park
from shardplan.trace.trees import tree_leaves

Optimizers = Optimizer | Sequence[Optimizer] | None


def save(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None, extra: Any = None
) -> None:
    """Write a checkpoint to a folder that all ranks share. Every rank calls this.

    A checkpoint already at `path` stays whole until the new one is complete.

    Args:
        optimizer: one optimizer, or a list of them.
        extra: anything picklable, such as the step and a scheduler's state. Rank 0's is kept.
    """
    sharded = _sharded(model)
    ranks, is_first = sharded._shardplan.ranks, dist.get_rank() == 0
    meet(ranks, "shardplan.save")
    _agree_on(sharded, path, optimizer)
    generators = gathered(ranks, (sharded.data_shard.rank, random_state.capture(ranks.device)))
    failure, name = f"Cannot save to {path}", ""
    with together(ranks), folder.explained(failure):
        if tree_leaves(extra, DTensor):
            raise InputError("extra holds a sharded tensor. Pass its full_tensor() instead.")
        tensors, others = _model_state(sharded)
        described = [
            _describe(each, index, sharded, tensors) for index, each in _numbered(optimizer)
        ]
    leads_stage = not any(ranks.position.coordinates)
    stages = [each for each in gathered(ranks, leads_stage and described) if each is not False]
    with together(ranks), folder.explained(failure):
        if is_first:
            described = [_merged(parts) for parts in zip(*stages, strict=True)]
            with sharded._shardplan.absent.on_meta():
                layout = json.dumps(describe_export(sharded))
            state = {"model": others, "optimizers": described, "random": generators, "extra": extra}
            torch.save(state, pickled := io.BytesIO())
            shards = folder.new_shards(Path(path))
            _write(shards / folder.STATE_FILE, pickled.getvalue())
            _write(shards / folder.EXPORT_FILE, layout.encode())
            name = shards.name
    shards = Path(path) / gathered(ranks, name)[0]
    with together(ranks):
        if not shards.is_dir():
            raise InputError(f"{failure}: it is not rank 0's folder. Use a shared file system.")
    with folder.explained(failure):
        writer = dcp.FileSystemWriter(shards)
        dcp.save(tensors, storage_writer=writer, process_group=ranks.host_group)
    with together(ranks), folder.explained(failure):
        if is_first:
            folder.commit(shards)


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Load a checkpoint that any plan wrote, and return its `extra`. Every rank calls this.

    It restores the random generators too. A checkpoint holds pickles: load only those you trust.
    """
    sharded = _sharded(model)
    ranks = sharded._shardplan.ranks
    meet(ranks, "shardplan.load")
    _agree_on(sharded, path, optimizer)
    data_ranks = gathered(ranks, sharded.data_shard.rank)
    with together(ranks):
        shards = folder.committed_shards(Path(path))
        with folder.explained(f"Cannot read the checkpoint {path}"):
            state = torch.load(shards / folder.STATE_FILE, "cpu", weights_only=False)
        tensors, _ = _model_state(sharded)
        with sharded._shardplan.absent.on_meta():
            _check_fit(_model_state(sharded)[0], folder.saved_tensors(shards), path)
        optimizers = _numbered(optimizer)
        if optimizers and len(optimizers) != len(state["optimizers"]):
            raise InputError(
                f"{path} holds the state of {len(state['optimizers'])} optimizers, and load was "
                f"given {len(optimizers)}. Leave them out to load the weights alone."
            )
        pending = [
            (each, _state_to_fill(each, index, state["optimizers"][index], sharded, tensors))
            for index, each in optimizers
        ]
        folder.read_alone(shards, tensors)
        for each, filled in pending:
            each.load_state_dict(filled)
        if state["model"]:
            sharded.load_state_dict(state["model"], strict=False)
        random_state.restore(state["random"], data_ranks, dist.get_rank(), ranks.device)
    return state["extra"]


def _sharded(model: nn.Module) -> ShardedModel:
    if not isinstance(model, ShardedModel):
        raise InputError("Pass the model that shardplan.apply returned, after the path.")
    return model


def _numbered(optimizer: Optimizers) -> list[tuple[int, Optimizer]]:
    several = optimizer if isinstance(optimizer, Sequence) else [optimizer] if optimizer else []
    return list(enumerate(several))


def _agree_on(model: ShardedModel, path: str | os.PathLike[str], optimizer: Optimizers) -> None:
    facts = {"the path": os.fspath(path), "the number of optimizers": len(_numbered(optimizer))}
    if difference := first_disagreement(model._shardplan.ranks, facts):
        raise InputError(f"All ranks share one checkpoint, but {difference}.")


def _model_state(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The parameters and persistent buffers, each once, and what `get_extra_state` returns."""
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    firsts: dict[int, tuple[str, Tensor]] = {}
    others = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if id(value) in own:
            firsts.setdefault(id(value), (f"model.{name}", value.detach()))
        else:
            others[name] = value
    return dict(firsts.values()), others


def _check_fit(tensors: dict[str, Tensor], saved: dict[str, Any], path: object) -> None:
    shapes = {key: list(each.size) for key, each in saved.items() if key.startswith("model.")}
    for key in {**tensors, **shapes}:
        here = list(tensors[key].shape) if key in tensors else "absent"
        if here != shapes.get(key):
            raise InputError(
                f"{path} is a checkpoint of another model: {key.removeprefix('model.')} is "
                f"{shapes.get(key, 'absent')} there and {here} here."
            )


def _named_groups(optimizer: Optimizer, model: nn.Module) -> list[dict[str, Tensor]]:
    check_optimizer(optimizer)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = [group["params"] for group in optimizer.param_groups]
    if any(id(parameter) not in names for group in groups for parameter in group):
        raise InputError(
            "The optimizer holds a parameter that is not this model's. Give that one an optimizer "
            "of its own, and pass its state in extra."
        )
    return [{names[id(parameter)]: parameter for parameter in group} for group in groups]


def _describe(
    optimizer: Optimizer, index: int, model: nn.Module, tensors: dict[str, Tensor]
) -> dict[str, Any]:
    """Add the optimizer's sharded state to `tensors`, and return the rest."""
    groups, whole, sharded = _named_groups(optimizer, model), {}, dict[str, dict[str, Any]]()
    for name, parameter in (item for group in groups for item in group.items()):
        state = optimizer.state.get(parameter, {})
        whole[name] = {key: v for key, v in state.items() if not tree_leaves(v, DTensor)}
        sharded[name] = {}
        for key in state.keys() - whole[name].keys():
            if not isinstance(state[key], DTensor) or state[key].shape != parameter.shape:
                raise InputError(f"The optimizer's {key} is not one tensor shaped like {name}.")
            layout: Any = parameter
            value = state[key].detach()
            if value.placements != layout.placements:
                value = value.redistribute(placements=layout.placements)
            tensors[f"optimizer{index}.{name}.{key}"] = value
            sharded[name][key] = value.dtype
    settings = [
        {**group, "params": list(names)}
        for group, names in zip(optimizer.param_groups, groups, strict=True)
    ]
    return {
        "kind": type(optimizer).__name__,
        "groups": settings,
        "whole": whole,
        "sharded": sharded,
    }


def _merged(stages: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One optimizer's description, from each pipeline stage's."""
    if len({(each["kind"], len(each["groups"])) for each in stages}) > 1:
        raise InputError(
            "The pipeline stages' optimizers differ in kind or in their number of parameter "
            "groups. Build the same groups on every rank, even those that stay empty."
        )
    groups = [
        {**alike[0], "params": list({name: 0 for group in alike for name in group["params"]})}
        for alike in zip(*(each["groups"] for each in stages), strict=True)
    ]
    states = {
        key: {name: state for each in stages for name, state in each[key].items()}
        for key in ("whole", "sharded")
    }
    return {"kind": stages[0]["kind"], "groups": groups, **states}


def _state_to_fill(
    optimizer: Optimizer,
    index: int,
    saved: dict[str, Any],
    model: ShardedModel,
    tensors: dict[str, Tensor],
) -> dict[str, Any]:
    """A state dict for `optimizer`, whose sharded tensors are empty and added to `tensors`."""
    groups, kind = _named_groups(optimizer, model), type(optimizer).__name__
    if kind != saved["kind"]:
        raise InputError(
            f"The checkpoint holds the state of {saved['kind']}, not of {kind}. Leave the "
            "optimizer out to load the weights alone."
        )
    absent = model._shardplan.absent.names
    if list(map(set, groups)) != [set(group["params"]) - absent for group in saved["groups"]]:
        raise InputError(
            "The optimizer's parameter groups are not the checkpoint's. Group the parameters as "
            "the saved run did, or leave the optimizer out to load the weights alone."
        )
    states = {}
    for name, parameter in (item for group in groups for item in group.items()):
        state = dict(saved["whole"][name])
        for key, dtype in saved["sharded"][name].items():
            state[key] = park(parameter, torch.empty_like(parameter.detach(), dtype=dtype))
            tensors[f"optimizer{index}.{name}.{key}"] = state[key]
        if state:
            states[name] = state
    settings = [
        {**group, "params": list(names)}
        for group, names in zip(saved["groups"], groups, strict=True)
    ]
    return {"state": states, "param_groups": settings}


def _write(path: Path, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
