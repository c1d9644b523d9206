"""A causal model as layers of a mixer and a feed-forward, and the loop over them that every step shares."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..dump.records import Stage
from ..errors import UnsupportedError, unsupported_reason
from ..matrices import Matrix
from ..operands import AttentionWeights, DecodeMetadata, GdnWeights, PrefillMetadata, State
from ..ops.experts import expert_bytes
from ..ops.mixers import mix, state_bytes
from ..ops.stages import Notes, stage
from ..ops.tokens import embed
from ..spec import GdnSpec, ModelSpec
from .copies import WeightCopies
from .parts import Dense, Experts, FusedLinear, Hooks, ModuleFallback, Tactics
from .proof.watch import Watch
from .rope import Rope


@dataclass(frozen=True)
class Layer:
    mixer_in: FusedLinear | ModuleFallback
    mixer_module: str
    mixer: AttentionWeights | GdnWeights
    mixer_out: FusedLinear | ModuleFallback
    feed_forward: Dense | Experts | ModuleFallback
    hooks: Hooks | None = None
    cache_index: int = 0  # of its layer in transformers' cache
    drops_cache: bool = False  # in transformers' own step
    watch: Watch | None = None  # on what is read of it, where the user's code runs within a step

    def __call__(
        self, hidden: Tensor, state: State, batch: DecodeMetadata | PrefillMetadata, tactics: Tactics
    ) -> Tensor:
        """Runs the layer on the residual stream. Norms and residual sums are fused into the parts."""
        inputs = self.mixer_in(hidden, tactics)
        self._look()
        if isinstance(batch, DecodeMetadata) and isinstance(self.mixer_in, FusedLinear):
            batch = batch._replace(starts_late=self.mixer_in.tactic_in(tactics).fills_sm(len(hidden)))
        mixed = self.mix(inputs, state, batch)
        (hidden,) = self.mixer_out(mixed, tactics, residual=hidden)
        if isinstance(self.feed_forward, ModuleFallback):
            (hidden,) = self.feed_forward(hidden, tactics, residual=hidden)
        else:
            hidden = self.feed_forward(hidden, batch, tactics)
        self._look()
        return hidden

    def _look(self) -> None:
        """Looks at the layer's watch, which remembers a change, also one that a later hook takes back."""
        if self.watch is not None:
            self.watch.changed()

    @property
    def mixer_operation(self) -> str:
        return "GDN" if isinstance(self.mixer, GdnWeights) else "attention"

    def linears(self) -> list[FusedLinear]:
        dense = (
            (self.feed_forward.gate_up, self.feed_forward.down)
            if isinstance(self.feed_forward, Dense)
            else ()
        )
        return [part for part in (self.mixer_in, self.mixer_out, *dense) if isinstance(part, FusedLinear)]

    def with_linears(self, change: Callable[[FusedLinear], FusedLinear]) -> "Layer":
        def changed(part: FusedLinear | ModuleFallback) -> FusedLinear | ModuleFallback:
            return change(part) if isinstance(part, FusedLinear) else part

        own = self.feed_forward
        own = Dense(changed(own.gate_up), changed(own.down)) if isinstance(own, Dense) else own
        return replace(
            self, mixer_in=changed(self.mixer_in), mixer_out=changed(self.mixer_out), feed_forward=own
        )

    def mix(
        self, inputs: tuple[Tensor, ...], state: State, batch: DecodeMetadata | PrefillMetadata
    ) -> Tensor:
        def describe(notes: Notes) -> Stage:
            size = (
                self.state_bytes(state, notes.live or len(inputs[0]) // batch.width, notes.context)
                if isinstance(batch, DecodeMetadata)
                else None
            )
            return Stage(self.mixer_operation, (self.mixer_module,), None, size)

        with stage(describe):
            return mix(inputs, self.mixer, state, batch)

    def state_bytes(self, state: State, rows: int, context: int | None) -> int | None:
        window = self.mixer.window if isinstance(self.mixer, AttentionWeights) else 0
        return state_bytes(state, rows, context and min(context, window or context))


@dataclass(frozen=True)
class Calls:
    """The host's own code in a step."""

    reasons: Mapping[str, str] = field(default_factory=dict)  # by name, for each module that cannot be read
    modules: Mapping[str, nn.Module] = field(
        default_factory=dict
    )  # those that are called: such ones, and their neighbours
    hooks: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # the user's, by their module's name
    sees_batch: bool = False  # some of it, such as a hook, may tell rows and positions apart or mix them
    uncaptured: str | None = None  # why no graph may hold it
    state: Watch | None = None  # what a graph of it freezes

    def __bool__(self) -> bool:
        return bool(self.reasons)


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    embedding: Tensor  # it has no rows where `embedder` is called
    layers: tuple[Layer, ...]
    head: FusedLinear | ModuleFallback
    scored: int  # tokens that have a logit
    rope: Rope | None = None
    calls: Calls = Calls()
    embedder: ModuleFallback | None = None
    copies: WeightCopies | None = None  # which it reads in the place of FP32 weights

    def linears(self) -> Iterator[FusedLinear]:
        for layer in self.layers:
            yield from layer.linears()
        if isinstance(self.head, FusedLinear):
            yield self.head

    def with_linears(self, change: Callable[[FusedLinear], FusedLinear]) -> "Model":
        head = change(self.head) if isinstance(self.head, FusedLinear) else self.head
        return replace(self, layers=tuple(layer.with_linears(change) for layer in self.layers), head=head)

    def without_low_rank(self) -> "Model":
        return self.with_linears(lambda site: replace(site, projection=site.projection.without_terms()))

    def step_bytes(self, tokens: int = 1) -> int:
        """The weights that a step of so many tokens reads.

        A called module is taken to read all that it holds.
        """
        parts = (layer.feed_forward for layer in self.layers)
        experts = sum(expert_bytes(part.weights, tokens) for part in parts if isinstance(part, Experts))
        embedding = self.embedder.modules if self.embedder else {}
        called = nn.ModuleList(module for name, module in self.calls.modules.items() if name not in embedding)
        held = sum(each.numel() * each.element_size() for each in (*called.parameters(), *called.buffers()))
        return experts + held + sum(site.projection.shape.weight_bytes for site in self.linears())

    def check_verifiable(self) -> None:
        """Checks that a verify step gives what plain steps would. A reason reads on from "the model"."""
        if self.calls.sees_batch:
            raise UnsupportedError(
                "has hooks or unknown modules, which would see padding and rejected tokens"
            )
        if self.rope is not None and self.rope.follows_length:
            raise UnsupportedError(
                "has rope frequencies that follow the length, and so differ from token to token"
            )
        if len({mixer for mixer in self.spec.mixers if isinstance(mixer, GdnSpec)}) > 1:
            raise UnsupportedError("has GDN layers of different sizes")

    def drafters_lm_head(self) -> Matrix:
        """Raises `UnsupportedError` unless a drafter can share it and the embedding, and be verified."""
        if self.embedder is not None or not isinstance(self.head, FusedLinear):
            raise UnsupportedError("the model's embedding or LM head is called, and a drafter must read it")
        if reason := unsupported_reason(self.check_verifiable):
            raise UnsupportedError(f"the model {reason}")
        return self.head.projection.weights[0]

    def signature(self) -> list[Any]:
        """The binding's addresses and scalars: equal for two bindings if the graphs of one serve the other,
        and the first is still alive.
        """
        return [*_leaves(self, self.rope.frequencies if self.rope else None)]

    def shortened(self, least: int) -> "Model":
        """The model with only its first layers: at least so many, and as many as show every shape."""
        firsts = {
            site.projection.shape: index
            for index, layer in reversed([*enumerate(self.layers)])
            for site in layer.linears()
        }
        return replace(self, layers=self.layers[: max(least, max(firsts.values(), default=0) + 1)])

    def embed(self, tokens: Tensor) -> Tensor:
        with stage(lambda _: Stage("embedding")):
            if self.embedder is None:
                return embed(tokens, self.embedding)
            return self.embedder.outputs(tokens.long(), self.embedding)[0].clone()

    def reach(self, length: int) -> None:
        """Updates the rope frequencies for work whose longest sequence will have `length` tokens."""
        if self.rope is not None:
            self.rope.follow(length)

    def run_layers(
        self,
        hidden: Tensor,
        states: Sequence[State],
        batch: DecodeMetadata | PrefillMetadata,
        tactics: Tactics,
        tap: Callable[[int, Tensor], None] | None = None,
    ) -> Tensor:
        """Takes the residual stream `hidden` through every layer, and may overwrite it.

        `tap` is shown each layer's index and output.
        """
        for index, (layer, state) in enumerate(zip(self.layers, states, strict=True)):
            forward = partial(layer, state=state, batch=batch, tactics=tactics)
            hidden = layer.hooks(hidden, forward) if layer.hooks else forward(hidden)
            if tap:
                tap(index, hidden)
        if changed := [
            layer.mixer_module for layer in self.layers if layer.watch and layer.watch.has_changed
        ]:
            raise UnsupportedError(
                f"a hook changes the layer of {changed[0]} within a step; make that change between calls"
            )
        return hidden

    def logits(
        self, hidden: Tensor, tactics: Tactics, candidates: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """A head that is called gives a tensor of its own, whatever `out` is."""
        if isinstance(self.head, FusedLinear):
            return self.head(hidden, tactics, candidates=candidates, out=out)[0]
        return self.head(hidden, tactics, candidates=candidates)[0]


def _leaves(value: Any, frequencies: Tensor | None) -> Iterator[Any]:
    if isinstance(value, Rope):
        yield value.signature
    elif isinstance(value, Tensor):
        if value is not frequencies:
            yield (
                id(value) if isinstance(value, nn.Parameter) else None,
                value.data_ptr(),
                value.shape,
                value.dtype,
                value.device,
            )
    elif is_dataclass(value):
        yield type(value)
        yield from _leaves([getattr(value, name) for name in value.__dataclass_fields__], frequencies)
    elif isinstance(value, Mapping | list | tuple):
        yield len(value)
        for each in value.items() if isinstance(value, Mapping) else value:
            yield from _leaves(each, frequencies)
    elif not isinstance(value, Watch | WeightCopies):
        yield id(value) if callable(value) else value
