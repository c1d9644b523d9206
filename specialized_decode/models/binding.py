"""Decides, module by module, what our step reads in place and what it calls; or gives every reason why it cannot run."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor, nn

from ..errors import UnsupportedError
from ..operands import AttentionWeights, GdnWeights
from ..ops import eligibility, mixers
from ..spec import AttentionSpec, GdnSpec, ModelSpec
from . import rope
from .families import KNOWN, Family, family_of
from .model import Calls, Layer, Model
from .parts import Called, Dense, Experts, Site
from .reading import WHOLE, Reader

T = TypeVar("T")


class BindingError(UnsupportedError):
    """`refusals` maps a module's name, or `WHOLE`, to what keeps the step from being ours."""

    def __init__(self, *reasons: str, refusals: dict[str, str] | None = None) -> None:
        super().__init__(*reasons)
        self.refusals = refusals or {}

    @classmethod
    def of(cls, refusals: dict[str, str]) -> "BindingError":
        return cls(*(f"{name} stays stock: {reason}" for name, reason in refusals.items()), refusals=refusals)


def bind(host: nn.Module) -> Model:
    if (family := family_of(host)) is None:
        raise BindingError.of({WHOLE: f"{type(host).__name__} is not a causal model of a known family ({KNOWN})"})
    try:
        return _Binder(host, family).model()
    except AttributeError as error:  # a module was swapped for another kind, or transformers has moved something
        raise BindingError.of({WHOLE: f"it is not built as {family.name} models are ({error})"}) from None


def bind_wholly(host: nn.Module) -> Model:
    """For the instruments, which take a step apart and so must know all of it."""
    if (model := bind(host)).calls:
        raise BindingError.of(dict(model.calls.reasons))
    return model


def modules_of_step(host: nn.Module) -> dict[str, nn.Module]:
    """The modules that a text step would call. A vision tower is none of them."""
    if (family := family_of(host)) is None:
        return dict(host.named_modules(remove_duplicate=False))
    inside = (f"{family.stack}.", "lm_head.")
    return {
        name: module
        for name, module in host.named_modules(remove_duplicate=False)
        if not name or f"{name}.".startswith(inside) or family.stack.startswith(f"{name}.")
    }


class _Binder:
    """A part whose tokens do not meet can be called instead of read. The mixers cannot: their state is ours."""

    def __init__(self, host: Any, family: Family) -> None:
        self.host, self.family, self.stack = host, family, host.get_submodule(family.stack)
        self.modules = modules_of_step(host)
        self.like = eligibility.activations_of(self.stack.embed_tokens, self.stack).new_empty(0, self.stack.config.hidden_size)
        self.read = Reader(host, family, self.like)
        self.reasons: dict[str, str] = {}
        self.called: dict[str, nn.Module] = {}
        self.judged: set[str] = set()  # modules whose own code is either run, or known to be safe to pass over

    def model(self) -> Model:
        read, stack, prefix, config = self.read, self.stack, self.family.stack, self.stack.config
        if found := eligibility.placement_refusal(self.modules, self.like):  # every module would only repeat it
            raise BindingError.of({WHOLE: found})
        if not getattr(config, "is_causal", True):
            read.refuse(WHOLE, "its attention is not causal")
        read.refuse(WHOLE, eligibility.global_hook_refusal())
        if found := rope.refusal(stack.rotary_emb):
            raise BindingError.of({f"{prefix}.rotary_emb": found})
        self.rope = rope.Rope(stack.rotary_emb, self.like.device)

        names = [f"{prefix}.layers.{i}" for i in range(min(config.num_hidden_layers, len(stack.layers)))]
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(names)
        specs, layers = zip(*map(self.layer, names, kinds), strict=True) if names else ((), ())
        table = self.attempt([f"{prefix}.embed_tokens"], lambda: self.table(f"{prefix}.embed_tokens"))
        if table is None:
            self.called[f"{prefix}.embed_tokens"] = stack.embed_tokens
        head = self.site("LM head", "", "lm_head", norm=f"{prefix}.norm")
        for name in self.modules.keys() - self.judged:
            read.refuse(name, eligibility.bypass_refusal(self.modules[name]))
        vocabulary = getattr(stack.embed_tokens, "num_embeddings", config.vocab_size) if table is None else len(table)
        scored = head.projection.shape.width if isinstance(head, Site) else getattr(self.host.lm_head, "out_features", vocabulary)
        if scored > vocabulary:
            read.refuse("lm_head", "it scores tokens that have no embedding")
        if read.refusals:
            raise BindingError.of(dict(sorted(read.refusals.items())) | self.reasons)

        experts = next((each.feed_forward.weights.spec for each in layers if isinstance(each.feed_forward, Experts)), None)
        spec = ModelSpec(self.family.name, config.hidden_size, vocabulary, specs, experts)
        inside = (module for parent in self.called.values() for module in parent.modules())
        hooked = any(layer.hooked for layer in layers) or any(map(eligibility.patch_refusal, inside))
        embedding, embedder = (self.like, stack.embed_tokens) if table is None else (table, None)
        return Model(spec, embedding, layers, head, scored, self.rope, Calls(self.reasons, self.called, hooked), embedder)

    def layer(self, name: str, kind: str) -> tuple[AttentionSpec | GdnSpec, Layer]:
        spec: AttentionSpec | GdnSpec
        weights: AttentionWeights | GdnWeights
        if kind == "linear_attention":
            mixer, output = f"{name}.linear_attn", "out_proj"
            inputs = "in_proj_qkvz in_proj_ba" if self.family.interleaved_gdn else "in_proj_qkv in_proj_a in_proj_b in_proj_z"
            spec, weights = self.read.gdn(mixer)
            if self.stack.config.hidden_act not in ("silu", "swish"):
                self.read.refuse(mixer, f"its activation is {self.stack.config.hidden_act}, not SiLU")
        else:
            mixer, inputs, output = f"{name}.self_attn", "q_proj k_proj v_proj", "o_proj"
            spec, weights = self.read.attention(mixer, self.rope)
            if kind != "full_attention" and not (kind == "sliding_attention" and spec.window):
                self.read.refuse(mixer, f"it is {kind}")
        if self.read.on_gpu:
            self.read.refuse(mixer, mixers.misfit(spec))
        if hooked := eligibility.has_plain_hooks_alone(self.modules[name]):
            self.reasons[name] = "it has a forward hook"
            self.judged.add(name)
        return spec, Layer(
            mixer_in=self.site("in projection", mixer, inputs, norm=f"{name}.input_layernorm"),
            mixer_module=mixer,
            mixer=weights,
            mixer_out=self.site("out projection", mixer, output, residual=True),
            feed_forward=self.feed_forward(f"{name}.mlp", f"{name}.post_attention_layernorm"),
            hooked=(name, self.modules[name]) if hooked else None,
        )

    def feed_forward(self, name: str, norm: str) -> Dense | Experts | Called:
        if hasattr(self.modules[name], "experts"):
            if weights := self.attempt([name, norm], lambda: self.read.experts(name, norm)):
                return Experts(name, weights)
        elif self.attempt([], lambda: self.dense(name)):
            gate_up = self.site("gate and up", name, "gate_proj up_proj", norm=norm, gated=True)
            return Dense(gate_up, self.site("down", name, "down_proj", residual=True))
        return self.call("feed-forward", [name], norm)

    def dense(self, name: str) -> bool:
        self.read.refuse(name, eligibility.bypass_refusal(self.modules[name]))
        self.read.activation(name)
        if not self.read.refusals:
            self.read.refuse(f"{name}.act_fn", eligibility.bypass_refusal(self.modules[f"{name}.act_fn"]))
        return True

    def table(self, name: str) -> Tensor:
        self.read.refuse(name, eligibility.embedding_refusal(self.modules[name]))
        table = self.read.tensor(name, "weight", aligned=True)
        if self.read.on_gpu and table.shape[1] % 8:
            self.read.refuse(name, "its width is not a multiple of 8")
        return table

    def site(
        self, operation: str, parent: str, children: str, *, norm: str | None = None, gated: bool = False, residual: bool = False
    ) -> Site | Called:
        names = tuple(f"{parent}.{child}".lstrip(".") for child in children.split())
        found = self.attempt(
            filter(None, (*names, norm)), lambda: self.read.projection(names, norm, gated=gated, residual=residual)
        )
        return Site(operation, names, found) if found else self.call(operation, names, norm, gated=gated)

    def call(self, operation: str, names: Iterable[str], norm: str | None, *, gated: bool = False) -> Called:
        self.called |= (modules := {name: self.modules[name] for name in names})
        self.judged.update(inner for name in modules for inner, _ in self.inside(name))
        own: Any = self.attempt([norm], lambda: self.read.norm(norm)) if norm else None
        if norm and own is None:
            own = self.called[norm] = self.modules[norm]
        return Called(operation, modules, own, gated, gives_logits="lm_head" in modules)

    def attempt(self, names: Iterable[str], read: Callable[[], T]) -> T | None:
        """What `read` gives, if nothing stands against it or against passing over the modules `names`. Else notes why not."""
        others, self.read.refusals = self.read.refusals, {}
        try:
            found = read()
            for name, module in (each for parent in names for each in self.inside(parent)):
                self.judged.add(name)
                if not name.startswith(tuple(f"{refused}." for refused in self.read.refusals)):
                    self.read.refuse(name, eligibility.bypass_refusal(module))
            self.reasons |= self.read.refusals
            return None if self.read.refusals else found
        finally:
            self.read.refusals = others

    def inside(self, name: str) -> Iterable[tuple[str, nn.Module]]:
        return self.modules[name].named_modules(prefix=name, remove_duplicate=False)
