"""Runs a model's constructor without memory, or with a fixed seed."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the generators of torch (on the CPU), Python and NumPy, and puts them back after."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def build_without_weights(build: Callable[[], nn.Module]) -> nn.Module:
    with warnings.catch_warnings(action="ignore"):
        try:
            with seeded(0), torch.device("meta"):
                return build()
        except Exception as error:
            if not _needs_values(error):
                raise
        register: Any = nn.modules.module.register_module_parameter_registration_hook
        with seeded(0), register(_to_meta):
            return build()


def _needs_values(error: BaseException | None) -> bool:
    """Whether a constructor read a meta tensor, as in `torch.linspace(0, 1, n).tolist()`."""
    while error and error.__cause__:
        error = error.__cause__
    return isinstance(error, RuntimeError | TypeError) and "meta" in str(error).lower()


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    if parameter.is_meta:
        return None  # It is being tied, and must stay the same object.
    return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
