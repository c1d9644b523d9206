"""Reads each family's config into layers of blocks.

A config does not say all that a layer holds, and families give one name to different mixers:
`linear_attention` is GDN in Qwen3.5, Mamba in Jamba and Mamba2 in Nemotron-H. So a family that is not listed
here is an error, and is not guessed at.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from .. import limits
from ..errors import InputError
from ..spec import AttentionSpec, GdnSpec
from . import blocks
from .blocks import Block, Mamba2Spec, Weight
from .fields import Fields, checked_count

Layer = tuple[Block, ...]

_ATTENTION = ("full_attention", "sliding_attention")
_OTHER_MIXERS = {
    "linear_attn_config": "linear_attention is Kimi Delta Attention (KDA) rather than GDN",
    "kv_lora_rank": "attention is latent (MLA)",
}


@dataclass(frozen=True)
class Model:
    """One tensor-parallel rank's share of every layer."""

    family: str
    layers: tuple[Layer, ...]
    head: Block
    tied: bool

    @property
    def embedding(self) -> int:
        return self.head.weights[0].size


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


def _dense(
    config: Fields, index: int, kind: str, tp: int, *, norms: int = 1, mlp_bias: bool = False, **traits: bool
) -> Layer:
    mixer, mlp = _attention(config, kind, tp, **traits), _mlp(config, tp, bias=mlp_bias)
    return _normed(config, mixer, "self_attn", norms), _normed(config, mlp, "mlp", norms)


def _mixtral(config: Fields, index: int, kind: str, tp: int) -> Layer:
    return _normed(config, _attention(config, kind, tp), "self_attn"), _normed(
        config, _experts(config, tp), "block_sparse_moe"
    )


def _gpt_oss(config: Fields, index: int, kind: str, tp: int) -> Layer:
    mixer = _attention(config, kind, tp, bias=True, sinks=True)
    return _normed(config, mixer, "self_attn"), _normed(config, _experts(config, tp, bias=True), "mlp")


def _qwen3(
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


def _jamba(config: Fields, index: int, kind: str, tp: int) -> Layer:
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


def _nemotron_h(config: Fields, index: int, kind: str, tp: int) -> Layer:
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


def _falcon_h1(config: Fields, index: int, kind: str, tp: int) -> Layer:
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


@dataclass(frozen=True)
class _Family:
    layer: Callable[[Fields, int, str, int], Layer]
    kinds: tuple[str, ...] = _ATTENTION


_HYBRID = (*_ATTENTION, "linear_attention")
FAMILIES = {
    "falcon_h1": _Family(_falcon_h1, ("hybrid",)),
    "gemma2": _Family(partial(_dense, bias=True, norms=2)),
    "gemma3_text": _Family(partial(_dense, bias=True, qk_norm=True, norms=2)),
    "gpt_oss": _Family(_gpt_oss),
    "jamba": _Family(_jamba, _HYBRID),
    "llama": _Family(partial(_dense, bias=True, mlp_bias=True)),
    "mistral": _Family(_dense),
    "mixtral": _Family(_mixtral),
    "nemotron_h": _Family(_nemotron_h, (*_HYBRID, "mlp", "moe")),
    "qwen2": _Family(partial(_dense, qkv_bias=True)),
    "qwen3": _Family(partial(_qwen3, sparse=False, gate=False)),
    "qwen3_5_moe_text": _Family(partial(_qwen3, sparse=True, gate=True), _HYBRID),
    "qwen3_5_text": _Family(partial(_qwen3, sparse=False, gate=True), _HYBRID),
    "qwen3_moe": _Family(partial(_qwen3, sparse=True, gate=False)),
    "qwen3_next": _Family(partial(_qwen3, sparse=True, gate=True, interleaved=True), _HYBRID),
}


def layer_kinds(config: Fields) -> list[str]:
    count = checked_count(
        config.size("num_hidden_layers"), "the config's num_hidden_layers", most=limits.LAYERS.most
    )
    if kinds := config.listed("layer_types", str):
        if len(kinds) != count:
            raise InputError(f"the config has {count} layers but {len(kinds)} layer_types")
        return kinds
    if config.get("full_attention_interval") is not None:
        interval = config.size("full_attention_interval")
        return ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(count)]
    return ["sliding_attention" if config.get("sliding_window") else "full_attention"] * count


def unknown_family(fields: Mapping[str, object]) -> InputError:
    """The error for a family that is not listed, which names what is unknown about it."""
    config = Fields(fields)
    kinds = list(dict.fromkeys(config.listed("layer_types", str)))
    kinds = [kind for kind in kinds if kind not in _ATTENTION] or kinds
    what = f"the {' and '.join(kinds)} layers" if kinds else "the layers"
    others = ", and its ".join(text for key, text in _OTHER_MIXERS.items() if config.get(key))
    why = f"its {others}" if others else f"the known families are {', '.join(FAMILIES)}"
    return InputError(f"cannot count {what} of {config.get('model_type')!s:.60}: {why}")


def read_model(fields: Mapping[str, object], tp: int = 1) -> Model:
    """Reads a config into one rank's blocks.

    `fields` are the text model's, with transformers' defaults filled in.
    """
    config = Fields(fields)
    if (name := config.get("model_type")) not in FAMILIES:
        raise unknown_family(fields)
    family, kinds = FAMILIES[name], layer_kinds(config)
    for index, kind in enumerate(kinds):
        if kind not in family.kinds:
            raise InputError(
                f"cannot count layer {index}, which is {kind:.60}: a {name} layer is "
                f"{' or '.join(family.kinds)}"
            )
    layers = tuple(family.layer(config, index, kind, tp) for index, kind in enumerate(kinds))
    tied = config.flag("tie_word_embeddings")
    return Model(
        name, layers, blocks.head(config.size("hidden_size"), config.size("vocab_size"), tp, tied=tied), tied
    )
