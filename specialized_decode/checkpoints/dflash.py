"""Reads a DFlash or DFlash2 checkpoint as data, and checks that it fits the model."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, UnsupportedError
from ..matrices import rows_of
from ..models.model import Layer, Model
from ..models.parts import Dense, FusedLinear
from ..models.rope import Rope, check_rope, check_rope_type
from ..operands import AttentionWeights, Norm
from ..ops.mixers import check_mixer
from ..spec import AttentionSpec, DrafterSpec, MlpSpec, ProjectionSpec
from ..speculative.dflash import BlockLayer, Conv, DFlashWeights, Selector
from .drafter_tensors import DrafterTensors, fused


class DFlashConfig:
    """A Qwen3 config. DFlash's own settings stand at its top, or under `dflash_config`."""

    def __init__(self, config: Any) -> None:
        self.qwen = config
        if not isinstance(own := getattr(config, "dflash_config", None) or {}, dict):
            raise InputError("its dflash_config must be an object")
        self._settings = vars(config) | own
        if self._settings.get("mask_token_id") is None:
            raise InputError("its config has no mask_token_id, so it is no DFlash drafter")
        self.mask_token, self.block = self.count("mask_token_id", least=0), self.count("block_size", 16, 2)
        for key in ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"):
            self.count(key)
        if odd := set(config.layer_types) - {"full_attention", "sliding_attention"}:
            raise UnsupportedError(f"its layer_types has {min(odd)!r:.40}")
        check_rope_type(config.rope_parameters["rope_type"])
        for key, wanted in (("hidden_act", "silu"), ("attention_bias", False)):
            if getattr(config, key) != wanted:
                raise UnsupportedError(f"its {key} is {getattr(config, key)!r:.40}, not {wanted}")

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        if type(value := self._settings.get(key, default)) is not int or value < least:
            raise InputError(f"its {key} must be an integer of {least} or more, not {value!r:.40}")
        return value

    def factor(self, key: str, default: float) -> float:
        value = default if self._settings.get(key) is None else self._settings[key]
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise InputError(f"its {key} must be a number from 0 up, not {value!r:.40}")
        return value

    def taps(self, model: Model) -> tuple[int, ...]:
        """The model's layers that it reads. Raises `InputError` if it was made for another model."""
        depth, own = len(model.layers), self.qwen.num_hidden_layers
        sizes = {"hidden_size": model.spec.hidden, "vocab_size": model.scored, "num_target_layers": depth}
        for key, size in sizes.items():
            if (found := self.count(key, size)) != size:
                raise InputError(f"it is for another model: its {key} is {found}, and the model's {size}")
        if self.mask_token >= model.spec.vocabulary:
            raise InputError(f"its mask_token_id, {self.mask_token}, is not in the model's vocabulary")
        evenly = (
            [round(1 + index * (depth - 4) / (own - 1)) for index in range(own)] if own > 1 else [depth // 2]
        )
        taps = self._settings.get("target_layer_ids") or evenly
        if not isinstance(taps, list) or not all(
            type(each) is int and 0 <= each < depth - 1 for each in taps
        ):
            raise InputError(f"its target_layer_ids must be layers from 0 to {depth - 2}, not {taps!r:.60}")
        return tuple(taps)

    def attention(self, index: int) -> tuple[AttentionSpec, bool]:
        """A layer's heads, and whether it is causal."""
        qwen = self.qwen
        slides = qwen.layer_types[index] == "sliding_attention"
        causal = slides if getattr(qwen, "is_causal", None) is None else bool(qwen.is_causal)
        window = self.count("sliding_window", least=2 if causal else self.block) if slides else 0
        if qwen.num_attention_heads % qwen.num_key_value_heads:
            raise InputError("its num_attention_heads is no multiple of its num_key_value_heads")
        return AttentionSpec(
            qwen.num_attention_heads, qwen.num_key_value_heads, qwen.head_dim, window
        ), causal


def read_dflash(tensors: DrafterTensors, config: DFlashConfig, taps: tuple[int, ...]) -> DFlashWeights:
    return _Reader(tensors, config).weights(taps)


class _Reader:
    def __init__(self, tensors: DrafterTensors, config: DFlashConfig) -> None:
        from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

        self.tensors, self.config, self.hidden = tensors, config, tensors.hidden
        self.is_second = tensors.has("layers.0.attention_conv", "base_kernel")
        with torch.device("cpu"):
            check_rope(rotary := Qwen3RotaryEmbedding(config.qwen))
        self.rope = Rope(rotary, tensors.device)
        if self.rope.follows_length:
            raise UnsupportedError(
                f"its rope type is {rotary.rope_type}, whose frequencies follow the length"
            )

    def weights(self, taps: tuple[int, ...]) -> DFlashWeights:
        config, hidden, count = self.config, self.hidden, self.config.qwen.num_hidden_layers
        specs = tuple(config.attention(index)[0] for index in range(count))
        if self.tensors.device.type == "cuda":
            check_mixer(specs[0])
        fc = self.tensors.linear(ProjectionSpec("draft fc", {"fc": hidden}, len(taps) * hidden), "")
        # All keys and values lie in one matrix, so that one launch gives the context of every layer.
        names = [f"layers.{index}.self_attn.{role}_proj" for index in range(count) for role in "kv"]
        size = specs[0].kv_heads * specs[0].head_dim
        stack = self.tensors.stack(names, size, hidden)
        own = ProjectionSpec("draft keys", {"k_proj": len(stack)}, hidden)
        context = fused(own, "layers.*.self_attn.", [stack], self.norm("hidden_norm"))
        views = [rows_of(stack, first, first + size) for first in range(0, len(stack), size)]
        layers = tuple(self.layer(index, views[2 * index : 2 * index + 2]) for index in range(count))
        norm, scale = self.norm("norm"), config.factor("input_embedding_scale", 1)
        selector = self.selector(norm) if self.is_second else None
        self.tensors.check_all_taken()
        spec = DrafterSpec(specs, taps=taps)
        return DFlashWeights(
            spec, config.block, config.mask_token, scale, fc, context, layers, norm, selector
        )

    def norm(self, name: str, size: int = 0) -> Norm:
        return Norm(self.tensors.tensor(name, "weight", size or self.hidden), self.config.qwen.rms_norm_eps)

    def layer(self, index: int, keys_and_values: list[Any]) -> BlockLayer:
        name, (spec, causal) = f"layers.{index}.", self.config.attention(index)
        attention, mlp = f"{name}self_attn.", f"{name}mlp."
        norms = self.norm(f"{name}input_layernorm"), self.norm(f"{name}post_attention_layernorm")
        first, second = (None, None) if self.is_second else norms
        qkv, out = spec.projections(self.hidden)
        gate_up, down = MlpSpec(self.config.qwen.intermediate_size).projections(self.hidden)
        q = self.tensors.matrix(f"{attention}q_proj", qkv.outputs["q_proj"], self.hidden)
        q_norm, k_norm = (self.norm(attention + each, spec.head_dim) for each in ("q_norm", "k_norm"))
        turned = self.rope.frequencies, self.rope.scale, spec.head_dim**-0.5, q_norm, k_norm
        layer = Layer(
            mixer_in=fused(qkv, attention, [q, *keys_and_values], first),
            mixer_module=attention[:-1],
            mixer=AttentionWeights(*turned, window=spec.window, causal=causal),
            mixer_out=self.last_of_part(out, attention),
            feed_forward=Dense(self.tensors.linear(gate_up, mlp, second), self.last_of_part(down, mlp)),
        )
        convs = map(self.conv, (f"{name}attention_conv", f"{name}mlp_conv"), norms)
        return BlockLayer(layer, tuple(convs) if self.is_second else ())

    def last_of_part(self, spec: ProjectionSpec, prefix: str) -> FusedLinear:
        return self.tensors.linear(replace(spec, residual=not self.is_second), prefix)

    def conv(self, name: str, norm: Norm) -> Conv:
        taps, group = self.config.count("conv_kernel_size"), self.config.count("conv_group_size")
        if self.hidden % group:
            raise InputError(f"its conv_group_size, {group}, does not divide its hidden_size")
        spec = ProjectionSpec(
            "draft conv", {"kernel_projection": 2 * taps * self.hidden // group}, self.hidden
        )
        base = self.tensors.tensor(name, "base_kernel", 2, taps, self.hidden)
        return Conv(norm, self.tensors.linear(spec, f"{name}."), base)

    def selector(self, norm: Norm) -> Selector:
        config, name, rank = self.config, "candidate_selector", self.config.count("selector_rank")

        def codebook(role: str) -> Tensor:
            """The published files leave out the ".weight"."""
            place = (name, role) if self.tensors.has(name, role) else (f"{name}.{role}", "weight")
            return self.tensors.tensor(*place, config.qwen.vocab_size, rank)

        spec = ProjectionSpec("draft selector", {"hidden_projection": rank}, self.hidden)
        return Selector(
            self.tensors.linear(spec, f"{name}.", norm),
            codebook("predecessor_codebook"),
            codebook("successor_codebook"),
            config.count("selector_top_k"),
            config.factor("output_multiplier", 1),
            config.factor("final_logit_softcapping", 0),
        )
