"""Reads a decoder's shapes from the fields that transformers' configs share."""

import re
from typing import Any

_SHAPES = "num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size"
_RESCALES = re.compile(r"multiplier|softcap|logits?_scal|clip_qkv|pre_attn_scalar|inverse_layer")


def decoder_shapes(config: Any, seq_len: int) -> dict[str, Any] | None:
    """The fields of a plan's `Architecture`, but for the parameter count. None for other models."""
    if config is None or config.is_encoder_decoder or config.get_text_config() is not config:
        return None

    def first(*names: str) -> Any:
        return next(filter(None, (getattr(config, name, None) for name in names)), None)

    if not all(map(first, _SHAPES)):
        return None
    layers, hidden, heads, vocabulary = map(first, _SHAPES)
    rope = first("rope_parameters") or {}
    unusual = [k for k, v in vars(config).items() if _RESCALES.search(k) and v not in (None, 0, 1)]
    if rope.get("rope_type", "default") not in ("default", "llama3"):
        unusual.append("rope_parameters")
    if (rope.get("partial_rotary_factor") or 1) != 1:
        unusual.append("partial_rotary_factor")
    if (first("sliding_window") or seq_len) < seq_len:
        unusual.append("sliding_window")
    unusual += filter(first, ("use_parallel_residual", "parallel_attn", "alibi"))
    return {
        "layers": layers,
        "hidden": hidden,
        "mlp": first("moe_intermediate_size", "intermediate_size", "n_inner") or 4 * hidden,
        "heads": heads,
        "key_heads": first("num_key_value_heads") or heads,
        "head_size": first("head_dim") or hidden // heads,
        "vocabulary": vocabulary,
        "positions": first("max_position_embeddings") or seq_len,
        "tied": bool(first("tie_word_embeddings")),
        "rms_norm": bool(first("rms_norm_eps")),
        "norm_epsilon": first("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps") or 1e-5,
        "activation": str(first("hidden_act", "hidden_activation", "activation_function")),
        "attention_dropout": first("attention_dropout", "attn_pdrop") or 0,
        "hidden_dropout": first("hidden_dropout", "resid_pdrop") or 0,
        "rope_base": rope.get("rope_theta"),
        "rope_scaling": rope.get("factor") if rope.get("rope_type") == "llama3" else None,
        "experts": first("num_local_experts", "num_experts", "n_routed_experts") or 0,
        "experts_per_token": first("num_experts_per_tok") or 0,
        "renormalises_routing": bool(getattr(config, "norm_topk_prob", True)),
        "unusual": unusual,
    }
