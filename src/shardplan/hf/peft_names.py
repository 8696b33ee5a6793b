"""The steps that PEFT's wrappers add to the name of a tensor."""

import re

PEFT_PREFIX = "base_model.model."
_WRAPPING = re.compile(r"\.(?:base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def unwrapped_name(name: str) -> str:
    """What a tensor was called before PEFT wrapped its module."""
    return _WRAPPING.sub("", f".{name}")[1:]
