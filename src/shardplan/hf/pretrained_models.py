"""What `from_pretrained` leaves on a model of transformers, and `save_pretrained` reads from it."""

import copy
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

BALANCING_LOSS = "aux_loss"
"""The field in which a mixture of experts returns it."""


def is_pretrained_model(model: object) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def shifts_labels(model: Any) -> bool:
    """Whether its loss predicts each label from the position before, and so never the first."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    is_decoder = is_pretrained_model(model) and not model.config.is_encoder_decoder
    return is_decoder and model.loss_function is ForCausalLMLoss


def read_generation_config(model: Any, folder: Path) -> None:
    if not _has_default_generation_config(model):
        return
    kind = type(model.generation_config)
    if (folder / "generation_config.json").is_file():
        _replace_generation_config(model, kind.from_pretrained(folder))
    elif (folder / "config.json").is_file():
        # Older models keep these settings in their config.
        saved = kind.from_pretrained(folder, "config.json", _from_model_config=True)
        _replace_generation_config(model, saved)


def adopt_generation_config(model: Any, fields: dict[str, Any]) -> None:
    if _has_default_generation_config(model):
        _replace_generation_config(model, type(model.generation_config).from_dict(fields))


def _generation_config(model: Any) -> Any:
    return getattr(model, "generation_config", None) if model.can_generate() else None


def _has_default_generation_config(model: Any) -> bool:
    """Whether it was derived from the model's config, and neither loaded nor set by the script."""
    return bool(getattr(_generation_config(model), "_from_model_config", False))


def _replace_generation_config(model: Any, saved: Any) -> None:
    """Single settings that the script has changed stay, as if it had changed them after loading."""
    current = model.generation_config
    default = vars(type(current).from_model_config(model.config))
    changed = {
        key: value
        for key, value in vars(current).items()
        if not key.startswith("_") and value is not None and value != default.get(key)
    }
    current.__dict__ = vars(saved) | changed


def under_saved_names(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def names_not_saved(model: Any, sources: Mapping[str, str]) -> set[str]:
    """Tied names have the same entry in `sources`, and `from_pretrained` ties them again."""
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    copies = {name for name in tied if sources.get(name) == sources.get(tied[name])}
    return copies | set(model._keys_to_ignore_on_save or ())


def settings_files(model: Any) -> dict[str, str]:
    """The text files that `save_pretrained` would write, for weights that are not quantised."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    dtype = next(p.dtype for p in model.parameters() if p.is_floating_point())
    parts = [getattr(config, name, None) for name in config.sub_configs]
    for each in (config, *filter(None, parts)):
        if each is config or each.dtype is not None:
            each.dtype = dtype
        for stale in ("quantization_config", "transformers_weights"):
            vars(each).pop(stale, None)
    texts = _remote_code(model, config)
    texts["config.json"] = config.to_json_string()
    if generation := _generation_config(model):
        texts["generation_config.json"] = generation.to_json_string(keys_to_pop=["compile_config"])
    return texts


def _remote_code(model: Any, config: Any) -> dict[str, str]:
    """The modules of a model that brings its own code. It also points `config` at them."""
    from transformers.dynamic_module_utils import custom_object_save

    with tempfile.TemporaryDirectory() as scratch:
        for each in (model, config):
            if each._auto_class is not None:
                # Code that has since been moved is no reason to lose a checkpoint.
                with suppress(OSError):
                    custom_object_save(each, scratch, config=config)
        return {path.name: path.read_text("utf-8") for path in Path(scratch).iterdir()}
