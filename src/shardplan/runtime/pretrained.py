"""Finds a model's tensors among pretrained weights, under the names that they were saved with."""

import copy
import re
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.errors import InputError
from shardplan.runtime.adapters import adapter_of, base_of, plain_name
from shardplan.runtime.tensor_files import StoredTensor, find_tensors


@dataclass
class Conversion:
    """Saved tensors that transformers joins or splits on loading, such as a layer's experts."""

    converter: Any
    model: Any
    first_name: str
    sources: list[tuple[str, str, StoredTensor]] = field(default_factory=list)

    def result(self, name: str) -> Tensor:
        converter = copy.deepcopy(self.converter)
        for key, pattern, stored in self.sources:
            converter.add_tensor(self.first_name, key, pattern, stored.read)
        made = converter.convert(self.first_name, model=self.model, config=self.model.config)[name]
        return made[0] if isinstance(made, list) else made


class Pretrained:
    def __init__(self, model: nn.Module, weights: str, fresh: Collection[str]) -> None:
        self._model, self._weights, self._fresh = model, weights, fresh
        self._prefix, self._base = base_of(model)
        self._persistent = set(model.state_dict(keep_vars=True))
        self._wanted = {self._plain(name): True for name in self._persistent}
        self._found = _by_model_name(find_tensors(weights), self._base, self._wanted)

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
        return bool(self._keys(names)) and not self._is_fresh(names, self._fresh)

    def read_into(
        self, target: Tensor, names: Sequence[str], shape: torch.Size, part: tuple[slice, ...]
    ) -> None:
        first, *tied = self._keys(names)
        self._read(target, first, shape, part)
        for key in tied:
            other = torch.empty_like(target)
            self._read(other, key, shape, part)
            if not torch.equal(target, other):
                raise InputError(
                    f"The model ties {key} to {first}, but they differ in {self._weights}. Build "
                    "the model untied (tie_word_embeddings=False)."
                )

    def _read(self, target: Tensor, key: str, shape: torch.Size, part: tuple[slice, ...]) -> None:
        found = self._found[key]
        source = found.result(key) if isinstance(found, Conversion) else found
        if tuple(source.shape) != tuple(shape):
            raise InputError(
                f"{key} has shape {list(source.shape)} in {self._weights} and {list(shape)} in the "
                f"model. Build the model from the weights' config, or pass fresh=[{key!r}]."
            )
        if target.is_floating_point() and not source.dtype.is_floating_point:
            raise InputError(f"{self._weights} holds {key} as integers. Use unquantised weights.")
        if isinstance(source, Tensor):
            target.copy_(source[part])
        else:
            source.read_into(target, part)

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
        return name in self._persistent and not is_optional and not is_new

    def _ignores(self, kind: str, name: str) -> bool:
        patterns = [*(getattr(self._base, f"_keys_to_ignore_on_load_{kind}", None) or ())]
        # Older releases of transformers saved these buffers.
        patterns += [r"\.(inv_freq|position_ids)$"] if kind == "unexpected" else []
        return any(re.search(pattern, name) for pattern in patterns)


def _by_model_name(
    stored: Mapping[str, StoredTensor], model: Any, wanted: dict[str, bool]
) -> dict[str, StoredTensor | Conversion]:
    transformers = sys.modules.get("transformers")
    if not transformers or not isinstance(model, transformers.PreTrainedModel):
        return dict(stored)
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    found: dict[str, StoredTensor | Conversion] = {}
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
        conversion.sources.append((key, pattern, stored[key]))
        for target in converter.target_patterns:
            found[name.replace(converter.target_patterns[0], target)] = conversion
    return found


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
