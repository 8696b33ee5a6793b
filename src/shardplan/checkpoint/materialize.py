"""Gives each rank its shards of a model's parameters, as DTensors, and whole buffers."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import Placement, Replicate, Shard

from shardplan.checkpoint import provenance
from shardplan.checkpoint.downloads import local_weights
from shardplan.checkpoint.initialize import Initializer, tensors_hidden
from shardplan.checkpoint.lazy import part_shape, whole_part
from shardplan.checkpoint.pretrained import Pretrained
from shardplan.compat.storage import as_bytes
from shardplan.errors import InputError
from shardplan.hf.adapters import check_meta_adapters
from shardplan.hf.fp32_tensors import pinned_to_fp32
from shardplan.hf.meta_models import forget_loaded_values, loaded_value
from shardplan.program.weight_formats import WeightFormat
from shardplan.runtime.distributed.agreement import first_disagreement, gathered, together
from shardplan.runtime.distributed.ranks import Ranks
from shardplan.runtime.optim.clipping import clip_across_stages
from shardplan.runtime.optim.optimizers import note_replacement
from shardplan.runtime.tensors.nf4 import Nf4Shard
from shardplan.runtime.tensors.sharded_tensor import sharded_parameter
from shardplan.runtime.tensors.shards import note_tied_weights
from shardplan.runtime.tensors.state_dicts import guard_state_dicts
from shardplan.sharding.layout import Axes
from shardplan.trace.fake_weights import stored_dtype

Stored = Mapping[str, tuple[Axes, ...]]
Places = list[tuple[nn.Module, str]]


class Absent:
    """The parameters that other pipeline stages hold. Here their attributes are None."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._fakes: list[tuple[Places, nn.Parameter]] = []

    def remove(self, names: Collection[str], places: Places) -> None:
        original = getattr(*places[0])
        fake = nn.Parameter(torch.empty_like(original, device="meta"), original.requires_grad)
        self.names.update(names)
        self._fakes.append((places, fake))
        note_replacement(original)
        _assign(places, None)

    @contextmanager
    def on_meta(self) -> Iterator[None]:
        for places, fake in self._fakes:
            _assign(places, fake)
        try:
            yield
        finally:
            for places, _ in self._fakes:
                _assign(places, None)


def _assign(places: Places, value: Tensor | None) -> None:
    for module, attribute in places:
        setattr(module, attribute, value)


@dataclass
class _Entry:
    """A parameter or a buffer."""

    original: Tensor
    dtype: torch.dtype
    part: tuple[slice, ...]
    is_absent: bool
    is_nf4: bool
    names: list[str] = field(default_factory=list)
    places: Places = field(default_factory=list)

    @property
    def loaded(self) -> Tensor | None:
        """What was loaded into it on the meta device, as from a saved adapter."""
        values = (loaded_value(*place) for place in self.places)
        return next((value for value in values if value is not None), None)

    def own_part(self, whole: Tensor) -> Tensor:
        if self.is_nf4 and not self.is_absent:
            return Nf4Shard.of(whole.to(self.dtype), self.part)
        return whole[self.part].to(self.dtype, copy=True, memory_format=torch.contiguous_format)


def materialize(
    model: nn.Module,
    stored: Stored,
    ranks: Ranks,
    precision: str,
    frozen: Mapping[str, WeightFormat],
    weights: str | None = None,
    fresh: Collection[str] = (),
) -> Absent:
    """A tensor comes from a saved adapter, or else from `weights`, or else from rank 0, or else,
    where rank 0 has it on the meta device, from the model's own initialisation. A parameter not in
    `stored` is removed."""
    entries = _entries(model, stored, ranks, precision, frozen)
    facts = {name: f"{e.original.dtype} {list(e.original.shape)}" for name, e in entries.items()}
    facts |= {"weights=": "given" if weights else "not given", "fresh=": str(sorted(fresh))}
    if difference := first_disagreement(ranks, facts):
        raise InputError(f"The ranks hold different models: {difference}. Build them alike.")
    loaded = {name for name, entry in entries.items() if entry.loaded is not None}
    metas = {name for name, entry in entries.items() if entry.original.is_meta} - loaded
    seed = int(torch.randint(2**62, (), device="cpu")) if metas else 0
    loaded, metas, seed = gathered(ranks, (loaded, metas, seed))[0]
    location = local_weights(weights, ranks) if weights else None
    with together(ranks):
        if dist.get_rank() == 0:
            _check_loaded(entries)
            check_meta_adapters(model)
        pretrained = Pretrained(model, weights, fresh, location, loaded) if weights else None
        values = _own_values(model, entries, metas, pretrained, seed, ranks)
        provenance.adopt_source(model, _folder_of(location))
    absent = Absent()
    while entries:
        # An entry goes as soon as it is done, and its whole tensor with it.
        name = next(iter(entries))
        entry = entries.pop(name)
        if name not in values:
            values[name] = entry.own_part(_from_first_rank(entry, ranks))
        if entry.is_absent:
            absent.remove(entry.names, entry.places)
        elif isinstance(entry.original, nn.Parameter):
            replace_parameter(entry.places, values[name], stored[name], ranks)
        elif entry.original.is_meta:
            _assign(entry.places, values[name])
        else:
            entry.original.data = values[name]
    forget_loaded_values(model)
    guard_state_dicts(model, absent.names, ranks)
    if ranks.pipeline_degree > 1:
        clip_across_stages(model)
        note_tied_weights(model, ranks)
    return absent


def _entries(
    model: nn.Module,
    stored: Stored,
    ranks: Ranks,
    precision: str,
    frozen: Mapping[str, WeightFormat],
) -> dict[str, _Entry]:
    entries: dict[int, _Entry] = {}
    pinned = pinned_to_fp32(model, precision)
    parameters = model.named_parameters(remove_duplicate=False)
    for name, tensor in (*parameters, *model.named_buffers(remove_duplicate=False)):
        if id(tensor) not in entries:
            is_parameter = isinstance(tensor, nn.Parameter)
            is_absent = is_parameter and name not in stored
            part = shard_slices(tensor.shape, stored.get(name, ((),) * tensor.dim()), ranks)
            part = (slice(0, 0),) * len(part) if is_absent else part
            if name in pinned:
                dtype = stored_dtype(tensor.dtype, "fp32")
            elif name in frozen:
                dtype = getattr(torch, frozen[name].dtype)
            elif is_parameter:
                dtype = stored_dtype(tensor.dtype, precision)
            else:
                dtype = tensor.dtype
            is_nf4 = name in frozen and frozen[name].is_nf4
            entries[id(tensor)] = _Entry(tensor, dtype, part, is_absent, is_nf4)
        path, _, attribute = name.rpartition(".")
        entries[id(tensor)].names.append(name)
        entries[id(tensor)].places.append((model.get_submodule(path), attribute))
    return {entry.names[0]: entry for entry in entries.values()}


def _check_loaded(entries: dict[str, _Entry]) -> None:
    for name, entry in entries.items():
        if entry.loaded is not None and entry.loaded.shape != entry.original.shape:
            raise InputError(
                f"{name} has shape {list(entry.loaded.shape)} as it was loaded and "
                f"{list(entry.original.shape)} in the model. Resize the model first, and load "
                "into it after."
            )


def _folder_of(location: Path | None) -> Path | None:
    return location.parent if location and location.is_file() else location


def _own_values(
    model: nn.Module,
    entries: dict[str, _Entry],
    metas: set[str],
    pretrained: Pretrained | None,
    seed: int,
    ranks: Ranks,
) -> dict[str, Tensor]:
    """The shards that this rank reads or initialises by itself."""
    if pretrained is None:
        return _initialized(model, {n: e for n, e in entries.items() if n in metas}, seed, ranks)
    pretrained.check([entry.names for entry in entries.values()])
    found = {name: entry for name, entry in entries.items() if pretrained.has(entry.names)}
    unset = {name: entry for name, entry in entries.items() if name in metas and name not in found}
    for name, entry in found.items():
        if pretrained.has_only_part(entry.names, entry.original.shape):
            unset[name] = entry
    values = _initialized(model, unset, seed, ranks)
    for name, entry in found.items():
        if entry.is_nf4 and not entry.is_absent:
            whole = torch.empty(entry.original.shape, dtype=entry.dtype, device=ranks.device)
            pretrained.read_into(whole, entry.names, whole.shape, whole_part(whole.shape))
            values[name] = entry.own_part(whole)
            continue
        if name not in values:
            shape = part_shape(entry.part)
            values[name] = torch.empty(shape, dtype=entry.dtype, device=ranks.device)
        if not entry.is_absent:
            pretrained.read_into(values[name], entry.names, entry.original.shape, entry.part)
    return values


def _initialized(
    model: nn.Module, entries: dict[str, _Entry], seed: int, ranks: Ranks
) -> dict[str, Tensor]:
    if not entries:
        return {}
    initializer = Initializer(model, seed, ranks.device)
    with tensors_hidden(model):
        # Values are drawn in fp32, so that the precision changes them only by rounding.
        return {
            name: torch.empty(0)
            if entry.is_absent
            else entry.own_part(initializer.make(name, stored_dtype(entry.original.dtype, "fp32")))
            for name, entry in entries.items()
        }


def shard_slices(shape: torch.Size, stored: tuple[Axes, ...], ranks: Ranks) -> tuple[slice, ...]:
    bounds = (ranks.position.bounds(size, axes) for size, axes in zip(shape, stored, strict=True))
    return tuple(slice(start, start + length) for start, length in bounds)


def owners(model: nn.Module) -> dict[str, Places]:
    """Per parameter, every attribute that holds it. A tied one has several."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    places: dict[str, Places] = {name: [] for name in names.values()}
    for module in model.modules():
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places[names[id(parameter)]].append((module, attribute))
    return places


def replace_parameter(
    places: Places, shard: Tensor, stored: tuple[Axes, ...], ranks: Ranks
) -> None:
    parameter = getattr(*places[0])
    placements: list[Placement] = [Replicate()] * len(ranks.mesh)
    for dim, axes in enumerate(stored):
        for axis in axes:
            placements[axis] = Shard(dim)
    replacement = sharded_parameter(shard, parameter, placements, ranks)
    vars(replacement).update(vars(parameter))
    _assign(places, replacement)
    note_replacement(parameter)


def _from_first_rank(entry: _Entry, ranks: Ranks) -> Tensor:
    tensor = entry.original if entry.loaded is None else entry.loaded
    tensor = tensor.detach().to(entry.dtype)
    if tensor.is_meta:
        tensor = torch.empty_like(tensor, device=ranks.device)
    tensor = tensor.to(ranks.device).contiguous()
    if ranks.world_size > 1 and tensor.numel():
        dist.broadcast(as_bytes(tensor), src=0)
    return tensor
