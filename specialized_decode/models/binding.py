"""Decides, module by module, what our step reads in place and what it calls; or gives every reason why it
cannot run.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..errors import UnsupportedError, unsupported_reason
from ..operands import AttentionWeights, GdnWeights
from ..ops import eligibility, mixers, toolchain
from ..spec import AttentionSpec, GdnSpec, MlpSpec, ModelSpec, ProjectionSpec, head_projection
from . import lora, rope
from .copies import NEEDS_AUTOCAST, NO_ROOM, WeightCopies
from .families import FAMILIES, KNOWN, Family, known_class
from .model import Calls, Layer, Model
from .parts import Dense, Experts, FusedLinear, Hooks, ModuleFallback
from .proof.code import UnprovenError
from .proof.judge import HOOKED, Judge, check_global_hooks, mixes_tokens, unless_pure
from .proof.watch import Reads, Watch
from .proof.wrappers import active_hooks, autocast_of
from .quantized import compressed
from .quantized.matrices import is_quantized
from .reading import WHOLE, Reader

T = TypeVar("T")

_HOOK_ELSEWHERE = f"{HOOKED}; move it to a layer, an MLP or a linear module, without with_kwargs"
_SEES_FP32 = "its hooks or unknown modules would get bfloat16 in the place of float32; load it in bfloat16"


class BindingError(UnsupportedError):
    """A model that our step cannot run. `by_module` has the reasons by a module's name, or by `WHOLE`."""

    def __init__(self, *reasons: str, by_module: dict[str, str] | None = None) -> None:
        super().__init__(*reasons)
        self.by_module = by_module or {}

    @classmethod
    def of(cls, by_module: dict[str, str]) -> "BindingError":
        return cls(
            *(f"{name} stays stock: {reason}" for name, reason in by_module.items()), by_module=by_module
        )


def bind(host: nn.Module) -> Model:
    return bind_watched(host, watched=False)[0]


def bind_watched(
    host: nn.Module,
    *,
    pure: bool = False,
    watched: bool = True,
    autocast: bool = False,
    earlier: Model | None = None,
) -> tuple[Model, Watch]:
    """The model, and a watch on all that was read. With `pure`, a graph may hold the user's own code.

    `autocast` says that the caller has BF16 autocast on. The copies of an `earlier` binding are used again.
    """
    if (kind := known_class(host)) is None:
        raise BindingError.of(
            {WHOLE: f"{type(host).__name__} is not a causal model of a known family ({KNOWN})"}
        )
    family, judge = FAMILIES[kind.__name__], Judge(pure=pure)
    copies = WeightCopies(earlier.copies if earlier else None)
    try:
        model = _Binder(host, family, judge, autocast, copies).model(kind.__name__)
        copies.fill()
        return model, judge.watch() if watched else Watch(Reads())
    except torch.OutOfMemoryError:
        if not copies.nbytes:
            raise
        raise BindingError.of({WHOLE: NO_ROOM}) from None
    except (AttributeError, LookupError, TypeError, ArithmeticError, ImportError) as error:
        # A module was swapped for another kind, or transformers has moved something.
        raise BindingError.of({WHOLE: f"it is not built as {family.name} models are ({error})"}) from None


def bind_wholly(host: nn.Module) -> Model:
    """Binds a model that has no module fallback, for the tools that take a step apart."""
    if (model := bind(host)).calls:
        raise BindingError.of(dict(model.calls.reasons))
    return model


def checked_autocast(host: nn.Module, like: Tensor, judge: Judge) -> bool:
    """Whether a trainer's wrapper runs the model under autocast.

    Raises `UnsupportedError` for wrappers that may change a logit.
    """
    try:
        dtype = autocast_of(host, judge.reads)
    except UnprovenError as error:
        raise UnsupportedError(f"{error}; take that wrapper off, as with `del model.forward`") from None
    if dtype not in (None, like.dtype):
        raise UnsupportedError(
            f"its forward runs under {eligibility.name_of(dtype)} autocast; load the model in that dtype"
        )
    return dtype is not None


def _is_under_bf16_autocast(host: nn.Module, judge: Judge, by_caller: bool) -> bool:
    """A wrapper's own counts before the caller's."""
    try:
        dtype = autocast_of(host, judge.reads)
    except UnprovenError:
        return by_caller
    return by_caller if dtype is None else dtype == torch.bfloat16


class _Binder:
    """Builds a `Model` from a host's modules.

    A part whose tokens do not meet can be called instead of read.

    The mixers cannot: their state is ours.
    """

    def __init__(self, host: Any, family: Family, judge: Judge, autocast: bool, copies: WeightCopies) -> None:
        self.host, self.family, self.judge, self.stack = host, family, judge, host.get_submodule(family.stack)
        embedding, self.config = self.stack.embed_tokens, self.stack.config
        plain = type(embedding) is nn.Embedding
        self.hidden = (
            embedding.weight.shape[1]
            if plain
            else getattr(embedding, "embedding_dim", self.config.hidden_size)
        )
        self.like = eligibility.activations_of(embedding, self.stack).new_empty(0, self.hidden)
        is_copied = self.like.dtype == torch.float32 and _is_under_bf16_autocast(host, judge, autocast)
        self.like = self.like.bfloat16() if is_copied else self.like
        self.read = Reader(host, family, self.like, judge, copies if is_copied else None)
        self.reasons: dict[str, str] = {}
        self.called: dict[str, nn.Module] = {}

    def model(self, class_name: str) -> Model:
        read, stack, prefix = self.read, self.stack, self.family.stack
        modules = dict(stack.named_modules(prefix=prefix)) | dict(
            self.host.lm_head.named_modules(prefix="lm_head")
        )
        with toolchain.trying_meanwhile(self.like.device):
            for kind in {*map(type, modules.values())}:
                self.judge.prepare(kind)
        reason = unsupported_reason(compressed.check_unexpanded, modules.values())
        if reason := reason or unsupported_reason(eligibility.check_placement, modules, self.like):
            reason += f"; {NEEDS_AUTOCAST}" * reason.startswith("its weights are float32")
            raise BindingError.of({WHOLE: reason})  # every module would only repeat it
        self.around_layers(class_name)
        self.rope = self.rotary_embedding(f"{prefix}.rotary_emb")
        keys = [*stack.layers._modules][: self.config.num_hidden_layers]
        if not keys:
            raise BindingError.of({WHOLE: "it has no layers"})
        specs, layers = zip(
            *(self.layer(f"{prefix}.layers.{key}", index) for index, key in enumerate(keys)), strict=True
        )

        name, embedder = f"{prefix}.embed_tokens", None
        if (table := self.attempt(lambda: self.table(name))) is None:
            embedder = self.call("embedding", {name: self.hidden}, None)
        head = self.linear(head_projection(self.hidden, 0), "", f"{prefix}.norm")
        vocabulary = (
            getattr(stack.embed_tokens, "num_embeddings", self.config.vocab_size)
            if table is None
            else len(table)
        )
        if (scored := read.width("lm_head", vocabulary)) > vocabulary:
            read.note("lm_head", "it scores tokens that have no embedding")
        if read.unsupported:
            by_module = {
                name: _HOOK_ELSEWHERE if reason == HOOKED else reason
                for name, reason in sorted(read.unsupported.items())
            }
            raise BindingError.of(by_module | self.reasons)

        experts = next(
            (each.feed_forward.weights.spec for each in layers if isinstance(each.feed_forward, Experts)),
            None,
        )
        calls = self.calls(layers)
        if read.copies and calls.sees_batch:
            raise BindingError.of({WHOLE: _SEES_FP32} | dict(calls.reasons))
        if calls.uncaptured:
            watches = self.judge.watches_on([self.read_in(f"{prefix}.layers.{key}") for key in keys])
            layers = tuple(replace(layer, watch=watch) for layer, watch in zip(layers, watches, strict=True))
        spec = ModelSpec(self.family.name, self.hidden, vocabulary, specs, experts)
        return Model(
            spec,
            self.like if table is None else table,
            layers,
            head,
            scored,
            self.rope,
            calls,
            embedder,
            read.copies,
        )

    def around_layers(self, class_name: str) -> None:
        """Checks the modules that only pass the hidden states on."""
        read, prefix = self.read, self.family.stack
        self.autocast = bool(
            read.check(WHOLE, checked_autocast, self.host, self.like, self.judge) or read.copies
        )
        read.check(WHOLE, check_global_hooks, self.judge.reads)
        idle = compressed.only_expands(self.host)
        read.check(WHOLE, self.judge.check_stand_in, self.host, class_name, wrapped=True, hooks_run=idle)
        if outer := prefix.rpartition(".")[0]:
            read.proven(outer, f"{self.family.prefix}Model")
        read.own(prefix, "Model")
        read.proven(f"{prefix}.layers")
        if not getattr(self.config, "is_causal", True) or not getattr(self.host.config, "is_causal", True):
            read.note(WHOLE, "its attention is not causal")

    def rotary_embedding(self, name: str) -> rope.Rope:
        module = self.read.own(name, "RotaryEmbedding")
        if found := self.read.unsupported.get(name) or unsupported_reason(rope.check_rope, module):
            raise BindingError.of(self.read.unsupported | {name: found})
        if (found_rope := rope.Rope(module, self.like.device)).follows_length:
            self.judge.ignore(vars(module), "_buffers", "max_seq_len_cached")
        return found_rope

    def layer(self, name: str, index: int) -> tuple[AttentionSpec | GdnSpec, Layer]:
        module, hooks = self.read.modules[name], None
        self.read.check(
            name, self.judge.check_stand_in, module, self.family.class_of("DecoderLayer"), hooks_run=True
        )
        if active_hooks(module):
            with_kwargs = module._forward_hooks_with_kwargs or module._forward_pre_hooks_with_kwargs
            if with_kwargs or module._forward_hooks_always_called:
                self.read.note(name, HOOKED)
            self.reasons[name], hooks = HOOKED, Hooks(name, module, self.autocast)
        if name in self.read.unsupported and not self.judge.is_a(
            module, self.family.class_of("DecoderLayer")
        ):
            raise BindingError.of(self.read.unsupported)
        mixer, spec, weights = self.mixer(name, module, index)
        if self.read.on_gpu:
            self.read.check(mixer, mixers.check_mixer, spec)
        mixer_in, mixer_out = spec.projections(self.hidden)
        return spec, Layer(
            mixer_in=self.linear(mixer_in, f"{mixer}.", f"{name}.input_layernorm"),
            mixer_module=mixer,
            mixer=weights,
            mixer_out=self.linear(mixer_out, f"{mixer}."),
            feed_forward=self.feed_forward(f"{name}.mlp", f"{name}.post_attention_layernorm"),
            hooks=hooks,
            cache_index=self.read.modules[mixer].layer_idx,
            drops_cache=self.judge.drops_cache(module),
        )

    def read_in(self, layer: str) -> list[nn.Module]:
        """The layer's modules that our step reads, and does not call."""
        called = {inner for module in self.called.values() for inner in module.modules()}
        return [
            inner
            for child in self.read.modules[layer].children()
            for inner in child.modules()
            if inner not in called
        ]

    def mixer(
        self, layer: str, module: Any, index: int
    ) -> tuple[str, AttentionSpec | GdnSpec, AttentionWeights | GdnWeights]:
        """Reads a layer's mixer.

        A layer knows its own kind, but gets the mask that the config names for its place.
        """
        family = self.family
        kind = module.block_type if family.hybrid else "full_attention"
        mask = self.config.layer_types[index] if family.hybrid or family.windows == "by type" else kind
        sliding = family.windows == "by type" and mask == "sliding_attention"
        if mask != kind and not sliding:
            self.read.note(layer, f"it is {kind}, where config.layer_types has {mask}; make them agree")
        if kind == "linear_attention":
            return f"{layer}.linear_attn", *self.read.gdn(f"{layer}.linear_attn")
        window = self.config.sliding_window if sliding or family.windows == "all" else None
        if sliding and not (window and self.stack.has_sliding_layers):
            self.read.note(layer, "it is sliding_attention, in a model that makes no such mask")
        return f"{layer}.self_attn", *self.read.attention(f"{layer}.self_attn", self.rope, window)

    def feed_forward(self, name: str, norm: str) -> Dense | Experts | ModuleFallback:
        if self.judge.is_a(self.read.modules[name], self.family.class_of("SparseMoeBlock")):
            if weights := self.attempt(lambda: self.read.experts(name, norm)):
                return Experts(name, weights)
        elif self.attempt(lambda: self.read.mlp(name) or True):  # type: ignore[func-returns-value]
            gate_up, down = MlpSpec(0).projections(self.hidden)  # each layer may have a width of its own
            return Dense(self.linear(gate_up, f"{name}.", norm), self.linear(down, f"{name}."))
        return self.call("feed-forward", {name: self.hidden}, norm)

    def table(self, name: str) -> Tensor:
        self.read.check(name, eligibility.check_embedding, self.read.modules[name])
        self.read.proven(name, "Embedding")
        table = self.read.tensor(name, "weight", (None, self.hidden), aligned=True)
        if self.read.on_gpu and table.shape[1] % 8:
            self.read.note(name, "its width is not a multiple of 8")
        return table

    def linear(
        self, spec: ProjectionSpec, prefix: str, norm: str | None = None
    ) -> FusedLinear | ModuleFallback:
        """The projection's modules, whose names start with `prefix`: read if they can be, and else called."""
        outputs = {f"{prefix}{name}": width or None for name, width in spec.outputs.items()}
        names = [*outputs]
        if not spec.gated:  # a launch has its quantized weights first
            names.sort(key=lambda name: not is_quantized(lora.base_of(self.read.modules[name])))
        widths = {name: outputs[name] for name in names}
        found = self.attempt(
            lambda: self.read.projection(
                widths, spec.inputs or None, norm, gated=spec.gated, residual=spec.residual
            )
        )
        if found is None:
            return self.call(spec.operation, outputs, norm, gated=spec.gated)
        order = () if names == [*outputs] else tuple(map(names.index, outputs))
        return FusedLinear(spec.operation, tuple(names), found, order=order)

    def call(
        self, operation: str, outputs: dict[str, Any], norm: str | None, *, gated: bool = False
    ) -> ModuleFallback:
        self.called |= (modules := {name: self.read.modules[name] for name in outputs})
        own: Any = self.attempt(lambda: self.read.norm(norm, self.hidden)) if norm else None
        if norm and own is None:
            own = self.called[norm] = self.read.modules[norm]
        return ModuleFallback(
            operation, modules, tuple(outputs.values()), own, gated, "lm_head" in modules, self.autocast
        )

    def attempt(self, read: Callable[[], T]) -> T | None:
        """Gives what `read` gives if it notes no reason.

        Else gives None, and keeps the reasons in `reasons`.
        """
        others, self.read.unsupported = self.read.unsupported, {}
        try:
            found = read()
            self.reasons |= self.read.unsupported
            return None if self.read.unsupported else found
        finally:
            self.read.unsupported = others

    def calls(self, layers: Iterable[Layer]) -> Calls:
        """Judges all the code that the step calls."""
        judge, parents = self.judge, self.called.items()
        inside = {
            name: module for prefix, parent in parents for name, module in parent.named_modules(prefix=prefix)
        }
        if uncallable := compressed.uncallable(inside):
            raise BindingError.of(
                self.reasons | {name: self.reasons.get(name, why) for name, why in uncallable.items()}
            )
        unknown = {
            name: found
            for name, module in inside.items()
            if (found := unsupported_reason(judge.check_known_code, module))
        }
        hosts = inside | {layer.hooks.name: layer.hooks.module for layer in layers if layer.hooks}
        hooks = {name: tuple(own) for name, module in hosts.items() if (own := active_hooks(module))}
        mixing = any(map(mixes_tokens, inside.values()))
        reasons = dict.fromkeys(hooks, HOOKED) | self.reasons
        uncaptured = (
            None if judge.pure else next(iter((dict.fromkeys(hooks, HOOKED) | unknown).items()), None)
        )
        return Calls(
            reasons,
            self.called,
            hooks,
            sees_batch=bool(hooks or mixing or uncaptured),
            uncaptured=uncaptured and unless_pure(": ".join(uncaptured)),
            state=judge.state(inside.values()) if reasons and not uncaptured else None,
        )
