"""Builds one layer of each family from its config."""

from dataclasses import replace
from typing import Any, NamedTuple

from .._arithmetic import ceil_div
from ..errors import InputError
from ..spec import AttentionSpec, GdnSpec
from . import blocks
from .blocks import Block, DeltaSpec, LatentSpec, Mamba2Spec, Weight
from .fields import Fields

Layer = tuple[Block, ...]


class Inputs(NamedTuple):
    """What a model has before its first layer, besides the embedding table."""

    blocks: tuple[Block, ...] = ()
    table: int = 0  # the parameters of a further table


def _normed(config: Fields, block: Block, module: str, norms: int = 1) -> Block:
    return replace(block, module=module).plus(Weight(norms * config.size("hidden_size")))


def _attention(
    config: Fields,
    kind: str,
    tp: int,
    *,
    bias: bool = False,
    qkv_bias: bool = False,
    qk_norm: bool = False,
    gate: bool = False,
    sinks: bool = False,
    without: tuple[str, ...] = (),
) -> Block:
    """An attention block.

    `bias` is whether the family heeds `attention_bias`; `qkv_bias` is a bias that it always has.
    """
    spec = AttentionSpec.from_config(config.size, gated=config.flag("attn_output_gate", gate))
    bias = bias and config.flag("attention_bias")
    window = config.size("sliding_window") if kind == "sliding_attention" else None
    block = blocks.attention(
        config.size("hidden_size"),
        spec,
        tp,
        window=window,
        qkv_bias=bias or qkv_bias,
        out_bias=bias,
        sinks=sinks,
        without=without,
    )
    return block.plus(Weight(2 * spec.head_dim)) if qk_norm else block


def _mlp(config: Fields, tp: int, *, gated: bool = True, bias: bool = False) -> Block:
    sizes = config.size("hidden_size"), config.size("intermediate_size")
    return Block("mlp", blocks.feed_forward(*sizes, tp, gated=gated, bias=bias and config.flag("mlp_bias")))


def _experts(config: Fields, tp: int, *, width: str = "intermediate_size", bias: bool = False) -> Block:
    count = config.size("num_experts", config.get("num_local_experts"))
    return blocks.experts(
        config.size("hidden_size"),
        count,
        config.size("num_experts_per_tok"),
        config.size(width),
        tp,
        bias=bias,
    )


def dense(
    config: Fields, index: int, kind: str, tp: int, *, norms: int = 1, mlp_bias: bool = False, **traits: Any
) -> Layer:
    mixer, mlp = _attention(config, kind, tp, **traits), _mlp(config, tp, bias=mlp_bias)
    return _normed(config, mixer, "self_attn", norms), _normed(config, mlp, "mlp", norms)


def mixtral(config: Fields, index: int, kind: str, tp: int) -> Layer:
    return _normed(config, _attention(config, kind, tp), "self_attn"), _normed(
        config, _experts(config, tp), "block_sparse_moe"
    )


def gpt_oss(config: Fields, index: int, kind: str, tp: int) -> Layer:
    mixer = _attention(config, kind, tp, bias=True, sinks=True)
    return _normed(config, mixer, "self_attn"), _normed(config, _experts(config, tp, bias=True), "mlp")


def qwen3(
    config: Fields, index: int, kind: str, tp: int, *, sparse: bool, gate: bool, interleaved: bool = False
) -> Layer:
    hidden = config.size("hidden_size")
    if kind == "linear_attention":
        spec = GdnSpec.from_config(config.size, interleaved=interleaved)
        mixer = _normed(config, blocks.gdn(hidden, spec, tp), "linear_attn")
    else:
        mixer = _normed(config, _attention(config, kind, tp, bias=True, qk_norm=True, gate=gate), "self_attn")
    if (
        not sparse
        or index in config.listed("mlp_only_layers", int)
        or (index + 1) % config.size("decoder_sparse_step", 1)
    ):
        return mixer, _normed(config, _mlp(config, tp), "mlp")
    experts = _experts(config, tp, width="moe_intermediate_size")
    if shared := config.size("shared_expert_intermediate_size", 0, least=0):
        experts = experts.plus(
            *blocks.feed_forward(hidden, shared, tp, within="shared_expert."), Weight(1, hidden)
        )
    return mixer, _normed(config, experts, "mlp")


def jamba(config: Fields, index: int, kind: str, tp: int) -> Layer:
    if kind == "linear_attention":
        mamba = blocks.mamba(
            config.size("hidden_size"),
            tp,
            inner=config.size("mamba_expand") * config.size("hidden_size"),
            state_dim=config.size("mamba_d_state"),
            rank=config.size("mamba_dt_rank"),
            conv_width=config.size("mamba_d_conv"),
            conv_bias=config.flag("mamba_conv_bias"),
            bias=config.flag("mamba_proj_bias"),
        )
        mixer = _normed(config, mamba, "mamba")
    else:
        mixer = _normed(config, _attention(config, kind, tp), "self_attn")
    in_turn = index % config.size("expert_layer_period") == config.size("expert_layer_offset", least=0)
    sparse = in_turn and config.size("num_experts") > 1
    return mixer, _normed(config, _experts(config, tp) if sparse else _mlp(config, tp), "feed_forward")


def _nemotron_experts(config: Fields, tp: int) -> Block:
    hidden, latent, bias = (
        config.size("hidden_size"),
        config.size("moe_latent_size", 0, least=0),
        config.flag("mlp_bias"),
    )
    count, active, width = map(
        config.size, ("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size")
    )
    shared = config.size("moe_shared_expert_intermediate_size")
    block = blocks.experts(hidden, count, active, width, tp, gated=False, latent=latent)
    if latent:
        block = block.plus(*blocks.linear("fc1_latent_proj", latent, hidden, bias))
        block = block.plus(*blocks.linear("fc2_latent_proj", hidden, latent, bias))
    return block.plus(
        *blocks.feed_forward(hidden, shared, tp, gated=False, bias=bias, within="shared_experts.")
    )


def nemotron_h(config: Fields, index: int, kind: str, tp: int) -> Layer:
    """A Nemotron-H layer, which is a single block."""
    if kind == "linear_attention":
        spec = Mamba2Spec(
            *map(
                config.size,
                ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"),
            )
        )
        bias, conv_bias = config.flag("use_bias"), config.flag("use_conv_bias")
        block = blocks.mamba2(
            config.size("hidden_size"), spec, tp, conv_bias=conv_bias, in_bias=bias, out_bias=bias, norm=True
        )
    elif kind == "moe":
        block = _nemotron_experts(config, tp)
    else:
        block = _mlp(config, tp, gated=False, bias=True) if kind == "mlp" else _attention(config, kind, tp)
    return (_normed(config, block, "mixer"),)


def falcon_h1(config: Fields, index: int, kind: str, tp: int) -> Layer:
    """A Falcon-H1 layer, whose Mamba2 and attention run side by side, after one norm."""
    mamba = blocks.mamba2(
        config.size("hidden_size"),
        Mamba2Spec(
            *(config.size(f"mamba_{key}") for key in ("n_heads", "d_head", "n_groups", "d_state", "d_conv"))
        ),
        tp,
        conv_bias=config.flag("mamba_conv_bias"),
        in_bias=config.flag("mamba_proj_bias"),
        out_bias=config.flag("projectors_bias"),
        norm=config.flag("mamba_rms_norm"),
    )
    return (
        replace(mamba, module="mamba"),
        _normed(config, _attention(config, kind, tp, bias=True), "self_attn"),
        _normed(config, _mlp(config, tp, bias=True), "feed_forward"),
    )


def _latent_attention(config: Fields, tp: int) -> Block:
    keys = "num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
    spec = LatentSpec(config.size("q_lora_rank", 0, least=0), *map(config.size, keys))
    return blocks.latent_attention(config.size("hidden_size"), spec, tp, bias=config.flag("attention_bias"))


def _is_sparse(config: Fields, index: int) -> bool:
    if not (kinds := config.listed("mlp_layer_types", str)):
        return index >= config.size("first_k_dense_replace", 0, least=0)
    if index >= len(kinds):
        raise InputError(f"the config's mlp_layer_types end before layer {index}")
    return kinds[index] == "sparse"


def _shared_experts(config: Fields, tp: int, keys: tuple[str, str, str], *, bias: bool = False) -> Block:
    """`keys` name the numbers of routed, active and shared experts."""
    hidden, width = config.size("hidden_size"), config.size("moe_intermediate_size")
    routed = blocks.experts(hidden, config.size(keys[0]), config.size(keys[1]), width, tp)
    shared = width * config.size(keys[2], least=0)
    return routed.plus(*blocks.feed_forward(hidden, shared, tp, bias=bias, within="shared_experts."))


def deepseek(config: Fields, index: int, kind: str, tp: int, *, mlp_bias: bool = False) -> Layer:
    if _is_sparse(config, index):
        keys = "n_routed_experts", "num_experts_per_tok", "n_shared_experts"
        mlp = _shared_experts(config, tp, keys, bias=mlp_bias and config.flag("mlp_bias"))
    else:
        mlp = _mlp(config, tp, bias=mlp_bias)
    return _normed(config, _latent_attention(config, tp), "self_attn"), _normed(config, mlp, "mlp")


def kimi_linear(config: Fields, index: int, kind: str, tp: int) -> Layer:
    if kind == "linear_attention":
        sizes = (config.size(f"linear_{key}") for key in ("num_heads", "head_dim", "conv_kernel_dim"))
        block = blocks.delta_attention(config.size("hidden_size"), DeltaSpec(*sizes), tp)
    else:
        block = _latent_attention(config, tp)
    mixer = _normed(config, block, "self_attn")
    if not _is_sparse(config, index):
        return mixer, _normed(config, _mlp(config, tp), "mlp")
    experts = _shared_experts(config, tp, ("num_experts", "num_experts_per_token", "num_shared_experts"))
    return mixer, _normed(config, experts, "block_sparse_moe")


def _gemma4_attention(config: Fields, kind: str, tp: int, *, borrows: bool) -> Block:
    """One that `borrows` attends to an earlier layer's keys and values."""
    has_no_values = config.flag("attention_k_eq_v") and kind != "sliding_attention"  # k_proj gives them too
    absent = ("k_proj", "v_proj") if borrows else ("v_proj",) if has_no_values else ()
    block = _attention(config, kind, tp, bias=True, without=absent)
    norms = Weight(config.size("head_dim") * (1 if borrows else 2))
    return replace(block, borrows_kv=borrows).plus(norms)


def gemma4(config: Fields, index: int, kind: str, tp: int) -> Layer:
    """Its experts run beside the MLP."""
    for key, changes in config.named("per_layer_config").items():
        if key.lstrip("0") == str(index).lstrip("0"):
            config = config.changed(changes, f"the config of layer {index}")
    hidden = config.size("hidden_size")
    count, shared = config.size("num_hidden_layers"), config.size("num_kv_shared_layers", 0, least=0)
    if shared >= count:
        raise InputError(f"the config has {count} layers, so {shared} cannot share an earlier one's keys")
    borrows = index >= count - shared
    width = config.size("intermediate_size") * (2 if borrows and config.flag("use_double_wide_mlp") else 1)
    found = [
        _normed(config, _gemma4_attention(config, kind, tp, borrows=borrows), "self_attn", 2),
        _normed(config, Block("mlp", blocks.feed_forward(hidden, width, tp)), "mlp", 2),
    ]
    if config.flag("enable_moe_block"):
        routed, active, size = map(config.size, ("num_experts", "top_k_experts", "moe_intermediate_size"))
        scales = Weight(hidden), Weight(routed)  # the router's
        found.append(_normed(config, blocks.experts(hidden, routed, active, size, tp).plus(*scales), "", 3))
    if size := config.size("hidden_size_per_layer_input", 0, least=0):
        weights = Weight(size, hidden, "per_layer_input_gate"), Weight(hidden, size, "per_layer_projection")
        found.append(_normed(config, Block("per_layer_input", weights), ""))
    return tuple(found)


def gemma4_inputs(config: Fields, tp: int) -> Inputs:
    """Each layer's own input is a second embedding plus a projection of the first."""
    if not (size := config.size("hidden_size_per_layer_input", 0, least=0)):
        return Inputs()
    width = size * config.size("num_hidden_layers")
    projection = Weight(ceil_div(width, tp), config.size("hidden_size"))
    table = ceil_div(config.size("vocab_size_per_layer_input"), tp) * width
    return Inputs((Block("per_layer_input", (projection, Weight(size))),), table)
