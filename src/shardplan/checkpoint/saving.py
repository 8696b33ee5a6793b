"""`shardplan.save` and `shardplan.load`. Tensors are kept by name, so any plan can load them."""

import io
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardplan.checkpoint import folder, optimizer_state, provenance, random_state
from shardplan.checkpoint.background import BackgroundSave, wait_for_saves
from shardplan.checkpoint.export_layout import describe_export
from shardplan.checkpoint.writer import CheckpointWriter, gathered_on_first
from shardplan.compat.dtensor import spec_of
from shardplan.compat.torch_private import shard_of
from shardplan.errors import InputError, is_lost_rank
from shardplan.hf.adapters import is_frozen_base
from shardplan.runtime.distributed.agreement import first_disagreement, gathered, meet, together
from shardplan.runtime.model import ShardedModel
from shardplan.runtime.tensors.nf4 import Nf4Shard
from shardplan.runtime.tensors.sharded_tensor import ShardedTensor, is_split
from shardplan.runtime.tensors.shards import own_slices
from shardplan.trace.trees import tree_leaves

Optimizers = Optimizer | Sequence[Optimizer] | None


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    keep: int | None = None,
    background: bool = False,
    tokenizer: Any = None,
    frozen: bool = True,
) -> BackgroundSave | None:
    """Write a checkpoint to a folder that all ranks share. Every rank calls this.

    A checkpoint already at `path` stays whole until the new one is complete.

    Args:
        optimizer: one optimizer, or a list of them.
        extra: anything picklable, such as the step and a scheduler's state. Rank 0's is kept.
        keep: how many saves the folder keeps, this one included. By default it keeps as many as it
            was last told to, and at first one.
        background: return as soon as the state is copied to host memory, and write it in a thread.
        tokenizer: the one to export, if it is not the one that the pretrained model came with.
        frozen: whether to write the frozen weights too. A checkpoint without them loads into a
            model that has them already, and exports as an adapter alone.

    Returns:
        For a save in the background, an object with `wait()` and `done()`.
    """
    sharded, failure = _sharded(model), f"Cannot save to {path}"
    ranks = sharded._shardplan.ranks
    meet(ranks, "shardplan.save")
    with _lost_rank_named(f"{failure}: a rank was lost. What was saved before is still whole."):
        _agree_on(sharded, path, optimizer, background=bool(background), frozen=bool(frozen))
        with together(ranks), folder.explained(failure):
            wait_for_saves()
            if keep is not None and (not isinstance(keep, int) or keep < 1):
                raise InputError(f"keep={keep!r}: give the number of saves to keep, 1 or more.")
            if any(map(_needs_other_ranks, tree_leaves(extra, DTensor).values())):
                raise InputError("extra holds a sharded tensor. Pass its full_tensor() instead.")
            tensors, others = _model_state(sharded, frozen)
            described = [
                optimizer_state.describe(each, index, sharded, tensors)
                for index, each in _numbered(optimizer)
            ]
        state = {"model": others, "extra": extra, **_gathered_state(sharded, described)}
        state["has_frozen"] = bool(frozen)
        files = {}
        with together(ranks), folder.explained(failure):
            if dist.get_rank() == 0:
                files = _small_files(sharded, state, tokenizer)
        writer = CheckpointWriter(ranks, Path(path), tensors, files, keep)
        if background:
            return writer.write_in_background()
        writer.write()
        return None


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Load a checkpoint that any plan wrote, and return its `extra`. Every rank calls this.

    It restores the random generators too. A checkpoint holds pickles: load only those you trust.
    One that is damaged or does not fit is refused before anything is overwritten.
    """
    sharded, rank = _sharded(model), dist.get_rank()
    ranks = sharded._shardplan.ranks
    meet(ranks, "shardplan.load")
    with _lost_rank_named(f"Cannot load {path}: a rank was lost."):
        _agree_on(sharded, path, optimizer)
        data_ranks = gathered(ranks, sharded.data_shard.rank)
        with together(ranks):
            wait_for_saves()
            shards = folder.committed_shards(Path(path))
            folder.verify(shards, rank, ranks.world_size)
        with together(ranks), folder.explained(f"Cannot read the checkpoint {path}"):
            state = torch.load(shards / folder.STATE_FILE, "cpu", weights_only=False)
            stored = folder.saved_tensors(shards)
            has_frozen = state.get("has_frozen", True)
            with sharded._shardplan.absent.on_meta():
                _check_fit(_model_state(sharded, has_frozen)[0], stored, path)
            pending = _pending_states(sharded, optimizer, state["optimizers"], path)
        with together(ranks):
            tensors, _ = _model_state(sharded, has_frozen)
            for key in [k for k, tensor in tensors.items() if _is_nf4(tensor)]:
                _read_nf4(shards, key, tensors.pop(key))
            for each in pending:
                tensors |= each.tensors_to_fill(stored)
            folder.read_alone(shards, tensors)
            for each in pending:
                each.load()
            if state["model"]:
                sharded.load_state_dict(state["model"], strict=False)
            provenance.adopt_checkpoint(sharded, shards)
            random_state.restore(state["random"], data_ranks, rank, ranks.device)
    folder.note_resumed(shards)
    return state["extra"]


def has_optimizer_state(path: Path) -> bool:
    with folder.explained(f"Cannot read the checkpoint {path}"):
        file = folder.committed_shards(path) / folder.STATE_FILE
        return bool(torch.load(file, "cpu", weights_only=False)["optimizers"])


@contextmanager
def _lost_rank_named(message: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_lost_rank(error):
            raise InputError(message) from error
        raise


def _sharded(model: nn.Module) -> ShardedModel:
    if not isinstance(model, ShardedModel):
        raise InputError("Pass the model that shardplan.apply returned, after the path.")
    return model


def _needs_other_ranks(tensor: DTensor) -> bool:
    """A statistic such as `p.norm()` is the same on all ranks, and pickles as a plain tensor."""
    return not isinstance(tensor, ShardedTensor) or is_split(tensor)


def _numbered(optimizer: Optimizers) -> list[tuple[int, Optimizer]]:
    several = optimizer if isinstance(optimizer, Sequence) else [optimizer] if optimizer else []
    return list(enumerate(several))


def _agree_on(
    model: ShardedModel, path: str | os.PathLike[str], optimizer: Optimizers, **options: object
) -> None:
    facts = {"the path": os.fspath(path), "the number of optimizers": len(_numbered(optimizer))}
    if difference := first_disagreement(model._shardplan.ranks, facts | options):
        raise InputError(f"All ranks share one checkpoint, but {difference}.")


def _model_state(model: nn.Module, with_frozen: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The parameters and persistent buffers, each once, and what `get_extra_state` returns."""
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    firsts: dict[int, tuple[str, Tensor]] = {}
    others = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if id(value) not in own:
            others[name] = value
        elif with_frozen or not is_frozen_base(model, name, value):
            firsts.setdefault(id(value), (f"model.{name}", value.detach()))
    return dict(firsts.values()), others


def _is_nf4(tensor: Tensor) -> bool:
    return isinstance(tensor, ShardedTensor) and isinstance(shard_of(tensor), Nf4Shard)


def _read_nf4(shards: Path, key: str, weight: Any) -> None:
    """A checkpoint holds its dequantised values. It is read whole, as a shard may cut a block."""
    whole = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
    folder.read_alone(shards, {key: whole})
    shard: Any = shard_of(weight)
    shard.take_values_of(Nf4Shard.of(whole, own_slices(spec_of(weight))))


def _gathered_state(
    model: ShardedModel, described: list[optimizer_state.Description]
) -> dict[str, Any]:
    """On rank 0, every rank's generators, and the optimizers of all pipeline stages."""
    ranks = model._shardplan.ranks
    generators = gathered_on_first(
        ranks, (model.data_shard.rank, random_state.capture(ranks.device))
    )
    leads_stage = not any(ranks.position.coordinates)
    offered = gathered_on_first(ranks, described if leads_stage else None)
    with together(ranks):
        stages = [each for each in offered if each is not None]
        optimizers = [optimizer_state.merged(parts) for parts in zip(*stages, strict=True)]
    return {"random": generators, "optimizers": optimizers}


def _small_files(model: ShardedModel, state: dict[str, Any], tokenizer: Any) -> dict[str, bytes]:
    torch.save(state, pickled := io.BytesIO())
    with model._shardplan.absent.on_meta():
        folders = describe_export(model)
        saved = _model_state(model, state["has_frozen"])[0]
    layout = json.dumps(
        {
            path: each
            for path, each in folders.items()
            if all(f"model.{name}" in saved for name in each["tensors"].values())
        }
    )
    return {
        folder.STATE_FILE: pickled.getvalue(),
        folder.EXPORT_FILE: layout.encode(),
        **provenance.tokenizer_of(model, tokenizer).checkpoint_files(),
    }


def _check_fit(tensors: dict[str, Tensor], saved: dict[str, Any], path: object) -> None:
    shapes = {key: list(each.size) for key, each in saved.items() if key.startswith("model.")}
    for key in {**tensors, **shapes}:
        here = list(tensors[key].shape) if key in tensors else "absent"
        if here != shapes.get(key):
            raise InputError(
                f"{path} is a checkpoint of another model: {key.removeprefix('model.')} is "
                f"{shapes.get(key, 'absent')} there and {here} here."
            )


def _pending_states(
    model: ShardedModel, optimizer: Optimizers, saved: list[Any], path: object
) -> list[optimizer_state.PendingState]:
    optimizers = _numbered(optimizer)
    if optimizers and len(optimizers) != len(saved):
        raise InputError(
            f"{path} holds the state of {len(saved)} optimizers, and load was given "
            f"{len(optimizers)}. Leave them out to load the weights alone."
        )
    return [optimizer_state.PendingState(each, i, saved[i], model) for i, each in optimizers]
