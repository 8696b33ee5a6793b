"""Adds the adapters that a config's `[model.lora]` describes, through PEFT."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch import nn

from shardplan.config.model import Lora
from shardplan.errors import InputError, StalePlanError
from shardplan.hf.versions import check_version

_PEFT_TASKS = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}
"""By transformers' naming convention. PEFT trains the new heads of these whole."""


def import_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise InputError('model.lora needs PEFT: pip install "shardplan[peft]"') from None
    check_version("peft")
    return peft


def with_lora(model: nn.Module, lora: Lora) -> nn.Module:
    peft = import_peft()
    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=_alpha(lora),
        lora_dropout=lora.dropout,
        target_modules=lora.targets or "all-linear",
        task_type=_task_of(model),
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it right by itself.
            return peft.get_peft_model(model, settings)
    except ValueError as error:
        linear = (p for p, m in model.named_modules() if _has_matrix(m))
        names = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in linear))
        reason = str(error).partition(". ")[0]
        raise InputError(f"model.lora.targets: {reason}. The model has {names}.") from None


def settings_of(model: nn.Module) -> Any:
    """PEFT's config of the model's first adapter, or None."""
    return next(iter((getattr(model, "peft_config", None) or {}).values()), None)


def check_lora(model: nn.Module, lora: Lora) -> None:
    """Names the keys where a script's own adapters are not the planned ones."""
    settings = settings_of(model)
    planned = {"rank": lora.rank, "dropout": lora.dropout, "alpha": lora.alpha}
    for key, field in (("rank", "r"), ("dropout", "lora_dropout"), ("alpha", "lora_alpha")):
        given = getattr(settings, field, planned[key])
        if planned[key] is not None and given != planned[key]:
            raise StalePlanError(
                f"The model's adapters have {field}={given}, and the plan is for {planned[key]:g}. "
                f"Change the script, or set model.lora.{key} = {given} and plan again."
            )


@contextmanager
def scaled_as_planned(model: nn.Module, lora: Lora | None) -> Iterator[None]:
    """Alpha costs nothing, so a plan that does not give one serves any. The model is compared with
    the plan at the planned scale, and its first call then traces it at its own."""
    with ExitStack() as stack:
        for module in model.modules():
            scales = vars(module).get("scaling")
            if lora and lora.alpha is None and isinstance(scales, dict):
                planned = dict.fromkeys(scales, _alpha(lora) / lora.rank)
                stack.enter_context(mock.patch.dict(scales, planned))
        yield


def _alpha(lora: Lora) -> float:
    alpha = lora.alpha or 2 * lora.rank
    return int(alpha) if alpha == int(alpha) else alpha


def _has_matrix(module: nn.Module) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2


def _task_of(model: Any) -> str | None:
    if hasattr(model, "can_generate") and model.can_generate():
        if model.main_input_name != "input_ids":
            return None
        return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    name = type(model).__name__
    return next((task for ending, task in _PEFT_TASKS.items() if name.endswith(ending)), None)
