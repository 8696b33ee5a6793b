"""Finds a model's tensors among pretrained weights, under the names that they were saved with."""

import copy
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.checkpoint import rearranging
from shardplan.checkpoint.lazy import InMemory, LazyTensor, Part, with_span
from shardplan.checkpoint.tensor_files import find_tensors
from shardplan.errors import InputError
from shardplan.hf import pretrained_models
from shardplan.hf.adapters import adapter_of, base_of, plain_name
from shardplan.hf.meta_models import resizing_of

_ROWS_AT_ONCE = 1024


@dataclass
class Conversion:
    """Saved tensors that transformers joins or splits on loading, such as a layer's experts."""

    converter: Any
    model: Any
    first_name: str
    sources: dict[str, LazyTensor] = field(default_factory=dict)
    patterns: dict[str, str] = field(default_factory=dict)

    def result(self, name: str) -> LazyTensor:
        if self._recipes is not None:
            return rearranging.Rearranged(self._recipes[name], self.sources)
        # It computes new values, so it needs all of the old ones.
        whole = {key: source.read() for key, source in self.sources.items()}
        return InMemory(self._convert(whole)[name])

    @cached_property
    def _recipes(self) -> dict[str, rearranging.Recipe] | None:
        return rearranging.record(self._convert, self.sources)

    def _convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, tensor in tensors.items():
            converter.add_tensor(self.first_name, key, self.patterns[key], tensor)
        made = converter.convert(self.first_name, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


class Pretrained:
    def __init__(
        self,
        model: nn.Module,
        weights: str,
        fresh: Collection[str],
        location: Path | None = None,
        loaded: Collection[str] = (),
    ) -> None:
        """`location` is where `weights` lie, if elsewhere. `loaded` names the tensors that a saved
        adapter has given their values."""
        self._model, self._weights, self._fresh, self._loaded = model, weights, fresh, loaded
        self._prefix, self._base = base_of(model)
        self._replaced = set(map(self._plain, loaded))
        self._persistent = set(model.state_dict(keep_vars=True))
        self._wanted = {self._plain(name): True for name in self._persistent}
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._resizing = resizing_of(self._base)
        stored = find_tensors(location or Path(weights), weights)
        self._found = _by_model_name(stored, self._base, self._wanted)

    def check(self, aliases: Collection[Sequence[str]]) -> None:
        """`aliases` has, for each tensor of the model, all of its names."""
        for pattern in self._fresh:
            if not any(self._is_fresh(names, [pattern]) for names in aliases):
                raise InputError(f"fresh: {pattern!r} matches no tensor of the model.")
        missing = [names[0] for names in aliases if not self.has(names) and self._needs(names)]
        unused = [
            name
            for name in self._found
            if name not in self._wanted and not self._ignores("unexpected", name)
        ]
        if missing:
            instead = f" It has {_some(unused)}, which the model lacks." if unused else ""
            raise InputError(
                f"{self._weights} has no {_some(missing)}.{instead} If these are the right "
                f"weights, name the new tensors: apply(..., fresh=[{missing[0]!r}, ...])."
            )
        if unused:
            warnings.warn(
                f"The model has no use for {_some(unused)} of {self._weights}.", stacklevel=1
            )

    def has(self, names: Sequence[str]) -> bool:
        is_new = self._is_fresh(names, self._fresh) or names[0] in self._loaded
        return bool(self._keys(names)) and not is_new

    def has_only_part(self, names: Sequence[str], shape: torch.Size) -> bool:
        """Whether the tensor has rows for added tokens, which `read_into` leaves as they are."""
        if self._resizing is None or self._starts_from_mean(names):
            return False
        has_grown = self._resizing.rows > self._resizing.kept_rows
        return (
            has_grown and self._resized_dim(self._source(self._keys(names)[0]), shape) is not None
        )

    def read_into(
        self, target: Tensor, names: Sequence[str], shape: torch.Size, part: Part
    ) -> None:
        first, *tied = self._keys(names)
        from_mean = self._starts_from_mean(names)
        self._read(target, first, shape, part, from_mean)
        for key in tied:
            other = target.clone()
            self._read(other, key, shape, part, from_mean)
            if not torch.equal(target, other):
                raise InputError(
                    f"The model ties {key} to {first}, but they differ in {self._weights}. Build "
                    "the model untied (tie_word_embeddings=False)."
                )

    def _read(
        self, target: Tensor, key: str, shape: torch.Size, part: Part, from_mean: bool
    ) -> None:
        source = self._source(key)
        if target.is_floating_point() and not source.dtype.is_floating_point:
            raise InputError(f"{self._weights} holds {key} as integers. Use unquantised weights.")
        if source.shape == tuple(shape):
            source.read_into(target, part)
            return
        dim = self._resized_dim(source, shape)
        if dim is None or self._resizing is None:
            raise InputError(
                f"{key} has shape {list(source.shape)} in {self._weights} and {list(shape)} in the "
                "model. Build the model from the weights' config, and add tokens with "
                f"resize_token_embeddings; or, to discard this tensor, pass fresh=[{key!r}]."
            )
        start, kept = part[dim].start, self._resizing.kept_rows
        count = min(max(kept - start, 0), target.shape[dim])
        old, new = target.split([count, target.shape[dim] - count], dim)
        source.read_into(old, with_span(part, dim, start, start + count))
        if from_mean and new.numel():
            new.copy_(_mean_row(source, with_span(part, dim, 0, kept), dim))

    def _source(self, key: str) -> LazyTensor:
        found = self._found[key]
        return found.result(key) if isinstance(found, Conversion) else found

    def _resized_dim(self, source: LazyTensor, shape: torch.Size) -> int | None:
        """The dim that runs over the tokens, if resizing them is all that changed the shape."""
        if self._resizing is None or len(source.shape) != len(shape):
            return None
        sizes = list(zip(source.shape, shape, strict=True))
        changes = [(before, after) for before, after in sizes if before != after]
        if changes == [(self._resizing.original_rows, self._resizing.rows)]:
            return sizes.index(changes[0])
        return None

    def _starts_from_mean(self, names: Sequence[str]) -> bool:
        """transformers pads buffers with zeros, and so the bias of a head that is tied."""
        parameter = self._parameters.get(names[0])
        if self._resizing is None or not self._resizing.from_mean or parameter is None:
            return False
        embeddings, head = self._base.get_input_embeddings(), self._base.get_output_embeddings()
        return parameter.dim() > 1 or getattr(head, "weight", None) is not embeddings.weight

    def _plain(self, name: str) -> str:
        return plain_name(name, self._prefix)

    def _keys(self, names: Sequence[str]) -> list[str]:
        plain = dict.fromkeys(self._plain(name) for name in names if name in self._persistent)
        return [name for name in plain if name in self._found]

    def _is_fresh(self, names: Sequence[str], patterns: Collection[str]) -> bool:
        spellings = [*names, *map(self._plain, names)]
        return any(fnmatchcase(name, pattern) for name in spellings for pattern in patterns)

    def _needs(self, names: Sequence[str]) -> bool:
        name = names[0]
        is_optional = name.endswith("num_batches_tracked") or self._ignores("missing", name)
        is_new = self._is_fresh(names, self._fresh) or adapter_of(self._model, name)
        # An adapter's own copy of a module, such as a new head, stands in for the original.
        is_replaced = self._plain(name) in self._replaced
        return name in self._persistent and not (is_optional or is_new or is_replaced)

    def _ignores(self, kind: str, name: str) -> bool:
        patterns = [*(getattr(self._base, f"_keys_to_ignore_on_load_{kind}", None) or ())]
        # Older releases of transformers saved these buffers.
        patterns += [r"\.(inv_freq|position_ids)$"] if kind == "unexpected" else []
        return any(re.search(pattern, name) for pattern in patterns)


def _mean_row(source: LazyTensor, part: Part, dim: int) -> Tensor:
    """transformers draws new rows around it, with a billionth of the old rows' variance."""
    rows = part[dim].stop
    total: Any = 0
    for start in range(0, rows, _ROWS_AT_ONCE):
        chunk = source.read(with_span(part, dim, start, min(start + _ROWS_AT_ONCE, rows)))
        total = total + chunk.sum(dim, keepdim=True, dtype=torch.float64)
    return total / rows


def _by_model_name(
    stored: Mapping[str, LazyTensor], model: Any, wanted: dict[str, bool]
) -> dict[str, LazyTensor | Conversion]:
    if not pretrained_models.is_pretrained_model(model):
        return dict(stored)
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    found: dict[str, LazyTensor | Conversion] = {}
    prefix = model.base_model_prefix
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted:
            name, pattern = loading.rename_source_key(key, [], [], prefix, wanted)
        if pattern is None:
            found[name] = stored[key]
            continue
        converter = next(each for each in converters if pattern in each.source_patterns)
        conversion = found.get(name)
        if not isinstance(conversion, Conversion):
            conversion = Conversion(converter, model, name)
        conversion.sources[key], conversion.patterns[key] = stored[key], pattern
        for target in converter.target_patterns:
            found[name.replace(converter.target_patterns[0], target)] = conversion
    pretrained_models.remember_conversions(model, transforms)
    return found


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
