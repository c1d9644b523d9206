"""The dimensions of published models, and small configs with unequal sizes and every optional weight."""

import copy

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedModel

from specialized_decode.tools.presets import PRESETS


def _sizes(family, layers, hidden, heads, kv_heads, vocabulary, **more):
    names = (
        "model_type",
        "num_hidden_layers",
        "hidden_size",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
    )
    return dict(zip(names, (family, layers, hidden, heads, kv_heads, vocabulary), strict=True)) | more


def _gdn(key_heads, value_heads, key_dim, value_dim):
    names = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    return dict(zip(names, (key_heads, value_heads, key_dim, value_dim), strict=True))


def _qwen_experts(count, active, width, shared):
    names = ("num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size")
    return dict(zip(names, (count, active, width, shared), strict=True))


# fmt: off
PUBLISHED = {name: PRESETS[name] for name in ("llama-3.1-8b", "qwen3-0.6b", "qwen3.5-4b")} | {
    "gemma-3-4b": {"model_type": "gemma3", "text_config": _sizes(
        "gemma3_text", 34, 2560, 8, 4, 262208, intermediate_size=10240, sliding_window=1024)},
    "deepseek-v3": {"model_type": "deepseek_v3"},
    "glm-4.7-flash": {"model_type": "glm4_moe_lite"},
    "kimi-linear": {"model_type": "kimi_linear"},
    "gpt-oss-20b": _sizes(
        "gpt_oss", 24, 2880, 64, 8, 201088, head_dim=64, intermediate_size=2880, num_local_experts=32,
        num_experts_per_tok=4,
        sliding_window=128),
    "jamba-v0.1": _sizes("jamba", 32, 4096, 32, 8, 65536, intermediate_size=14336, num_experts=16,
        mamba_dt_rank=256),
    "nemotron-3-nano": _sizes(
        "nemotron_h", 52, 2688, 32, 2, 131072, head_dim=128, mamba_num_heads=64, mamba_head_dim=64,
        n_groups=8,
        ssm_state_size=128, n_routed_experts=128, num_experts_per_tok=6, moe_intermediate_size=1856,
        moe_shared_expert_intermediate_size=3712,
        hybrid_override_pattern="MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4),
    "qwen3-next-80b": _sizes(
        "qwen3_next", 48, 2048, 16, 2, 151936, head_dim=256, **_gdn(16, 32, 128, 128),
        **_qwen_experts(512, 10, 512, 512)),
    "qwen3.5-35b": {"model_type": "qwen3_5_moe", "text_config": _sizes(
        "qwen3_5_moe_text", 40, 2048, 16, 2, 248320, head_dim=256, **_gdn(16, 32, 128, 128),
        **_qwen_experts(256, 8, 512, 512))},
}

_GDN = _gdn(2, 6, 32, 48)
_LATENT = {
    "num_key_value_heads": 6, "kv_lora_rank": 24, "q_lora_rank": 36, "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8, "v_head_dim": 14, "head_dim": 8, "moe_intermediate_size": 28,
    "n_shared_experts": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
_DEEPSEEK = _LATENT | {"n_routed_experts": 5, "first_k_dense_replace": 2}
_GEMMA4 = {
    "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 48,
    "num_global_key_value_heads": 1, "attention_k_eq_v": True, "num_kv_shared_layers": 1,
    "use_double_wide_mlp": True}
_EXTRAS = {
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v3": _DEEPSEEK,
    "falcon_h1": {
        "mamba_d_ssm": 96, "mamba_n_heads": 4, "mamba_d_head": 24, "mamba_n_groups": 2, "mamba_d_state": 10,
        "mamba_rms_norm": True, "mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_chunk_size": 8},
    "gemma2": {"sliding_window": 8},
    "gemma3_text": {"sliding_window": 8, "sliding_window_pattern": 2},
    "gemma4_text": _GEMMA4 | {
        "hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 400, "enable_moe_block": True,
        "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 28},
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": False},
    "glm4_moe_lite": _LATENT | {"n_routed_experts": 5},
    "gpt_oss": {"sliding_window": 8, "num_local_experts": 5, "num_experts_per_tok": 2},
    "jamba": {
        "num_experts": 5, "attn_layer_period": 3, "attn_layer_offset": 1, "mamba_d_state": 10,
        "mamba_proj_bias": True,
        "use_mamba_kernels": False},
    "kimi_linear": _LATENT | {"num_experts": 5, "linear_attn_config": {
        "head_dim": 16, "num_heads": 4, "short_conv_kernel_size": 3, "kda_layers": [1, 2, 4],
        "full_attn_layers": [3]}},
    "llama": {},
    "mistral": {"sliding_window": 8},
    "mistral4": _DEEPSEEK | {"head_dim": 20},
    "mixtral": {"num_local_experts": 5},
    "nemotron_h": {
        "hybrid_override_pattern": "M*-E", "mamba_num_heads": 4, "mamba_head_dim": 24, "n_groups": 2,
        "ssm_state_size": 10,
        "use_bias": True, "n_routed_experts": 5, "moe_intermediate_size": 28,
        "moe_shared_expert_intermediate_size": 44,
        "moe_latent_size": 20, "chunk_size": 8},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 3},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_5_moe_text": _GDN | _qwen_experts(5, 2, 28, 44),
    "qwen3_5_text": _GDN,
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 28,
        "decoder_sparse_step": 2},
    "qwen3_next": _GDN | _qwen_experts(5, 2, 28, 44) | {"mlp_only_layers": [1], "full_attention_interval": 2},
    "qwen3_vl_moe_text": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 28,
        "mlp_only_layers": [1], "tie_word_embeddings": False},
    "qwen3_vl_text": {},
}
# fmt: on
SMALL = {
    family: _sizes(family, 4, 120, 6, 2, 498, head_dim=32, intermediate_size=200)
    | {"attention_bias": True, "mlp_bias": True}
    | extras
    | dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    for family, extras in _EXTRAS.items()
}


class WithHead(PreTrainedModel):
    def __init__(self, config, **options):
        super().__init__(config)
        self.model = AutoModel.from_config(config, **options)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()


def build(fields, device="meta", **options):
    config = AutoConfig.for_model(**copy.deepcopy(fields)).get_text_config(decoder=True)
    with torch.device(device):
        if config.model_type.startswith(("qwen3_vl", "mistral4")):  # which have no such class of their own
            return WithHead(config, **options).eval()
        return AutoModelForCausalLM.from_config(config, **options).eval()
