"""What an export of a model holds. A checkpoint records it, so that exporting needs no model."""

from collections import Counter
from functools import partial
from typing import Any, NotRequired, TypedDict

from torch import nn

from shardplan.checkpoint import rearranging
from shardplan.checkpoint.tensor_files import SINGLE_FILE
from shardplan.hf import pretrained_models
from shardplan.hf.adapter_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    Update,
    has_adapters,
    saved_lora,
)
from shardplan.hf.adapters import base_of, plain_name


class Folder(TypedDict):
    weights_file: str
    tensors: dict[str, str]
    """For each of the model's names, the name in the checkpoint."""
    updates: dict[str, list[Update]]
    texts: dict[str, str]
    recipes: NotRequired[dict[str, rearranging.Recipe]]
    """Each exported tensor in terms of `tensors`. Without it, those are exported as they are."""
    total_parameters: NotRequired[int]


def describe_export(model: nn.Module) -> dict[str, Folder]:
    """The export's folders, by their paths inside it."""
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    firsts: dict[int, str] = {}
    saved = {
        name: firsts.setdefault(id(tensor), name)
        for name, tensor in model.state_dict(keep_vars=True).items()
        if id(tensor) in own
    }
    if not has_adapters(model):
        return {".": _model_folder(model, saved, {})}
    if (lora := saved_lora(model, saved)) is None:
        # Under the wrapper's own names, for load_state_dict.
        return {".": Folder(weights_file=SINGLE_FILE, tensors=saved, updates={}, texts={})}
    own_tensors, plain, replaced = (
        {in_file: saved[name] for in_file, name in names.items()}
        for names in (lora.adapter, lora.base, lora.replaced)
    )
    texts = {ADAPTER_CONFIG: lora.config_text}
    adapter = Folder(weights_file=ADAPTER_WEIGHTS, tensors=own_tensors, updates={}, texts=texts)
    base, uses, updates = base_of(model)[1], Counter(plain.values()), lora.updates
    # Merging into a tied weight would change its other uses too.
    if updates is None or any(uses[plain.get(name, "")] != 1 for name in (*updates, *replaced)):
        return {"base": _model_folder(base, plain, {}), "adapter": adapter}
    return {".": _model_folder(base, plain | replaced, updates), "adapter": adapter}


def _model_folder(model: Any, tensors: dict[str, str], updates: dict[str, list[Update]]) -> Folder:
    """`tensors` has the names that `model` would have without adapters."""
    if not pretrained_models.is_pretrained_model(model):
        return Folder(weights_file=SINGLE_FILE, tensors=tensors, updates=updates, texts={})
    left_out = pretrained_models.names_not_saved(model, tensors)
    own = {plain_name(name, ""): t for name, t in model.state_dict(keep_vars=True).items()}
    parameters = {saved: own[name] for name, saved in tensors.items()}
    tensors = {name: saved for name, saved in tensors.items() if name not in left_out}
    folder = Folder(
        weights_file=SINGLE_FILE,
        tensors=tensors,
        updates=updates,
        texts=pretrained_models.settings_files(model),
        total_parameters=sum(t.numel() for t in parameters.values() if isinstance(t, nn.Parameter)),
    )
    convert = partial(pretrained_models.under_saved_names, model)
    # Where saving computes new values, the model's own names stay. from_pretrained takes both.
    if recipes := rearranging.record(convert, {name: own[name] for name in tensors}):
        folder["recipes"] = recipes
    return folder
