"""The config of a model's small twin.

It keeps every setting but the sizes, so it runs the same branches of transformers.
"""

from typing import Any

VOCABULARY = 97
_HIDDEN = 48
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": _HIDDEN,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "num_experts": 5,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
    "sliding_window": 5,
    "rms_norm_eps": 0.05,  # large enough to show where it is added
}
_VISION_SIZES = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": _HIDDEN,
}
_DROPPED = (
    "quantization_config",
    "dtype",
    "_name_or_path",
    "architectures",
    "auto_map",
    "use_cache",
    "id2label",
    "label2id",
)
_NO_TOKENS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}

OTHER_FAMILY: dict[str, Any] = {
    "class": "GemmaForCausalLM",
    "config": {"model_type": "gemma", "num_hidden_layers": 2, "head_dim": 16, **_NO_TOKENS}
    | {name: _SIZES[name] for name in [*_SIZES][:5]},
}


def twin_of(kind: type, config: Any) -> dict[str, Any]:
    attention = "eager" if config._attn_implementation == "eager" else "sdpa"
    return {"class": kind.__name__, "config": _shrunk(config.to_dict()), "attn_implementation": attention}


def _shrunk(config: dict[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in config.items() if name not in _DROPPED}
    if "text_config" in fields:
        return fields | {
            "text_config": _shrunk(fields["text_config"]),
            "vision_config": fields["vision_config"] | _VISION_SIZES,
        }
    # The rope's parameters may depend on the size of a head.
    fields["head_dim"] = fields.get("head_dim") or fields["hidden_size"] // fields["num_attention_heads"]
    fields |= {name: size for name, size in _SIZES.items() if fields.get(name)} | _NO_TOKENS
    if kinds := fields.get("layer_types"):
        fields["layer_types"] = [*dict.fromkeys(kinds), kinds[0]]
    if fields.get("mlp_only_layers") or fields.get("decoder_sparse_step", 1) != 1:
        fields |= {"mlp_only_layers": [0], "decoder_sparse_step": 1}
    return fields | {"num_hidden_layers": len(fields.get("layer_types") or "ab")}
