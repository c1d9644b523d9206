"""The decode step of a model that we do not know: its own forward on a static cache, with its linear modules
routed.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import cache_utils

from ....engine import routing
from ....engine.decode import Step
from ....engine.graphs import Graph, GraphRunner
from ....engine.planned import planned_step
from ....models.parts import Tactics
from ....ops.tokens import partial_argmax
from ....sampler import Sampler


class Form(NamedTuple):
    """What tells one of a model's graphs from another."""

    rows: int
    columns: int  # that the cache has room for
    sampling: bool
    cache_name: str
    with_positions: bool


class FallbackStep(Step):
    """All rows stand at one column of the cache.

    A sliding layer keeps every column too, and leaves its window to the mask: transformers' own static one
    counts in Python, which a graph would freeze.
    """

    def __init__(
        self, model: Any, layers: int, form: Form, device: torch.device, autocast: torch.dtype | None = None
    ) -> None:
        """The wrappers of the model's `forward` are passed over, but for the `autocast` that they turn on."""
        self._model, self.form, self._autocast = model, form, autocast
        self._graph: Graph[Tensor] | None = None
        self.layers = [cache_utils.StaticLayer(max_cache_len=form.columns) for _ in range(layers)]
        self._cache = object.__new__(cache_utils.StaticCache)  # its own constructor would add sliding layers
        cache_utils.Cache.__init__(self._cache, layers=self.layers)
        self._mask = torch.ones(form.rows, form.columns, dtype=torch.long, device=device)
        zeros = torch.zeros(form.rows, dtype=torch.int32, device=device)
        self.scored = self._forward(zeros, zeros).shape[1]  # which also allocates the cache
        super().__init__(
            form.rows, device, Sampler(form.rows, self.scored, device) if form.sampling else None
        )
        self.load([0] * form.rows, [0] * form.rows)

    @property
    def nbytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self.layers)

    def rehearse(self) -> None:
        """The forward pass at the first column. It can be run and replayed without end."""
        torch._foreach_zero_([layer.cumulative_length for layer in self.layers])
        self._forward(self._inputs[0], self._inputs[2])

    def leaks(self, windows: Sequence[int | None]) -> bool:
        """Whether it reads columns that transformers' own cache would not hold: later ones, or those behind a
        layer's window.
        """
        column, logits = self.form.columns - 2, []
        for junk in (0, 1e4):
            for layer, window in zip(self.layers, windows, strict=True):
                behind = max(0, column + 1 - window) if window else 0
                layer.values[:, :, :behind] = layer.values[:, :, column + 1 :] = junk
                layer.cumulative_length.fill_(column)
            logits.append(self._forward(self._inputs[0], self._inputs[2]).float())
        return not (logits[1] - logits[0]).norm() <= 2**-6 * logits[0].norm()

    def record(self, graph_runner: GraphRunner, routed: Collection[nn.Module], tactics: Tactics) -> None:
        with routing.lent(routed, self.rows, tactics):
            self.run()  # compiles and loads
            with planned_step():
                self._graph = graph_runner.record(self._launch)

    def fill(self, sources: Sequence[tuple[Tensor, Tensor]], width: int, kept: Tensor) -> None:
        """Each layer's keys and values end at column `width`. `kept` is false for the prompt's padding."""
        for layer, pair in zip(self.layers, sources, strict=True):
            for pool, source in zip((layer.keys, layer.values), pair, strict=True):
                pool.zero_()[:, :, width - source.shape[2] : width] = source
            layer.cumulative_length.fill_(width)
        self._mask.fill_(1)[:, : kept.shape[1]] = kept

    def columns(self, start: int, end: int) -> list[tuple[Tensor, Tensor]]:
        return [(layer.keys[:, :, start:end], layer.values[:, :, start:end]) for layer in self.layers]

    def load(self, tokens: Sequence[int], positions: Sequence[int]) -> None:
        self._load(tokens, range(self.rows), positions)

    def _run(self) -> Tensor:
        if self._graph is None:
            return self._launch()
        self._graph.cuda.replay()
        return self._graph.output

    def _launch(self) -> Tensor:
        logits = self._forward(self._inputs[0], self._inputs[2])
        if not self.sampler:
            partial_argmax(logits, self._candidates)
        self._choose(logits, self.ring)
        return logits

    def _forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        inputs = {
            "input_ids": tokens[:, None].long(),
            "attention_mask": self._mask,
            self.form.cache_name: self._cache,
        }
        if self.form.with_positions:
            inputs["position_ids"] = positions[:, None].long()
        with torch.autocast(
            tokens.device.type, self._autocast, enabled=self._autocast is not None, cache_enabled=False
        ):
            return (
                type(self._model)
                .forward(self._model, **inputs, use_cache=True, return_dict=True)
                .logits[:, -1]
            )
