"""What TRL's trainers need beyond the stock Trainer's.

They replace the model's `forward` by one that runs its backbone and then projects it through the
head in tiles. A sharded model runs only whole, so it answers those calls with its own token scores.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import TrainingArguments
from trl import DPOTrainer, SFTTrainer
from trl.trainer.utils import FusedCausalLMOutput

from shardplan.compat.dtensor import set_shard
from shardplan.compat.torch_private import shard_of
from shardplan.errors import InputError
from shardplan.hf.adapters import base_of, is_peft
from shardplan.hf.versions import check_version
from shardplan.runtime.model import ShardedModel
from shardplan.runtime.token_scores import TokenScores

_FOR_FLASH_ATTENTION = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
"""They repeat what `position_ids` says of a packed row."""
_REFERENCE_ADAPTER = "ref"

_AnyTrainer: Any = object
"""These classes are mixed into a trainer, and use its attributes."""


def layer_for(cls: type) -> type:
    check_version("trl")
    if issubclass(cls, DPOTrainer):
        return _Preferences
    return _Supervised if issubclass(cls, SFTTrainer) else _FusedHead


class _FusedHead(_AnyTrainer):
    _divides_by_step_items = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for each in (*args, *kwargs.values()):
            is_auto = getattr(each, "pad_to_multiple_of", None) == "auto"
            if is_auto and isinstance(each, TrainingArguments):
                # It pads to 128 to spare kernels new shapes, which could pass the plan's length.
                vars(each).update(pad_to_multiple_of=None)
        super().__init__(*args, **kwargs)
        _without_fused_forward(self.model)

    def _model_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        # A trace never has a cache, and leaving the argument out keeps the call the planned one.
        left_out = {*_FOR_FLASH_ATTENTION, "use_cache", "fused_lm_head"}
        return {name: value for name, value in inputs.items() if name not in left_out}

    def _call_model(self, given: Mapping[str, Any]) -> Any:
        _without_fused_forward(self.model)
        if given.get("fused_lm_head"):
            return _as_fused_output(self._token_scores(self._model_inputs(given)))
        return super()._call_model(given)

    def _token_scores(self, inputs: dict[str, Any]) -> TokenScores:
        return self.model._shardplan.token_scores(inputs)

    def _shard_other(self, model: Any) -> ShardedModel | None:
        fused = vars(model).pop("forward", None)
        sharded = super()._shard_other(model)
        if sharded is None:
            if fused:
                model.forward = fused
            return None
        engine = sharded._shardplan

        def call(given: Mapping[str, Any]) -> Any:
            inputs = self._model_inputs(given)
            if given.get("fused_lm_head"):
                return _as_fused_output(engine.token_scores(inputs))
            return engine.outputs(inputs)

        engine.handle_call = call
        return sharded


class _Supervised(_FusedHead):
    _known_scores: TokenScores | None = None
    _latest_loss: Tensor

    def _has_own_loss(self) -> bool:
        is_stock = type(self).compute_loss is SFTTrainer.compute_loss
        is_replaced = self.compute_loss_func is not None or self.label_smoother is not None
        is_plain = self.args.loss_type == "nll" and not self.aux_loss_enabled
        return is_stock and is_plain and not is_replaced

    def _forward_backward(self, joined: Any, batches: list[Any], share: float) -> Tensor:
        """TRL's `compute_loss` then sees each batch's scores, for the metrics that it logs."""
        scores, start = self.model._shardplan.scored_forward_backward(joined, share), 0
        for batch in batches:
            rows, length = batch["labels"].shape
            part = scores.part(slice(start, start + rows), length)
            with mock.patch.object(self, "_known_scores", part), torch.no_grad():
                self.compute_loss(self.model, batch)
            start += rows
        return scores.loss

    def _token_scores(self, inputs: dict[str, Any]) -> TokenScores:
        scores = self._known_scores or super()._token_scores(inputs)
        self._latest_loss = scores.loss.detach()
        return scores

    def _of_all_ranks(self, loss: Tensor) -> Tensor:
        """TRL takes each rank's own mean, which would make the result depend on the plan."""
        return self._latest_loss if self._has_own_loss() else loss


class _Preferences(_FusedHead):
    _rows_in_a_sample = 2
    _first_adapter: dict[Tensor, Tensor] | None = None
    """Where an adapter's first values are the reference: this rank's shards of them."""

    def _shard(self, model: Any, optimizer: Any) -> ShardedModel:
        """TRL keeps those values as a second adapter, which the plan does not know."""
        has_copy = is_peft(model) and _REFERENCE_ADAPTER in model.peft_config
        if has_copy and isinstance(model, ShardedModel):
            raise InputError(
                "Give DPOTrainer the plain PEFT model, and it applies the plan itself."
            )
        if has_copy:
            model.delete_adapter(_REFERENCE_ADAPTER)
        sharded = super()._shard(model, optimizer)
        if has_copy:
            trained = (each for each in sharded.parameters() if each.requires_grad)
            self._first_adapter = {each: shard_of(each).clone() for each in trained}
        return sharded

    def _shard_other(self, model: Any) -> ShardedModel | None:
        sharded = super()._shard_other(model)
        engines = [each._shardplan for each in (self.model, sharded) if each is not None]
        if self.args.sync_ref_model and any(each.plan.pipeline for each in engines):
            raise InputError("sync_ref_model needs plans without pipeline stages. Remove one.")
        return sharded

    def compute_ref_log_probs(self, model: Any, inputs: Any) -> Any:
        if self._first_adapter is None:
            return super().compute_ref_log_probs(model, inputs)
        with _swapped_in(self._first_adapter), mock.patch.object(self, "ref_model", self.model):
            return super().compute_ref_log_probs(model, inputs)

    def _compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The reference runs first, while the trained model holds no activations."""
        if not self.precompute_ref_logps:
            reference = self.model if self.ref_model is None else self.ref_model
            chosen, rejected = self.compute_ref_log_probs(reference, inputs)
            inputs = {**inputs, "ref_chosen_logps": chosen, "ref_rejected_logps": rejected}
        with mock.patch.object(self, "precompute_ref_logps", True):
            return super()._compute_loss(model, inputs, *args, **kwargs)


def _without_fused_forward(model: Any) -> None:
    attributes = vars(base_of(model)[1])
    code = getattr(attributes.get("forward"), "__code__", None)
    if code and code.co_name == "_fused_forward":
        del attributes["forward"]


def _as_fused_output(scores: TokenScores) -> Any:
    return FusedCausalLMOutput(loss=scores.loss, aux_loss=scores.balancing_loss, **scores.by_token)


@contextmanager
def _swapped_in(shards: dict[Any, Tensor]) -> Iterator[None]:
    own = {parameter: shard_of(parameter) for parameter in shards}
    try:
        for parameter, shard in shards.items():
            set_shard(parameter, shard)
        yield
    finally:
        for parameter, shard in own.items():
            set_shard(parameter, shard)
