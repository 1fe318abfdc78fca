"""Fields that ask for other arithmetic than Qwen3's. Each passes at its neutral value."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Any

from .errors import BadCheckpoint
from .values import Fields, shown

# Neutral when null, false, 0 or empty. A list is neutral if each layer's entry is.
_OFF = {
    "a variant of Hidden Decoding": "scale_seq_* kv_mirror_* oe_vocab_sizes oe_grams",
    "another kind of window than use_sliding_window's": """
        sliding_window_size* window_size attention_chunk_size is_hybrid_swa hybrid_layer_pattern
        dual_chunk_attention_config sparse_attention_config index_topk
    """,
    "another kind of attention": """
        alibi use_alibi attn_logit_softcapping clip_qkv multi_query use_mla kv_lora_rank q_lora_rank
        qk_nope_head_dim num_kv_shared_layers learnable_sink add_*_attention_sink_bias
        attn_output_gate use_bidirectional_attention prefix_lm is_encoder_decoder
        add_cross_attention
    """,
    "another kind of RoPE": "rope_interleave rope_interleaved rope_local_base_freq",
    "layers that differ from each other": """
        *_layerwise per_layer_config num_attention_heads_per_layer hybrid_override_pattern
    """,
    "another kind of layer": """
        num_experts num_local_experts n_routed_experts mlp_bias use_parallel_residual
        attn_res_block_size use_ngram_embedding engram_layer_ids
    """,
    "capped logits": "final_logit_softcapping",
    "an older format of quantised weights": "compression_config",
    "a model that is described elsewhere": """
        text_config llm_config language_config thinker_config configuration_files
    """,
}
# Neutral at 1, which is also true.
_ONE = {
    "another kind of attention": "is_causal use_qk_norm qk_norm full_attention_interval",
    "RoPE on only some heads' features or layers": """
        partial_rotary_factor rotary_pct no_rope_layers
    """,
    "repeated layers or streams": "num_loops loop_num hc_mult",
    "scaled states or logits": """
        embedding_multiplier residual_multiplier logits_scaling logit_scale scale_emb
    """,
}
# Neutral when they repeat one of Qwen3's own fields.
_SAME_AS = {
    "head_dim": "v_head_dim qk_head_dim qk_rope_head_dim rotary_dim query_pre_attn_scalar",
    "num_key_value_heads": "num_kv_heads n_head_kv",
    "num_hidden_layers": "num_attention_layers",
    "hidden_act": "hidden_activation",
}
_LISTS_OF_LAYERS = ("mirror_layers", "imitated_layers", "layer_ids")


def refuse_unimplemented(extras: Fields, known: Fields) -> None:
    """`known` are Qwen3's own fields, with their defaults filled in."""
    for name, value in extras.items():
        if feature := _feature(name, value, known):
            raise BadCheckpoint(
                f"{name} is {shown(value)} in config.json, which asks for {feature}. That is not "
                "supported; remove the field only if the model was trained without it"
            )


def _feature(name: str, value: Any, known: Fields) -> str | None:
    entries = value if isinstance(value, list) else [value]
    if isinstance(value, list) and name.endswith(_LISTS_OF_LAYERS):
        entries = [True for _ in entries]  # layer 0 is a layer too
    if "window" in name:  # -1 is the usual way to say that there is none
        entries = [entry for entry in entries if entry != -1]
    for feature, patterns in _OFF.items():
        if any(entries) and any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return feature
    for feature, names in _ONE.items():
        if name in names.split() and any(entry not in (None, 1) for entry in entries):
            return feature
    neutral = {other: known[own] for own, others in _SAME_AS.items() for other in others.split()}
    neutral["attention_multiplier"] = known["head_dim"] ** -0.5
    unset = (None, 0) if name == "v_head_dim" else (None,)  # as sglang reads it
    if name in neutral and value not in (*unset, neutral[name]):
        return f"another value than Qwen3's {shown(neutral[name])}"
    return None
