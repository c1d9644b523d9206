"""Builds a `Model` from vLLM's modules, on their weights where they lie."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import UnsupportedError
from ...kernels import experts_decode
from ...matrices import Matrix, format_of
from ...models.model import Layer, Model
from ...models.parts import Dense, Experts, FusedLinear
from ...operands import (
    AttentionWeights,
    ExpertWeights,
    GdnWeights,
    MtpNorms,
    Norm,
    Projection,
    RotaryTable,
    SharedExpert,
)
from ...ops import mixers
from ...spec import AttentionSpec, GdnSpec, MlpSpec, ModelSpec, ProjectionSpec, head_projection
from . import known
from .matrices import expert_matrices, linear_matrix, tensor_of
from .merged import MergedLinear, Part
from .rotary import table_of


class MtpInput(NamedTuple):
    """Joins a token's embedding with the model's state before it."""

    norms: MtpNorms
    fc: FusedLinear


@dataclass(frozen=True)
class Backbone:
    """One of vLLM's stacks of layers. The head of its `model` is for the plan, and lies on the embedding."""

    entry: Any  # whose call ours stands in for
    stack: Any
    model: Model
    holders: tuple[Any, ...]  # vLLM's modules that have each layer's cache
    rotary: RotaryTable
    norm: Norm
    mtp: MtpInput | None


def bind(host: nn.Module, positions: int) -> Backbone:
    """For sequences of up to so many positions. Raises `UnsupportedError`."""
    stack = next((each for each in host.modules() if known.name_of(each) in known.STACKS), None)
    if stack is None:
        raise UnsupportedError(f"{type(host).__name__} is not of a family whose layers in vLLM we know")
    try:
        return _Binder(stack, positions).backbone(known.entry_of(host, stack))
    except (AttributeError, LookupError, TypeError) as error:
        moved = f"this version builds {type(stack).__name__} in another way ({error})"
        raise UnsupportedError(moved) from None


@contextlib.contextmanager
def _in(name: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"{name}: {error.reasons[0]}") from None


class _Binder:
    def __init__(self, stack: Any, positions: int) -> None:
        known.check(stack.embed_tokens, "embedding")
        self.stack, self.table = stack, tensor_of(stack.embed_tokens, "weight", stack.norm.weight)
        self.hidden = self.table.shape[1]
        modules = {
            each
            for name, each in stack.named_modules()
            if name.endswith(".rotary_emb") or name == "rotary_emb"
        }
        if len(modules) != 1:
            raise UnsupportedError(f"its layers have {len(modules)} rotary embeddings")
        self.rotary = table_of(modules.pop(), self.table, positions)

    def backbone(self, entry: nn.Module) -> Backbone:
        stack, read = self.stack, []
        for index, layer in enumerate(stack.layers):
            with _in(name := f"layers.{index}"):
                read.append(self.layer(name, layer))
        specs, layers, holders = zip(*read, strict=True)
        experts = (
            each.feed_forward.weights.spec for each in layers if isinstance(each.feed_forward, Experts)
        )
        family, norm = known.STACKS[known.name_of(stack)], self.norm(stack.norm)
        spec = ModelSpec(family, self.hidden, len(self.table), specs, next(experts, None))
        head = self.fused(
            head_projection(self.hidden, 0), "", [Part(self.table, None, slice(0, len(self.table)))], norm
        )
        model = Model(spec, self.table, layers, head, spec.vocabulary)
        mtp = self.mtp() if hasattr(stack, "fc") else None
        return Backbone(entry, stack, model, holders, self.rotary, norm, mtp)

    def mtp(self) -> MtpInput:
        stack, spec = self.stack, ProjectionSpec("draft input", {"fc": self.hidden}, 2 * self.hidden)
        if len(stack.layers) != 1:
            raise UnsupportedError(f"its MTP head has {len(stack.layers)} layers")
        embedding, state = map(self.norm, (stack.pre_fc_norm_embedding, stack.pre_fc_norm_hidden))
        if not (embedding.offset and state.offset and embedding.eps == state.eps):
            raise UnsupportedError("its MTP head has other norms on its input than Qwen's")
        return MtpInput(MtpNorms(embedding, None, state), self.fused(spec, "", self.parts(stack.fc)))

    def layer(self, name: str, module: Any) -> tuple[AttentionSpec | GdnSpec, Layer, Any]:
        known.check(module, "layer")
        spec: AttentionSpec | GdnSpec
        weights: AttentionWeights | GdnWeights
        if hasattr(module, "linear_attn"):
            role, holder, last = "linear_attn", module.linear_attn, module.linear_attn.out_proj
            spec, weights, parts = self.gdn(holder)
        else:
            role, holder, last = "self_attn", module.self_attn.attn, module.self_attn.o_proj
            spec, weights, parts = self.attention(module.self_attn)
        if self.table.is_cuda:
            mixers.check_mixer(spec)
        mixer, (before, after) = f"{name}.{role}", spec.projections(self.hidden)
        layer = Layer(
            mixer_in=self.fused(before, f"{mixer}.", parts, self.norm(module.input_layernorm)),
            mixer_module=mixer,
            mixer=weights,
            mixer_out=self.fused(after, f"{mixer}.", self.parts(last)),
            feed_forward=self.feed_forward(
                f"{name}.mlp", module.mlp, self.norm(module.post_attention_layernorm)
            ),
        )
        return spec, layer, holder

    def attention(self, module: Any) -> tuple[AttentionSpec, AttentionWeights, list[Part]]:
        core = module.attn
        known.check(module, "attention")
        known.check(core, "attention core")
        known.check(core.impl, "attention backend")
        window, gated = core.impl.sliding_window[0] + 1, bool(getattr(module, "attn_output_gate", False))
        if window == 1:
            raise UnsupportedError("its sliding window is 1")
        spec = AttentionSpec(core.num_heads, core.num_kv_heads, core.head_size, window, gated)
        q_norm, k_norm = (
            self.norm(each) if (each := getattr(module, n, None)) else None for n in ("q_norm", "k_norm")
        )
        # A step takes its angles from vLLM's table, so the frequencies count only by their number.
        frequencies = self.table.new_zeros(len(self.rotary.axes), dtype=torch.float32)
        weights = AttentionWeights(frequencies, 1, core.impl.scale, q_norm, k_norm, gated, window)
        return spec, weights, self.parts(module.qkv_proj, *spec.projections(self.hidden)[0].outputs.values())

    def gdn(self, module: Any) -> tuple[GdnSpec, GdnWeights, list[Part]]:
        known.check(module, "GDN")
        known.check(module.norm, "gated norm")
        sizes = module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim
        spec = GdnSpec(*sizes, module.conv_kernel_size, module.gqa_interleaved_layout)

        def small(owner: Any, role: str) -> Tensor:
            return tensor_of(owner, role, self.table, torch.float32)

        weights = GdnWeights(
            a_log=small(module, "A_log"),
            dt_bias=small(module, "dt_bias"),
            scale=spec.key_dim**-0.5,
            conv_weight=small(module.conv1d, "weight").flatten(1),
            conv_bias=None if module.conv1d.bias is None else small(module.conv1d, "bias"),
            norm=Norm(small(module.norm, "weight"), module.norm.eps),
            interleaved=spec.interleaved,
        )
        if spec.interleaved:
            return spec, weights, [*self.parts(module.in_proj_qkvz), *self.parts(module.in_proj_ba)]
        qkv, z = self.parts(module.in_proj_qkvz, spec.channels, spec.values)
        b, a = self.parts(module.in_proj_ba, spec.value_heads, spec.value_heads)
        return spec, weights, [qkv, a, b, z]

    def feed_forward(self, name: str, module: Any, norm: Norm) -> Dense | Experts:
        if hasattr(module, "experts"):
            return Experts(name, self.experts(module, norm))
        if getattr(module, "expert_gate", None) is not None:
            raise UnsupportedError("its MLP has a gate")
        (*gate_up, down), (before, after) = self.mlp(module), MlpSpec(0).projections(self.hidden)
        return Dense(self.fused(before, f"{name}.", gate_up, norm), self.fused(after, f"{name}.", [down]))

    def mlp(self, module: Any) -> list[Part]:
        known.check(module, "MLP")
        known.check(getattr(module.act_fn, "act", module.act_fn), "activation")
        inner = module.down_proj.input_size
        return [*self.parts(module.gate_up_proj, inner, inner), *self.parts(module.down_proj)]

    def experts(self, module: Any, norm: Norm) -> ExpertWeights:
        runner, shared = module.experts, None
        known.check(module, "block of experts")
        known.check(runner, "runner of experts")
        known.check(runner.router, "router")
        if module.shared_expert is not None:
            gate, up, own_down = map(_without_bias, self.mlp(module.shared_expert))
            shared = SharedExpert(gate, up, own_down, self.router(module.shared_expert_gate))
        gate_up, down, up_first = expert_matrices(runner.routed_experts, self.table)
        choosing = runner.router.top_k, runner.router.renormalize
        weights = ExpertWeights(norm, self.router(module.gate), gate_up, down, shared, *choosing, up_first)
        if self.table.is_cuda:
            experts_decode.check_sizes(weights.spec, self.hidden)
        return weights

    def router(self, layer: Any) -> Tensor:
        if not isinstance(weight := _without_bias(*self.parts(layer)), Tensor):
            raise UnsupportedError("its router is quantized")
        return weight

    def norm(self, module: Any) -> Norm:
        known.check(module, "norm")
        offset = type(module).__name__ in known.OFFSET_NORMS
        return Norm(tensor_of(module, "weight", self.table), module.variance_epsilon, offset)

    def parts(self, layer: Any, *widths: int) -> list[Part]:
        """A linear layer's weight, whole or cut into those that vLLM has merged."""
        known.check(layer, "linear layer")
        known.check_method(layer.quant_method, "apply")
        matrix = linear_matrix(layer, self.table)
        bias = None if layer.bias is None else tensor_of(layer, "bias", self.table)
        ends, stored_as = [0, *accumulate(widths or [len(matrix)])], format_of(matrix)
        if ends[-1] != len(matrix):
            raise UnsupportedError(f"its {type(layer).__name__} has {len(matrix)} rows, not {ends[-1]}")
        if stored_as and any(rows and start % rows for start in ends[:-1] for rows in stored_as.rows_of()):
            raise UnsupportedError(f"the parts of its {type(layer).__name__} share scales")
        return [Part(matrix, bias, slice(*own)) for own in pairwise(ends)]

    def fused(
        self, spec: ProjectionSpec, prefix: str, parts: list[Part], norm: Norm | None = None
    ) -> FusedLinear:
        """A launch has its quantized weights first."""
        launched = sorted(range(len(parts)), key=lambda index: isinstance(parts[index].whole, Tensor))
        weights, biases = zip(*((parts[index].weight, parts[index].bias) for index in launched), strict=True)
        projection = Projection(weights, biases, norm, spec.gated, spec.residual)
        if self.table.is_cuda:
            projection.shape.check()
        names = [f"{prefix}{name}" for name in spec.outputs]
        order = () if launched == sorted(launched) else tuple(map(launched.index, range(len(parts))))
        if len({id(each.whole) for each in parts}) == len(parts) or projection.shape.quantized:
            return FusedLinear(spec.operation, tuple(names[i] for i in launched), projection, order=order)
        return MergedLinear.of(spec.operation, tuple(names), projection, parts)


def _without_bias(part: Part) -> Matrix:
    if part.bias is not None:
        raise UnsupportedError("its experts have a bias")
    return part.weight
