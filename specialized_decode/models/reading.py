"""Reads single modules in place, once their code is proven, and notes every reason why one cannot be read.

Sizes and scalars come from the modules, as transformers' code takes them, and are checked against each other.
"""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from ..errors import UnsupportedError, unsupported_reason
from ..kernels import experts_decode
from ..matrices import Matrix, format_of
from ..operands import AttentionWeights, ExpertWeights, GdnWeights, LowRank, Norm, Projection, SharedExpert
from ..ops import eligibility
from ..spec import AttentionSpec, GdnSpec
from . import lora
from .copies import WeightCopies
from .families import Family
from .proof.judge import Judge
from .proof.source import identity_of
from .quantized.matrices import expert_matrices, is_quantized, linear_matrix
from .rope import Rope

P = ParamSpec("P")
T = TypeVar("T")

WHOLE = "the model"
_SILU = ("SiLUActivation", "SiLU")
_ATTENTION = {  # transformers' own attention functions, each after the mask function that it needs
    ("eager_mask", None),
    ("sdpa_mask", "sdpa_attention_forward"),
    ("flash_attention_mask", "flash_attention_forward"),
    ("flex_attention_mask", "flex_attention_forward"),
}
_EXPERTS = (
    None,
    *(
        f"{name}_experts_forward"
        for name in ("auto", "batched_mm", "grouped_mm", "deepgemm_bf16", "sonicmoe")
    ),
)


class Reader:
    """Reads a model's modules. One that cannot be read goes into `unsupported`, and the reading goes on."""

    def __init__(
        self, host: Any, family: Family, like: Tensor, judge: Judge, copies: WeightCopies | None
    ) -> None:
        """`like` has the model's device, dtype and width. With `copies`, its weights may be FP32."""
        self.family, self.like, self.judge, self.copies = family, like, judge, copies
        self.modules: dict[str, Any] = dict(host.named_modules(remove_duplicate=False))
        self.stack = self.modules[family.stack]
        self.config, self.hidden, self.on_gpu = self.stack.config, like.shape[1], like.device.type != "cpu"
        self.unsupported: dict[str, str] = {}  # each module's first reason, by its name

    def note(self, name: str, reason: str) -> None:
        self.unsupported.setdefault(name or WHOLE, reason)

    def check(self, name: str, check: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Runs a check for the module of that name. Gives its result, or notes its reason and gives None."""
        try:
            return check(*args, **kwargs)
        except UnsupportedError as error:
            self.note(name, error.reasons[0])
            return None

    def proven(self, name: str, *classes: str) -> Any:
        """The module of that name, which is noted unless it computes what one of those classes does."""
        self.check(name, self.judge.check_stand_in, module := self.reached(name), *classes)
        return module

    def reached(self, name: str) -> Any:
        """The module of that name, whose parent is noted if it would call another."""
        module, (parent, _, child) = self.modules[name], name.rpartition(".")
        if getattr(self.modules[parent], child, module) is not module:
            self.note(parent, f"its {child} is hidden by an attribute of that name")
        return module

    def own(self, name: str, role: str) -> Any:
        return self.proven(name, self.family.class_of(role))

    def attention(self, name: str, rope: Rope, window: int | None) -> tuple[AttentionSpec, AttentionWeights]:
        """Reads an attention module. `window` is that of the layer's mask."""
        module, family, config = self.own(name, "Attention"), self.family, self.config
        self.attention_function(name, module)
        if module.training and module.attention_dropout:
            self.note(name, "it is in training mode, with dropout; call eval()")
        if module.is_causal is not True:
            self.note(name, "it is not causal")
        if family.windows != "none" and getattr(module, "sliding_window", window) != window:
            self.note(name, f"its sliding_window is {module.sliding_window}, and that of its mask {window}")
        if window is not None and window < 2:
            self.note(name, f"its sliding window is {window}")
        size, rotated = module.head_dim, 2 * len(rope.frequencies)
        per_head = size * (2 if family.attention_gate else 1)
        heads = self.width(f"{name}.q_proj", config.num_attention_heads * per_head) // per_head
        kv_heads = self.width(f"{name}.k_proj", config.num_key_value_heads * size) // size
        if not heads or heads != kv_heads * module.num_key_value_groups:
            self.note(
                name, f"it has {heads} heads and {kv_heads} key heads; set its num_key_value_groups to fit"
            )
        if rotated > size or (rotated < size and not family.hybrid):
            self.note(name, f"its heads have {size} features, and the rotary embedding {rotated}")
        q_norm, k_norm = (
            self.norm(f"{name}.{each}", size) if family.qk_norm else None for each in ("q_norm", "k_norm")
        )
        scale, window = self.number(name, "scaling"), window or 0
        if not scale > 0:
            self.note(name, f"its scaling is {scale}")
        weights = AttentionWeights(
            rope.frequencies, rope.scale, scale, q_norm, k_norm, family.attention_gate, window
        )
        return AttentionSpec(heads, kv_heads, size, window, family.attention_gate), weights

    def attention_function(self, name: str, module: Any) -> None:
        mask, function = self.chosen(self.family.stack, self.stack), self.chosen(name, module)
        key = module.config._attn_implementation
        from_elsewhere = "/" in str(key) and not key.startswith("kernels-community/")
        if (mask, function) not in _ATTENTION or from_elsewhere:
            self.note(
                name, f'its attn_implementation "{key}" is not one of transformers\' own; choose "sdpa"'
            )

    def chosen(self, name: str, module: nn.Module) -> str | None:
        """The function that a module takes from its registry."""
        registries = self.judge.proof(type(module)).registries
        return self.check(name, self.judge.chosen, module, registries[0]) if registries else None

    def gdn(self, name: str) -> tuple[GdnSpec, GdnWeights]:
        module, conv, norm = self.own(name, "GatedDeltaNet"), f"{name}.conv1d", f"{name}.norm"
        small = tuple(dict.fromkeys([self.like.dtype, torch.float32]))
        spec = GdnSpec(
            module.num_k_heads,
            module.num_v_heads,
            module.head_k_dim,
            module.head_v_dim,
            module.conv_kernel_size,
            self.family.interleaved_gdn,
        )
        sizes = (spec.key_heads * spec.key_dim, spec.values, (spec.conv_width,))
        stated = (module.key_dim, module.value_dim, self.proven(conv, "Conv1d").kernel_size)
        if stated != sizes or spec.value_heads % spec.key_heads:
            self.note(name, "its numbers of heads and its sizes do not fit together")
        self.silu_by_name(name, module.activation)
        self.silu_by_name(norm, self.own(norm, "RMSNormGated").activation)
        conv_weight = self.tensor(conv, "weight", (spec.channels, 1, spec.conv_width), small)
        bias = (
            None
            if module.conv1d.bias is None
            else self.tensor(conv, "bias", (spec.channels,), (conv_weight.dtype,))
        )
        return spec, GdnWeights(
            a_log=self.tensor(name, "A_log", (spec.value_heads,), small),
            dt_bias=self.tensor(name, "dt_bias", (spec.value_heads,), small),
            scale=spec.key_dim**-0.5,
            conv_weight=conv_weight.detach().flatten(1),
            conv_bias=bias,
            norm=Norm(
                self.tensor(norm, "weight", (spec.value_dim,), small), self.number(norm, "variance_epsilon")
            ),
            interleaved=spec.interleaved,
        )

    def experts(self, name: str, norm: str) -> ExpertWeights:
        own, shared, hidden = f"{name}.experts", None, self.hidden
        self.own(name, "SparseMoeBlock")
        gate, experts = self.own(f"{name}.gate", "TopKRouter"), self.modules[own]
        router = self.tensor(f"{name}.gate", "weight", (None, hidden), aligned=True)
        read = self.quantized_experts if is_quantized(experts) else self.plain_experts
        gate_up, down = read(own, len(router))
        if self.family.hybrid:
            shared = self.shared_expert(name)
        normalizes = "norm_topk_prob" not in self.judge.proof(type(gate)).called or bool(gate.norm_topk_prob)
        weights = ExpertWeights(
            self.norm(norm, hidden), router, gate_up, down, shared, getattr(gate, "top_k", 0), normalizes
        )
        if not self.unsupported:
            if type(gate.top_k) is not int or not 0 < gate.top_k <= len(router) == experts.num_experts:
                self.note(own, "its num_experts and its router's top_k do not fit its matrices")
            elif self.on_gpu:
                self.check(own, experts_decode.check_sizes, weights.spec, hidden)
        return weights

    def plain_experts(self, name: str, count: int) -> tuple[Matrix, Matrix]:
        self.check(name, eligibility.check_experts, self.modules[name])
        module = self.own(name, "Experts")
        if name not in self.unsupported:
            self.experts_function(name, module)
        down = self.tensor(name, "down_proj", (count or None, self.hidden, None), aligned=True)
        size = len(down), 2 * down.shape[-1], self.hidden
        return self.tensor(name, "gate_up_proj", size, aligned=True), down

    def quantized_experts(self, name: str, count: int) -> tuple[Matrix, Matrix]:
        found = self.check(name, expert_matrices, self.reached(name), self.like, self.judge)
        if found is None:
            return self.like, self.like
        self.silu(name)
        gate_up, down = found
        if gate_up.shape != (2 * count * down.shape[1], self.hidden) or len(down) != count * self.hidden:
            self.note(name, "its matrices do not fit its router")
        return found

    def experts_function(self, name: str, module: Any) -> None:
        if self.chosen(name, module) not in _EXPERTS:
            self.note(name, "its experts_implementation is not one of transformers' own")
        gating = identity_of(self.judge.reads.attribute(type(module), "_apply_gate"), "transformers")
        if gating is None or gating[1] != "_default_apply_gate":
            self.note(name, "it has an _apply_gate of its own")
        self.silu(name)

    def shared_expert(self, block: str) -> SharedExpert:
        name, hidden = f"{block}.shared_expert", self.hidden
        self.mlp(name)
        gate = self.linear(f"{name}.gate_proj", None, hidden, with_bias=False)
        up = self.linear(f"{name}.up_proj", len(gate) or None, hidden, with_bias=False)
        down = self.linear(f"{name}.down_proj", hidden, len(gate) or None, with_bias=False)
        router = self.linear(f"{block}.shared_expert_gate", 1, hidden, with_bias=False)
        if not self.unsupported and format_of(gate) != format_of(up):
            self.note(name, "its gate and up projections are not in one format")
        if not isinstance(router, Tensor):
            self.note(
                f"{block}.shared_expert_gate", "it is quantized, and the experts' kernels read it plain"
            )
            router = self.like
        return SharedExpert(gate, up, down, router)

    def mlp(self, name: str) -> None:
        self.own(name, "MLP")
        if name not in self.unsupported:
            self.silu(name)

    def silu(self, parent: str) -> None:
        activation = getattr(self.modules[parent], "act_fn", None)
        if isinstance(activation, nn.Module) and (
            self.judge.is_a(activation, *_SILU) or type(activation).__name__ in _SILU
        ):
            self.proven(f"{parent}.act_fn", *_SILU)
        else:
            self.note(parent, f"its activation is {type(activation).__name__}, not SiLU")

    def silu_by_name(self, name: str, activation: Any) -> None:
        from transformers.activations import ACT2FN

        kind = self.judge.reads.entry(ACT2FN, activation)
        proof = self.judge.proof(kind) if isinstance(kind, type) else None
        if (
            not proof
            or proof.reason
            or not any(code.co_qualname.removesuffix(".forward") in _SILU for code in proof.forward)
        ):
            self.note(name, f"its activation is {activation}, not SiLU")

    def projection(
        self,
        outputs: dict[str, int | None],
        inputs: int | None,
        norm: str | None,
        *,
        gated: bool,
        residual: bool,
    ) -> Projection:
        """Reads linear modules that share an input.

        `outputs` has each linear module's width, where its neighbours set one.
        """
        weights, terms = zip(
            *(self.adapted(name, width, inputs) for name, width in outputs.items()), strict=True
        )
        biases = tuple(
            self.bias(f"{name}.base_layer" if lora.is_lora(self.modules[name]) else name) for name in outputs
        )
        before = self.norm(norm, self.hidden) if norm else None
        projection = Projection(
            weights, biases, before, gated, residual, low_rank=terms if any(terms) else ()
        )
        if len({term.a.dtype for term in terms if term}) > 1:
            self.note(next(iter(outputs)), "its adapter and its neighbours' are not in one dtype")
        if not self.unsupported and gated and len(weights[0]) != len(weights[1]):
            self.note(next(iter(outputs)), "it is not as wide as the up projection")
        if not self.unsupported:
            shape = self.check(next(iter(outputs)), lambda: projection.shape)
            if shape and self.on_gpu:
                self.check(next(iter(outputs)), shape.check)
        return projection

    def adapted(self, name: str, outputs: int | None, inputs: int | None) -> tuple[Matrix, LowRank | None]:
        """Reads a linear module, which may be one of peft's LoRA layers."""
        if not lora.is_lora(self.modules[name]):
            return self.linear(name, outputs, inputs), None
        term = self.check(name, lora.term_of, self.reached(name), self.like, self.judge)
        if name in self.unsupported:
            return self.like, None
        weight = self.linear(base := f"{name}.base_layer", outputs, inputs)
        if term and name == "lm_head":
            self.note(name, "it has an adapter, which the LM head's kernels do not take")
        if term and base not in self.unsupported and (len(term.b), term.a.shape[1]) != tuple(weight.shape):
            self.note(name, "its adapter does not fit its weight")
        return weight, term

    def bias(self, name: str) -> Tensor | None:
        return (
            None if getattr(self.modules[name], "bias", None) is None else self.tensor(name, "bias", (None,))
        )

    def width(self, name: str, usual: int) -> int:
        """The width of a linear module's output. A module that is called is checked when it runs."""
        module: Any = self.modules[name]
        while hasattr(module, "base_layer"):
            module = module.base_layer
        plain = unsupported_reason(eligibility.check_linear, module, self.dtype_of(module)) is None
        return len(module.weight) if plain else getattr(module, "out_features", usual)

    def dtype_of(self, module: nn.Module, role: str = "weight") -> torch.dtype:
        """What a parameter must have that the kernels read in the activations' dtype."""
        is_copied = self.copies and getattr(getattr(module, role, None), "dtype", None) == torch.float32
        return torch.float32 if is_copied else self.like.dtype

    def linear(self, name: str, outputs: int | None, inputs: int | None, *, with_bias: bool = True) -> Matrix:
        module, matrix = self.modules[name], None
        if is_quantized(module):
            matrix = self.check(name, linear_matrix, self.reached(name), self.like, self.judge)
        else:
            self.check(name, eligibility.check_linear, module, self.dtype_of(module))
            self.proven(name, "Linear")
        if name not in self.unsupported and module.bias is not None:
            if not with_bias:
                self.note(name, "it has a bias")
            self.tensor(name, "bias", (len(matrix) if matrix else None,))
        if matrix is None:
            return self.tensor(name, "weight", (outputs, inputs), aligned=True)
        if not _fits(matrix, (outputs, inputs)):
            self.note(name, f"its weight is {list(matrix.shape)}, which does not fit its neighbours")
        return self.like if name in self.unsupported else matrix

    def norm(self, name: str, size: int) -> Norm:
        self.own(name, "RMSNorm")
        eps = self.number(name, "eps" if self.family.norm_offset else "variance_epsilon")
        return Norm(self.tensor(name, "weight", (size,), aligned=True), eps, self.family.norm_offset)

    def number(self, name: str, attribute: str) -> float:
        """Reads a scalar that a kernel takes by value. A tensor in its place could change unseen."""
        value = getattr(self.modules[name], attribute, None)
        if isinstance(value, int | float):
            return value
        self.note(name, f"its {attribute} is not a Python number")
        return 0

    def tensor(
        self,
        name: str,
        role: str,
        shape: tuple[int | None, ...],
        dtypes: tuple[torch.dtype, ...] = (),
        *,
        aligned: bool = False,
    ) -> Tensor:
        """Reads a parameter: the tensor itself, not an alias, so that moving the model frees its memory.

        Without `dtypes`, an FP32 one gives its copy, if there are copies. None in `shape` is any size.
        """
        tensor: Any = None if name in self.unsupported else getattr(self.modules[name], role, None)
        held_as = dtypes or (self.like.dtype if tensor is None else self.dtype_of(self.modules[name], role),)
        self.check(name, eligibility.check_tensor, tensor, role, held_as)
        if name not in self.unsupported:
            if type(tensor) not in (Tensor, nn.Parameter):
                self.note(name, f"its {role} is a {type(tensor).__name__}, not a plain tensor")
            elif tensor.device != self.like.device:
                self.note(name, f"its {role} is on {tensor.device}")
            elif not _fits(tensor, shape):
                self.note(name, f"its {role} is {list(tensor.shape)}, which does not fit its neighbours")
            elif self.copies and not dtypes and tensor.dtype == torch.float32:
                tensor = self.copies.of(tensor)
            elif aligned and self.on_gpu:
                self.check(name, eligibility.check_alignment, tensor, role)
        # `like` stands in for what cannot be read, so that the reading can go on.
        return self.like if name in self.unsupported else tensor


def _fits(tensor: Matrix, shape: tuple[int | None, ...]) -> bool:
    return len(tensor.shape) == len(shape) and all(
        size in (None, found) for size, found in zip(shape, tensor.shape, strict=True)
    )
