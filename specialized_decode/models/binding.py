"""Reads a transformers model into a `Model`, in place, or gathers every reason why it cannot be."""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UnsupportedError
from ..kernels.tiling import shape_misfit
from ..operands import AttentionWeights, GdnWeights, Norm, Projection
from ..ops import eligibility, mixers
from ..spec import AttentionSpec, GdnSpec, ModelSpec
from .families import KNOWN, Family, family_of
from .model import Layer, Model, Site

_FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # the others change their frequencies with the length
WHOLE = "the model"


class BindingError(UnsupportedError):
    """`refusals` maps a module's name, or `WHOLE`, to what keeps the step from being ours."""

    def __init__(self, *reasons: str, refusals: dict[str, str] | None = None) -> None:
        super().__init__(*reasons)
        self.refusals = refusals or {}


def bind(host: nn.Module) -> Model:
    refusals: dict[str, str] = {}
    if (family := family_of(host)) is None:
        refusals[WHOLE] = f"{type(host).__name__} is not a causal model of a known family ({KNOWN})"
    else:
        try:
            model = _Reader(host, family, refusals).model()
        except AttributeError as error:  # a module was swapped for another kind, or transformers has moved something
            refusals.setdefault(WHOLE, f"it is not built as {family.name} models are ({error})")
        if not refusals:
            return model
    raise BindingError(*(f"{name} stays stock: {reason}" for name, reason in refusals.items()), refusals=refusals)


def modules_of_step(host: nn.Module) -> dict[str, nn.Module]:
    """The modules that a text step would call. A vision tower is none of them."""
    if (family := family_of(host)) is None:
        return {}
    inside = (f"{family.stack}.", "lm_head.")
    return {
        name: module
        for name, module in host.named_modules(remove_duplicate=False)
        if not name or f"{name}.".startswith(inside) or family.stack.startswith(f"{name}.")
    }


class _Reader:
    """Each method reads one part. What cannot be read is noted, and the reading goes on to find the other reasons."""

    def __init__(self, host: Any, family: Family, refusals: dict[str, str]) -> None:
        self.host, self.family, self.refusals = host, family, refusals
        self.stack = host.get_submodule(family.stack)
        self.config = self.stack.config
        self.embedding = self.stack.embed_tokens.weight
        self.on_gpu = self.embedding.device.type != "cpu"
        self.dtype = torch.bfloat16 if self.on_gpu else self.embedding.dtype
        self.small_dtypes = tuple(dict.fromkeys([self.dtype, torch.float32]))

    def refuse(self, name: str, reason: str | None) -> None:
        if reason is not None:
            self.refusals.setdefault(name or WHOLE, reason)

    def model(self) -> Model:
        config, stack, prefix = self.config, self.stack, self.family.stack
        if self.on_gpu:
            self.refuse(WHOLE, eligibility.device_refusal(self.embedding.device))
            if self.embedding.dtype != self.dtype:
                self.refuse(WHOLE, f"its weights are {eligibility.name_of(self.embedding.dtype)}, not bfloat16")
        if self.refusals:  # every module would only repeat it
            raise BindingError(f"{WHOLE} stays stock: {self.refusals[WHOLE]}", refusals=self.refusals)
        if config.hidden_act not in ("silu", "swish"):
            self.refuse(WHOLE, f"its activation is {config.hidden_act}, not SiLU")
        if not getattr(config, "is_causal", True):
            self.refuse(WHOLE, "its attention is not causal")
        if torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks:
            self.refuse(WHOLE, "a global forward hook is registered")
        if stack.rotary_emb.rope_type not in _FIXED_ROPES:
            self.refuse(f"{prefix}.rotary_emb", f"its rope type is {stack.rotary_emb.rope_type}")
        if stack.embed_tokens.max_norm is not None:
            self.refuse(f"{prefix}.embed_tokens", "it renormalizes its rows")
        self.frequencies = stack.rotary_emb.inv_freq.to(self.embedding.device, torch.float32).contiguous()

        names = [f"{prefix}.layers.{i}" for i in range(min(config.num_hidden_layers, len(stack.layers)))]
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(names)
        layers = [self.layer(name, kind) for name, kind in zip(names, kinds, strict=False)]
        embedding = self.tensor(f"{prefix}.embed_tokens", "weight", aligned=True)
        head = self.site("LM head", "", "lm_head", norm=f"{prefix}.norm")
        for name, module in modules_of_step(self.host).items():
            self.refuse(name, eligibility.bypass_refusal(module))
        if head.projection.shape.width > len(embedding):
            self.refuse("lm_head", "it scores tokens that have no embedding")
        vocabulary, hidden = embedding.shape
        spec = ModelSpec(self.family.name, hidden, config.intermediate_size, vocabulary, tuple(spec for spec, _ in layers))
        return Model(spec, embedding, tuple(layer for _, layer in layers), head)

    def layer(self, name: str, kind: str) -> tuple[AttentionSpec | GdnSpec, Layer]:
        spec: AttentionSpec | GdnSpec
        weights: AttentionWeights | GdnWeights
        if kind == "linear_attention":
            mixer, inputs, output = f"{name}.linear_attn", "in_proj_qkv in_proj_a in_proj_b in_proj_z", "out_proj"
            spec, weights = self.gdn(mixer)
        else:
            mixer, inputs, output = f"{name}.self_attn", "q_proj k_proj v_proj", "o_proj"
            spec, weights = self.attention(mixer)
            self.refuse(mixer, None if kind == "full_attention" else f"it is {kind}")
        if self.on_gpu:
            self.refuse(mixer, mixers.misfit(spec))
        if type(activation := self.host.get_submodule(f"{name}.mlp.act_fn")).__name__ not in ("SiLU", "SiLUActivation"):
            self.refuse(f"{name}.mlp", f"its activation is {type(activation).__name__}, not SiLU")
        return spec, Layer(
            mixer_in=self.site("in projection", mixer, inputs, norm=f"{name}.input_layernorm"),
            mixer_module=mixer,
            mixer=weights,
            mixer_out=self.site("out projection", mixer, output, residual=True),
            gate_up=self.site(
                "gate and up", f"{name}.mlp", "gate_proj up_proj", norm=f"{name}.post_attention_layernorm", gated=True
            ),
            down=self.site("down", f"{name}.mlp", "down_proj", residual=True),
        )

    def attention(self, name: str) -> tuple[AttentionSpec, AttentionWeights]:
        module = self.host.get_submodule(name)
        if module.training and module.attention_dropout:
            self.refuse(name, "it is in training mode, with dropout")
        spec = AttentionSpec(self.config.num_attention_heads, self.config.num_key_value_heads, module.head_dim)
        q_norm, k_norm = (self.norm(f"{name}.{each}") if self.family.qk_norm else None for each in ("q_norm", "k_norm"))
        rotary_scale = float(self.stack.rotary_emb.attention_scaling)
        return spec, AttentionWeights(self.frequencies, rotary_scale, module.scaling, q_norm, k_norm, self.family.attention_gate)

    def gdn(self, name: str) -> tuple[GdnSpec, GdnWeights]:
        module, conv, small = self.host.get_submodule(name), f"{name}.conv1d", self.small_dtypes
        spec = GdnSpec(module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim, module.conv_kernel_size)
        conv_weight = self.tensor(conv, "weight", small)
        return spec, GdnWeights(
            a_log=self.tensor(name, "A_log", small),
            dt_bias=self.tensor(name, "dt_bias", small),
            scale=spec.key_dim**-0.5,
            conv_weight=conv_weight.detach().flatten(1),
            conv_bias=None if module.conv1d.bias is None else self.tensor(conv, "bias", (conv_weight.dtype,)),
            norm=Norm(self.tensor(f"{name}.norm", "weight", small), module.norm.variance_epsilon),
        )

    def site(
        self, operation: str, parent: str, children: str, *, norm: str | None = None, gated: bool = False, residual: bool = False
    ) -> Site:
        names = tuple(f"{parent}.{child}".lstrip(".") for child in children.split())
        for name in names:
            self.refuse(name, eligibility.linear_refusal(self.host.get_submodule(name), self.dtype))
        weights = tuple(self.tensor(name, "weight", aligned=True) for name in names)
        biases = tuple(getattr(self.host.get_submodule(name), "bias", None) for name in names)
        projection = Projection(weights, biases, self.norm(norm) if norm else None, gated, residual)
        if self.on_gpu:
            self.refuse(names[0], shape_misfit(projection.shape))
        return Site(operation, names, projection)

    def norm(self, name: str) -> Norm:
        module = self.host.get_submodule(name)
        if not type(module).__name__.endswith("RMSNorm"):
            self.refuse(name, f"it is a {type(module).__name__}, not the family's RMSNorm")
        eps = module.eps if self.family.norm_offset else module.variance_epsilon
        return Norm(self.tensor(name, "weight", aligned=True), eps, self.family.norm_offset)

    def tensor(self, name: str, role: str, dtypes: tuple[torch.dtype, ...] = (), *, aligned: bool = False) -> Tensor:
        """The parameter itself, not an alias, so that moving the model frees its memory."""
        tensor: Any = getattr(self.host.get_submodule(name), role, None)
        self.refuse(name, eligibility.tensor_refusal(tensor, role, dtypes or (self.dtype,)))
        if name in self.refusals:
            return self.embedding  # stands in, so that the reading can go on
        if tensor.device != self.embedding.device:
            self.refuse(name, f"its {role} is on {tensor.device}, and the embedding on {self.embedding.device}")
        if aligned and self.on_gpu:
            self.refuse(name, eligibility.alignment_refusal(tensor, role))
        return tensor
