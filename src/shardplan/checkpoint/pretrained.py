"""Finds a model's tensors among pretrained weights, under the names that they were saved with."""

import warnings
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardplan.checkpoint import rearranging
from shardplan.checkpoint.lazy import InMemory, LazyTensor, Part, with_span
from shardplan.checkpoint.tensor_files import find_tensors
from shardplan.errors import InputError
from shardplan.hf.adapters import adapter_of, base_of, plain_name
from shardplan.hf.meta_models import resizing_of
from shardplan.hf.saved_names import Conversion, by_model_name, is_ignored

_ROWS_AT_ONCE = 1024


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
        self._stored = find_tensors(location or Path(weights), weights)
        self._found = by_model_name(self._stored, self._base, self._wanted)
        self._recipes: dict[Conversion, dict[str, rearranging.Recipe] | None] = {}

    def check(self, aliases: Collection[Sequence[str]]) -> None:
        """`aliases` has, for each tensor of the model, all of its names."""
        for pattern in self._fresh:
            if not any(self._is_fresh(names, [pattern]) for names in aliases):
                raise InputError(f"fresh: {pattern!r} matches no tensor of the model.")
        missing = [names[0] for names in aliases if not self.has(names) and self._needs(names)]
        unused = [
            name
            for name in self._found
            if name not in self._wanted and not is_ignored(self._base, "unexpected", name)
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
        if isinstance(found, str):
            return self._stored[found]
        sources = {name: self._stored[name] for name in found.patterns}
        if found not in self._recipes:
            self._recipes[found] = rearranging.record(found.run, sources)
        if (recipes := self._recipes[found]) is not None:
            return rearranging.Rearranged(recipes[key], sources)
        # It computes new values, so it needs all of the old ones.
        return InMemory(found.run({name: each.read() for name, each in sources.items()})[key])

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
        is_optional = name.endswith("num_batches_tracked") or is_ignored(
            self._base, "missing", name
        )
        is_new = self._is_fresh(names, self._fresh) or adapter_of(self._model, name)
        # An adapter's own copy of a module, such as a new head, stands in for the original.
        is_replaced = self._plain(name) in self._replaced
        return name in self._persistent and not (is_optional or is_new or is_replaced)


def _mean_row(source: LazyTensor, part: Part, dim: int) -> Tensor:
    """transformers draws new rows around it, with a billionth of the old rows' variance."""
    rows = part[dim].stop
    total: Any = 0
    for start in range(0, rows, _ROWS_AT_ONCE):
        chunk = source.read(with_span(part, dim, start, min(start + _ROWS_AT_ONCE, rows)))
        total = total + chunk.sum(dim, keepdim=True, dtype=torch.float64)
    return total / rows


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
