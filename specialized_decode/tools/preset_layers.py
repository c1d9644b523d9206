"""One layer of a preset, with random weights.

Importing transformers' models takes longer than timing that layer does.
"""

from typing import Any

import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..models.families import FAMILIES
from ..models.model import Layer, Model
from ..models.parts import Dense, Experts, FusedLinear
from ..operands import AttentionWeights, ExpertWeights, GdnWeights, Norm, Projection, SharedExpert
from ..ops.eligibility import step_refusal
from ..spec import AttentionSpec, GdnSpec, ModelSpec

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
}


def layer_kinds(preset: dict[str, Any]) -> list[str]:
    interval = preset.get("full_attention_interval", 1)
    return [
        "linear_attention" if (index + 1) % interval else "full_attention"
        for index in range(preset["num_hidden_layers"])
    ]


def one_layer(preset: dict[str, Any], kind: str, vocabulary: int, device: torch.device) -> Model:
    """It has the shapes that `bind` would find, but no module names."""
    if device.type == "cuda" and (reason := step_refusal(device)):
        raise UnsupportedError(reason)
    family, hidden = FAMILIES[_CLASSES[preset["model_type"]]], preset["hidden_size"]
    generator = torch.Generator(device).manual_seed(0)

    def draw(*size: int, std: float = 0.02) -> Tensor:
        return torch.empty(size, device=device, dtype=torch.bfloat16).normal_(std=std, generator=generator)

    def norm(width: int, offset: bool = family.norm_offset) -> Norm:
        return Norm(draw(width) + (not offset), preset.get("rms_norm_eps", 1e-6), offset)

    def from_stream(operation: str, *outputs: int, gated: bool = False) -> FusedLinear:
        return FusedLinear(
            operation,
            (),
            Projection(tuple(draw(n, hidden) for n in outputs), (None,) * len(outputs), norm(hidden), gated),
        )

    def to_stream(operation: str, inputs: int) -> FusedLinear:
        return FusedLinear(operation, (), Projection((draw(hidden, inputs),), (None,), residual=True))

    spec: AttentionSpec | GdnSpec
    mixer: AttentionWeights | GdnWeights
    if kind == "linear_attention":
        sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
        spec = GdnSpec(*(preset[f"linear_{name}"] for name in sizes))
        heads, width, conv = (
            spec.value_heads,
            spec.value_heads * spec.value_dim,
            draw(spec.channels, spec.conv_width, std=0.3),
        )
        mixer = GdnWeights(
            draw(heads, std=1),
            draw(heads, std=1),
            spec.key_dim**-0.5,
            conv,
            None,
            norm(spec.value_dim, False),
        )
        inputs = [spec.channels, heads, heads, width]
    else:
        spec = AttentionSpec(
            preset["num_attention_heads"], preset["num_key_value_heads"], dim := preset["head_dim"]
        )
        rope, width = preset["rope_parameters"], spec.heads * dim
        turned = int(dim * rope.get("partial_rotary_factor", 1))
        frequencies = rope["rope_theta"] ** -(torch.arange(0, turned, 2, device=device) / turned)
        q_norm, k_norm = (norm(dim) if family.qk_norm else None for _ in "qk")
        mixer = AttentionWeights(frequencies, 1.0, dim**-0.5, q_norm, k_norm, family.attention_gate)
        inputs = [width * (1 + family.attention_gate), *[spec.kv_heads * dim] * 2]
    feed_forward: Dense | Experts
    if count := preset.get("num_experts"):
        inner, own = preset["moe_intermediate_size"], preset["shared_expert_intermediate_size"]
        shared = SharedExpert(draw(own, hidden), draw(own, hidden), draw(hidden, own), draw(1, hidden))
        matrices = (draw(count, hidden), draw(count, 2 * inner, hidden), draw(count, hidden, inner))
        feed_forward = Experts(
            "", ExpertWeights(norm(hidden), *matrices, shared, preset["num_experts_per_tok"], True)
        )
    else:
        inner = preset["intermediate_size"]
        feed_forward = Dense(from_stream("gate and up", inner, inner, gated=True), to_stream("down", inner))
    layer = Layer(
        mixer_in=from_stream("in projection", *inputs),
        mixer_module="",
        mixer=mixer,
        mixer_out=to_stream("out projection", width),
        feed_forward=feed_forward,
    )
    head = from_stream("LM head", vocabulary)
    experts = feed_forward.weights.spec if isinstance(feed_forward, Experts) else None
    return Model(
        ModelSpec(family.name, hidden, vocabulary, (spec,), experts),
        head.projection.weights[0],
        (layer,),
        head,
        vocabulary,
    )
