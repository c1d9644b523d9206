"""Reads each family's config into layers of blocks.

A config does not say all that a layer holds, and families give one name to different mixers:
`linear_attention` is GDN in Qwen3.5, Mamba in Jamba and Mamba2 in Nemotron-H. So a family that is not listed
here is an error, and is not guessed at.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from .. import limits
from ..errors import InputError
from . import blocks, layers
from .blocks import Block
from .fields import Fields, checked_count
from .layers import Inputs, Layer

_ATTENTION = ("full_attention", "sliding_attention")


@dataclass(frozen=True)
class Model:
    """One tensor-parallel rank's share of every layer."""

    family: str
    layers: tuple[Layer, ...]
    head: Block
    tied: bool
    inputs: Inputs

    @property
    def embedding(self) -> int:
        return self.head.weights[0].size

    @property
    def outer_blocks(self) -> tuple[Block, ...]:
        """Those that are in no layer."""
        return *self.inputs.blocks, self.head


@dataclass(frozen=True)
class _Family:
    layer: Callable[[Fields, int, str, int], Layer]
    kinds: tuple[str, ...] = _ATTENTION
    inputs: Callable[[Fields, int], Inputs] = lambda config, tp: Inputs()


_FULL = ("full_attention",)
_HYBRID = (*_ATTENTION, "linear_attention")
FAMILIES = {
    "deepseek_v2": _Family(partial(layers.deepseek, mlp_bias=True), _FULL),
    "deepseek_v3": _Family(layers.deepseek, _FULL),
    "falcon_h1": _Family(layers.falcon_h1, ("hybrid",)),
    "gemma2": _Family(partial(layers.dense, bias=True, norms=2)),
    "gemma3_text": _Family(partial(layers.dense, bias=True, qk_norm=True, norms=2)),
    "gemma4_text": _Family(layers.gemma4, inputs=layers.gemma4_inputs),
    "gemma4_unified_text": _Family(layers.gemma4),
    "glm4_moe_lite": _Family(layers.deepseek, _FULL),
    "gpt_oss": _Family(layers.gpt_oss),
    "jamba": _Family(layers.jamba, _HYBRID),
    "kimi_linear": _Family(layers.kimi_linear, (*_FULL, "linear_attention")),
    "llama": _Family(partial(layers.dense, bias=True, mlp_bias=True)),
    "mistral": _Family(layers.dense),
    "mistral4": _Family(layers.deepseek, _FULL),
    "mixtral": _Family(layers.mixtral),
    "nemotron_h": _Family(layers.nemotron_h, (*_HYBRID, "mlp", "moe")),
    "qwen2": _Family(partial(layers.dense, qkv_bias=True)),
    "qwen3": _Family(partial(layers.qwen3, sparse=False, gate=False)),
    "qwen3_5_moe_text": _Family(partial(layers.qwen3, sparse=True, gate=True), _HYBRID),
    "qwen3_5_text": _Family(partial(layers.qwen3, sparse=False, gate=True), _HYBRID),
    "qwen3_moe": _Family(partial(layers.qwen3, sparse=True, gate=False)),
    "qwen3_next": _Family(partial(layers.qwen3, sparse=True, gate=True, interleaved=True), _HYBRID),
    "qwen3_vl_moe_text": _Family(partial(layers.qwen3, sparse=True, gate=False), _FULL),
    "qwen3_vl_text": _Family(partial(layers.qwen3, sparse=False, gate=False), _FULL),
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
    why = f"the known families are {', '.join(FAMILIES)}"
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
    built = tuple(family.layer(config, index, kind, tp) for index, kind in enumerate(kinds))
    tied = config.flag("tie_word_embeddings")
    head = blocks.head(config.size("hidden_size"), config.size("vocab_size"), tp, tied=tied)
    return Model(name, built, head, tied, family.inputs(config, tp))
