"""Reads the weights of single modules in place, and notes every reason why one cannot be read."""

from typing import Any

import torch
from torch import Tensor

from ..kernels import experts_decode
from ..kernels.tiling import shape_misfit
from ..operands import AttentionWeights, ExpertWeights, GdnWeights, Norm, Projection, SharedExpert
from ..ops import eligibility
from ..spec import AttentionSpec, GdnSpec
from .families import Family
from .rope import Rope

WHOLE = "the model"
_SHARED = ("shared_expert.gate_proj", "shared_expert.up_proj", "shared_expert.down_proj", "shared_expert_gate")


class Reader:
    """What cannot be read goes into `refusals` by its module's name, and the reading goes on to find the other reasons."""

    def __init__(self, host: Any, family: Family, like: Tensor) -> None:
        """`like` has the model's device and dtype."""
        self.host, self.family, self.like = host, family, like
        self.config, self.on_gpu = host.get_submodule(family.stack).config, like.device.type != "cpu"
        self.refusals: dict[str, str] = {}

    def refuse(self, name: str, reason: str | None) -> None:
        if reason is not None:
            self.refusals.setdefault(name or WHOLE, reason)

    def attention(self, name: str, rope: Rope) -> tuple[AttentionSpec, AttentionWeights]:
        module, config = self.host.get_submodule(name), self.config
        if module.training and module.attention_dropout:
            self.refuse(name, "it is in training mode, with dropout")
        window = getattr(module, "sliding_window", getattr(config, "sliding_window", None)) if self.family.windowed else None
        if window is not None and window < 2:
            self.refuse(name, f"its sliding window is {window}")
        spec = AttentionSpec(config.num_attention_heads, config.num_key_value_heads, module.head_dim, window or 0)
        q_norm, k_norm = (self.norm(f"{name}.{each}") if self.family.qk_norm else None for each in ("q_norm", "k_norm"))
        gated = self.family.attention_gate
        return spec, AttentionWeights(rope.frequencies, rope.scale, module.scaling, q_norm, k_norm, gated, spec.window)

    def gdn(self, name: str) -> tuple[GdnSpec, GdnWeights]:
        module, conv = self.host.get_submodule(name), f"{name}.conv1d"
        small = tuple(dict.fromkeys([self.like.dtype, torch.float32]))
        spec = GdnSpec(module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim, module.conv_kernel_size)
        conv_weight = self.tensor(conv, "weight", small)
        return spec, GdnWeights(
            a_log=self.tensor(name, "A_log", small),
            dt_bias=self.tensor(name, "dt_bias", small),
            scale=spec.key_dim**-0.5,
            conv_weight=conv_weight.detach().flatten(1),
            conv_bias=None if module.conv1d.bias is None else self.tensor(conv, "bias", (conv_weight.dtype,)),
            norm=Norm(self.tensor(f"{name}.norm", "weight", small), module.norm.variance_epsilon),
            interleaved=self.family.interleaved_gdn,
        )

    def experts(self, name: str, norm: str) -> ExpertWeights:
        block, shared, own = self.host.get_submodule(name), None, f"{name}.experts"
        self.refuse(own, eligibility.quantization_refusal(block.experts))
        gate_up, down = (self.tensor(own, role, aligned=True) for role in ("gate_up_proj", "down_proj"))
        self.refuse(own, eligibility.experts_refusal(block.experts))
        if own not in self.refusals:
            self.activation(own)
        if hasattr(block, "shared_expert"):
            self.activation(f"{name}.shared_expert")
            shared = SharedExpert(*(self.linear(f"{name}.{part}", with_bias=False) for part in _SHARED))
        router = self.tensor(f"{name}.gate", "weight", aligned=True)
        normalizes = getattr(block.gate, "norm_topk_prob", True)
        weights = ExpertWeights(self.norm(norm), router, gate_up, down, shared, getattr(block.gate, "top_k", 0), normalizes)
        if not self.refusals:
            spec, hidden = weights.spec, router.shape[1]
            if (gate_up.shape, down.shape) != ((spec.count, 2 * spec.inner, hidden), (spec.count, hidden, spec.inner)):
                self.refuse(own, "its matrices do not fit its router")
            if self.on_gpu:
                self.refuse(own, experts_decode.misfit(spec, hidden))
        return weights

    def activation(self, name: str) -> None:
        if (kind := type(getattr(self.host.get_submodule(name), "act_fn", None)).__name__) not in ("SiLU", "SiLUActivation"):
            self.refuse(name, f"its activation is {kind}, not SiLU")

    def projection(self, names: tuple[str, ...], norm: str | None, *, gated: bool, residual: bool) -> Projection:
        weights = tuple(map(self.linear, names))
        biases = tuple(getattr(self.host.get_submodule(name), "bias", None) for name in names)
        projection = Projection(weights, biases, self.norm(norm) if norm else None, gated, residual)
        if self.on_gpu and not self.refusals:
            self.refuse(names[0], shape_misfit(projection.shape))
        return projection

    def linear(self, name: str, *, with_bias: bool = True) -> Tensor:
        module = self.host.get_submodule(name)
        self.refuse(name, eligibility.linear_refusal(module, self.like.dtype))
        if not with_bias and getattr(module, "bias", None) is not None:
            self.refuse(name, "it has a bias")
        return self.tensor(name, "weight", aligned=True)

    def norm(self, name: str) -> Norm:
        module = self.host.get_submodule(name)
        eps = getattr(module, "eps" if self.family.norm_offset else "variance_epsilon", None)
        if not type(module).__name__.endswith("RMSNorm") or eps is None:
            self.refuse(name, f"it is a {type(module).__name__}, not the family's RMSNorm")
        return Norm(self.tensor(name, "weight", aligned=True), eps or 0, self.family.norm_offset)

    def tensor(self, name: str, role: str, dtypes: tuple[torch.dtype, ...] = (), *, aligned: bool = False) -> Tensor:
        """The parameter itself, not an alias, so that moving the model frees its memory."""
        if name not in self.refusals:
            tensor: Any = getattr(self.host.get_submodule(name), role, None)
            self.refuse(name, eligibility.tensor_refusal(tensor, role, dtypes or (self.like.dtype,)))
        if name in self.refusals:
            return self.like  # stands in, so that the reading can go on
        if aligned and self.on_gpu:
            self.refuse(name, eligibility.alignment_refusal(tensor, role))
        return tensor
