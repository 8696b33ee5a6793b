"""How `from_pretrained` finds a model's tensors among those that were saved."""

import copy
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from shardplan.hf.pretrained_models import is_pretrained_model


@dataclass(eq=False)
class Conversion:
    """Saved tensors that transformers joins or splits on loading, such as a layer's experts."""

    converter: Any
    model: Any
    first_name: str
    patterns: dict[str, str] = field(default_factory=dict)
    """For each saved tensor that it reads, the converter's pattern that matched."""

    def run(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, tensor in tensors.items():
            converter.add_tensor(self.first_name, key, self.patterns[key], tensor)
        made = converter.convert(self.first_name, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def by_model_name(
    saved: Iterable[str], model: Any, wanted: dict[str, bool]
) -> dict[str, str | Conversion]:
    """For each of the model's names, the saved name, or the conversion that makes the tensor."""
    if not is_pretrained_model(model):
        return {name: name for name in saved}
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    found: dict[str, str | Conversion] = {}
    prefix = model.base_model_prefix
    for key in sorted(saved, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted:
            name, pattern = loading.rename_source_key(key, [], [], prefix, wanted)
        if pattern is None:
            found[name] = key
            continue
        converter = next(each for each in converters if pattern in each.source_patterns)
        conversion = found.get(name)
        if not isinstance(conversion, Conversion):
            conversion = Conversion(converter, model, name)
        conversion.patterns[key] = pattern
        for target in converter.target_patterns:
            found[name.replace(converter.target_patterns[0], target)] = conversion
    # Saving undoes only the conversions that loading needed.
    model._weight_conversions = [each for each in transforms if each.was_used()]
    return found


def is_ignored(model: Any, kind: Literal["missing", "unexpected"], name: str) -> bool:
    patterns = [*(getattr(model, f"_keys_to_ignore_on_load_{kind}", None) or ())]
    if kind == "unexpected":
        patterns.append(r"\.(inv_freq|position_ids)$")  # Older releases saved these buffers.
    return any(re.search(pattern, name) for pattern in patterns)
