"""A causal model as five operations a layer, and the loop over them that every step shares."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ..dump.records import Stage
from ..operands import AttentionWeights, GdnState, GdnWeights, Pages, Projection, Rows, Segments
from ..ops.mixers import mix, state_bytes
from ..ops.projection import project
from ..ops.stages import Notes, stage
from ..spec import ModelSpec
from ..tactics import Shape, Stock, Tactic

Tactics = Mapping[Shape, Tactic]  # a shape that is absent stays stock


@dataclass(frozen=True)
class Site:
    """A projection, and the names of the host's linear modules that it reads."""

    operation: str
    modules: tuple[str, ...]
    projection: Projection

    def __call__(
        self, x: Tensor, tactics: Tactics, residual: Tensor | None = None, candidates: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        shape = self.projection.shape
        tactic = tactics.get(shape, Stock())
        with stage(lambda _: Stage(self.operation, self.modules, str(tactic), shape.weight_bytes)):
            return project(x, self.projection, tactic, residual=residual, candidates=candidates, chained=True)


@dataclass(frozen=True)
class Layer:
    mixer_in: Site
    mixer_module: str
    mixer: AttentionWeights | GdnWeights
    mixer_out: Site
    gate_up: Site
    down: Site

    @property
    def mixer_operation(self) -> str:
        return "GDN" if isinstance(self.mixer, GdnWeights) else "attention"

    def sites(self) -> list[Site]:
        return [self.mixer_in, self.mixer_out, self.gate_up, self.down]

    def with_sites(self, change: Callable[[Site], Site]) -> "Layer":
        mixer_in, mixer_out, gate_up, down = map(change, self.sites())
        return replace(self, mixer_in=mixer_in, mixer_out=mixer_out, gate_up=gate_up, down=down)

    def mix(self, inputs: tuple[Tensor, ...], state: Pages | GdnState, batch: Rows | Segments) -> Tensor:
        def describe(notes: Notes) -> Stage:
            size = state_bytes(state, notes.live or len(inputs[0]), notes.context) if isinstance(batch, Rows) else None
            return Stage(self.mixer_operation, (self.mixer_module,), None, size)

        with stage(describe):
            return mix(inputs, self.mixer, state, batch)


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    embedding: Tensor
    layers: tuple[Layer, ...]
    head: Site

    def sites(self) -> Iterator[Site]:
        for layer in self.layers:
            yield from layer.sites()
        yield self.head

    def shortened(self, least: int) -> "Model":
        """Its first layers: at least so many, and as many as show every shape."""
        firsts = {site.projection.shape: index for index, layer in reversed([*enumerate(self.layers)]) for site in layer.sites()}
        return replace(self, layers=self.layers[: max(least, max(firsts.values(), default=0) + 1)])

    def run_layers(self, hidden: Tensor, states: Sequence[Pages | GdnState], batch: Rows | Segments, tactics: Tactics) -> Tensor:
        """Takes the residual stream `hidden` through every layer, and may overwrite it. Norms are part of the sites."""
        for layer, state in zip(self.layers, states, strict=True):
            mixed = layer.mix(layer.mixer_in(hidden, tactics), state, batch)
            (hidden,) = layer.mixer_out(mixed, tactics, residual=hidden)
            (activated,) = layer.gate_up(hidden, tactics)
            (hidden,) = layer.down(activated, tactics, residual=hidden)
        return hidden

    def logits(self, hidden: Tensor, tactics: Tactics, candidates: Tensor | None = None) -> Tensor:
        return self.head(hidden, tactics, candidates=candidates)[0]
