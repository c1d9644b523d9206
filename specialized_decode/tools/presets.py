"""The dimensions of published models, for running them at full size without a download."""

from typing import Any


def _sizes(
    layers: int,
    hidden: int,
    intermediate: int | None,
    heads: int,
    kv_heads: int,
    head_dim: int,
    *,
    tied: bool,
) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        **({"intermediate_size": intermediate} if intermediate else {}),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "tie_word_embeddings": tied,
    }


def _qwen3_5(value_heads: int) -> dict[str, Any]:
    return {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "full_attention_interval": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    }


def _llama3(factor: float) -> dict[str, Any]:
    rope = {
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    return {
        "model_type": "llama",
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **rope},
    }


_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}

_A3B = {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}

PRESETS: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": _qwen3_5(16) | _sizes(24, 1024, 3584, 8, 2, 256, tied=True),
    "qwen3.5-2b": _qwen3_5(16) | _sizes(24, 2048, 6144, 8, 2, 256, tied=True),
    "qwen3.5-4b": _qwen3_5(32) | _sizes(32, 2560, 9216, 16, 4, 256, tied=True),
    "qwen3.5-9b": _qwen3_5(32) | _sizes(32, 4096, 12288, 16, 4, 256, tied=False),
    "qwen3.5-27b": _qwen3_5(48) | _sizes(64, 5120, 17408, 24, 4, 256, tied=False),
    "qwen3.5-35b-a3b": _qwen3_5(32) | _sizes(40, 2048, None, 16, 2, 256, tied=False) | _A3B,
    "qwen3-0.6b": _QWEN3 | _sizes(28, 1024, 3072, 16, 8, 128, tied=True),
    "qwen3-8b": _QWEN3 | _sizes(36, 4096, 12288, 32, 8, 128, tied=False),
    "llama-3.2-1b": _llama3(32.0) | _sizes(16, 2048, 8192, 32, 8, 64, tied=True),
    "llama-3.1-8b": _llama3(8.0) | _sizes(32, 4096, 14336, 32, 8, 128, tied=False),
}
