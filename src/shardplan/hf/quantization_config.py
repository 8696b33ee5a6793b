"""What a release's config says of its quantisation. `plan` reads it without importing torch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardplan.errors import InputError
from shardplan.hf import hub

ADVICE = "Only fp8 and MXFP4 weights can be dequantised. Use the model's unquantised release."


def read_config(path: Path) -> dict[str, Any] | None:
    """The `quantization_config` in a model's config.json, if there is one."""
    if not path.is_file():
        return None
    try:
        config = json.loads(path.read_bytes())
        text_config = config.get("text_config") or {}
        return config.get("quantization_config") or text_config.get("quantization_config")
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is not a model's config ({error!r}).") from None


def planning_note(model: str, directory: Path) -> str | None:
    """What to say of `model.hf` if it is quantised. Its config must be on this machine by now."""
    path = directory / model
    if not path.exists():
        path = hub.cached_folder(model) or path
    quantization = read_config(path if path.is_file() else path / "config.json")
    if not quantization:
        return None
    if reason := unreadable(quantization):
        return f"The plan is for the model, but its weights will not load: {model} is {reason}"
    return f"{model} is quantised. It is planned unquantised, and dequantised as it loads."


def unreadable(quantization: Mapping[str, Any] | None) -> str | None:
    """Why weights with this `quantization_config` cannot be loaded, if they cannot."""
    if not quantization:
        return None
    method = str(quantization.get("quant_method", "an unnamed method"))
    kind = quantization.get("format") or quantization.get("quant_algo")
    if "fp8" in method or method == "mxfp4" or kind in ("float-quantized", "FP8"):
        return None
    return f"quantised with {method}. {ADVICE}"
