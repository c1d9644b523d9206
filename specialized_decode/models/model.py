"""A causal model as five operations a layer, and the loop over them that every step shares."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..operands import AttentionWeights, GdnState, GdnWeights, Pages, Projection, Rows, Segments
from ..ops.mixers import mix
from ..ops.projection import project
from ..spec import ModelSpec
from ..tactics import Shape, Stock, Tactic

Tactics = Mapping[Shape, Tactic]  # a shape that is absent stays stock


@dataclass(frozen=True)
class Site:
    """A projection, and the names of the host's linear modules that it reads."""

    modules: tuple[str, ...]
    projection: Projection

    def __call__(self, x: Tensor, tactics: Tactics, residual: Tensor | None = None) -> tuple[Tensor, ...]:
        return project(x, self.projection, tactics.get(self.projection.shape, Stock()), residual=residual, chained=True)


@dataclass(frozen=True)
class Layer:
    mixer_in: Site
    mixer: AttentionWeights | GdnWeights
    mixer_out: Site
    gate_up: Site
    down: Site


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    embedding: Tensor
    layers: tuple[Layer, ...]
    head: Site

    def sites(self) -> Iterator[Site]:
        for layer in self.layers:
            yield from (layer.mixer_in, layer.mixer_out, layer.gate_up, layer.down)
        yield self.head

    def run_layers(self, hidden: Tensor, states: Sequence[Pages | GdnState], batch: Rows | Segments, tactics: Tactics) -> Tensor:
        """Takes the residual stream `hidden` through every layer, and may overwrite it. Norms are part of the sites."""
        for layer, state in zip(self.layers, states, strict=True):
            mixed = mix(layer.mixer_in(hidden, tactics), layer.mixer, state, batch)
            (hidden,) = layer.mixer_out(mixed, tactics, residual=hidden)
            (activated,) = layer.gate_up(hidden, tactics)
            (hidden,) = layer.down(activated, tactics, residual=hidden)
        return hidden

    def logits(self, hidden: Tensor, tactics: Tactics) -> Tensor:
        return self.head(hidden, tactics)[0]
