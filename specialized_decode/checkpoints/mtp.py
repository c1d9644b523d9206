"""Reads a checkpoint's MTP head, which transformers leaves out."""

import re
from typing import Any

from torch import Tensor

from ..errors import UnsupportedError
from ..kernels import experts_decode
from ..matrices import Matrix, format_of
from ..models.model import Layer
from ..models.parts import Dense, Experts
from ..operands import AttentionWeights, ExpertWeights, MtpNorms, Norm, SharedExpert
from ..spec import AttentionSpec, MlpSpec, ProjectionSpec
from ..speculative.mtp import MtpWeights
from .drafter_tensors import DrafterTensors
from .survey import EXPERT_ROLES

HEAD = re.compile(r"(model\.)?mtp\.")  # the start of its tensors' names


def read_head(tensors: DrafterTensors, config: Any, spec: AttentionSpec) -> MtpWeights:
    """`config` and `spec` are the model's, whose last attention layer the head's is built like."""

    def norm(name: str, size: int = tensors.hidden) -> Norm:
        return Norm(tensors.tensor(name, "weight", size), config.rms_norm_eps, offset=True)

    prefix, hidden = "model.mtp." if tensors.has("model.mtp.norm", "weight") else "mtp.", tensors.hidden
    layer, attention = f"{prefix}layers.0.", f"{prefix}layers.0.self_attn"
    norms = MtpNorms(
        *(norm(prefix + name) for name in ("pre_fc_norm_embedding", "norm", "pre_fc_norm_hidden"))
    )
    fc = tensors.linear(ProjectionSpec("draft fc", {"fc": hidden}, 2 * hidden), prefix)
    q_norm, k_norm = (norm(f"{attention}.{name}", spec.head_dim) for name in ("q_norm", "k_norm"))
    qkv, out = spec.projections(hidden)
    found = Layer(
        mixer_in=tensors.linear(qkv, f"{attention}.", norm(f"{layer}input_layernorm")),
        mixer_module=attention,
        mixer=AttentionWeights(q_norm.weight[:0], 1, spec.head_dim**-0.5, q_norm, k_norm, spec.gated),
        mixer_out=tensors.linear(out, f"{attention}."),
        feed_forward=_feed_forward(tensors, config, f"{layer}mlp", norm(f"{layer}post_attention_layernorm")),
    )
    tensors.check_all_taken()
    return MtpWeights(spec, norms, fc, found)


def _feed_forward(tensors: DrafterTensors, config: Any, name: str, norm: Norm) -> Dense | Experts:
    if not tensors.has(f"{name}.gate", "weight"):
        gate_up, down = MlpSpec(config.intermediate_size).projections(tensors.hidden)
        return Dense(tensors.linear(gate_up, f"{name}.", norm), tensors.linear(down, f"{name}."))
    weights = ExpertWeights(
        norm,
        tensors.tensor(f"{name}.gate", "weight", config.num_experts, tensors.hidden),
        *_experts(tensors, f"{name}.experts", config.num_experts, config.moe_intermediate_size),
        _shared_expert(tensors, f"{name}.shared_expert", config.shared_expert_intermediate_size),
        config.num_experts_per_tok,
        getattr(config, "norm_topk_prob", True),
    )
    if tensors.device.type == "cuda":
        experts_decode.check_sizes(weights.spec, tensors.hidden)
    return Experts(name, weights)


def _experts(tensors: DrafterTensors, name: str, count: int, inner: int) -> tuple[Matrix, Matrix]:
    """Qwen3.6 stores them fused, and the others one by one."""
    hidden = tensors.hidden
    if tensors.has(name, "gate_up_proj"):
        fused = tensors.tensor(name, "gate_up_proj", count, 2 * inner, hidden)
        return fused, tensors.tensor(name, "down_proj", count, hidden, inner)
    names = [[f"{name}.{index}.{role}" for role in EXPERT_ROLES] for index in range(count)]
    gate_up = tensors.stack([each for three in names for each in three[:2]], inner, hidden)
    down = tensors.stack([three[2] for three in names], hidden, inner)
    return _by_expert(gate_up, count), _by_expert(down, count)


def _by_expert(stack: Matrix, count: int) -> Matrix:
    return stack.unflatten(0, (count, -1)) if isinstance(stack, Tensor) else stack


def _shared_expert(tensors: DrafterTensors, name: str, inner: int) -> SharedExpert:
    gate, up = (tensors.matrix(f"{name}.{role}", inner, tensors.hidden) for role in EXPERT_ROLES[:2])
    if format_of(gate) != format_of(up):
        raise UnsupportedError(f"the gate and up projections of {name} are not in one format")
    down = tensors.matrix(f"{name}.down_proj", tensors.hidden, inner)
    return SharedExpert(gate, up, down, tensors.tensor(f"{name}_gate", "weight", 1, tensors.hidden))
