"""One layer of a preset, with random weights.

Importing transformers' models takes longer than timing that layer does.
"""

from typing import Any

import torch
from torch import Tensor

from ..cost.fields import Fields
from ..models.families import FAMILIES
from ..models.model import Layer, Model
from ..models.parts import Dense, Experts, FusedLinear
from ..operands import AttentionWeights, ExpertWeights, GdnWeights, Norm, Projection, SharedExpert
from ..ops.eligibility import check_step_device
from ..spec import AttentionSpec, GdnSpec, MlpSpec, ModelSpec, ProjectionSpec, head_projection

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
}


def one_layer(preset: dict[str, Any], kind: str, vocabulary: int, device: torch.device) -> Model:
    """A model of one layer of this kind, with the shapes that `bind` would find but no module names."""
    if device.type == "cuda":
        check_step_device(device)
    family, hidden = FAMILIES[_CLASSES[preset["model_type"]]], preset["hidden_size"]
    generator = torch.Generator(device).manual_seed(0)

    def draw(*size: int, std: float = 0.02) -> Tensor:
        return torch.empty(size, device=device, dtype=torch.bfloat16).normal_(std=std, generator=generator)

    def norm(width: int, offset: bool = family.norm_offset) -> Norm:
        return Norm(draw(width) + (not offset), preset.get("rms_norm_eps", 1e-6), offset)

    def linear(spec: ProjectionSpec) -> FusedLinear:
        weights = tuple(draw(rows, spec.inputs) for rows in spec.outputs.values())
        before = None if spec.residual else norm(hidden)
        return FusedLinear(
            spec.operation, (), Projection(weights, (None,) * len(weights), before, spec.gated, spec.residual)
        )

    spec: AttentionSpec | GdnSpec
    mixer: AttentionWeights | GdnWeights
    if kind == "linear_attention":
        spec = GdnSpec.from_config(Fields(preset).size, interleaved=family.interleaved_gdn)
        conv = draw(spec.channels, spec.conv_width, std=0.3)
        mixer = GdnWeights(
            a_log=draw(spec.value_heads, std=1),
            dt_bias=draw(spec.value_heads, std=1),
            scale=spec.key_dim**-0.5,
            conv_weight=conv,
            norm=norm(spec.value_dim, False),
            interleaved=spec.interleaved,
        )
    else:
        spec = AttentionSpec.from_config(Fields(preset).size, gated=family.attention_gate)
        rope, dim = preset["rope_parameters"], spec.head_dim
        turned = int(dim * rope.get("partial_rotary_factor", 1))
        frequencies = rope["rope_theta"] ** -(torch.arange(0, turned, 2, device=device) / turned)
        q_norm, k_norm = (norm(dim) if family.qk_norm else None for _ in "qk")
        mixer = AttentionWeights(frequencies, 1.0, dim**-0.5, q_norm, k_norm, spec.gated)
    feed_forward: Dense | Experts
    if count := preset.get("num_experts"):
        inner, own = preset["moe_intermediate_size"], preset["shared_expert_intermediate_size"]
        shared = SharedExpert(draw(own, hidden), draw(own, hidden), draw(hidden, own), draw(1, hidden))
        matrices = (draw(count, hidden), draw(count, 2 * inner, hidden), draw(count, hidden, inner))
        feed_forward = Experts(
            "", ExpertWeights(norm(hidden), *matrices, shared, preset["num_experts_per_tok"], True)
        )
    else:
        feed_forward = Dense(*map(linear, MlpSpec(preset["intermediate_size"]).projections(hidden)))
    mixer_in, mixer_out = map(linear, spec.projections(hidden))
    layer = Layer(mixer_in, "", mixer, mixer_out, feed_forward)
    head = linear(head_projection(hidden, vocabulary))
    experts = feed_forward.weights.spec if isinstance(feed_forward, Experts) else None
    return Model(
        ModelSpec(family.name, hidden, vocabulary, (spec,), experts),
        head.projection.tensors[0],
        (layer,),
        head,
        vocabulary,
    )
