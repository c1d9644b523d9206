"""The stock graph, and the same with only what the plug-in changes in vLLM switched in: python -m
bench.plugin --output FILE.

Each graph is timed while the process holds no other. Run it twice, since the first run plans, which holds
several.
"""

import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from specialized_decode.integrations.plugin import in_graph
from specialized_decode.integrations.plugin.starting import Survey, start
from specialized_decode.models.binding import bind
from specialized_decode.models.model import Model
from specialized_decode.models.parts import FusedLinear, ModuleFallback
from specialized_decode.operands import GdnState, GdnWeights
from specialized_decode.tools.loading import load_model

from . import harness
from .step import CONTEXT, ROUNDS, captured, parse_case, random_states, replay_us
from .stock_graph import StockModel

DEFAULT_CASES = [f"{name}:1,2,4,8,16,24,32,40,48,56,64" for name in ("qwen3.5-0.8b", "qwen3.5-4b")]


class PluggedModel(StockModel):
    """Outside `Graphs.running`, it is the stock model."""

    def plug_in(self, counts: list[int]) -> None:
        self._layers = {}
        for names, weight in self.merged.items():
            self._layers[names] = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
            self._layers[names].weight = nn.Parameter(weight, requires_grad=False)
        head = tuple(
            self._model.head.modules
        )  # vLLM runs it outside its graph, so the plug-in leaves it alone
        layers = nn.ModuleList(layer for names, layer in self._layers.items() if names != head)
        start(
            "vllm",
            lambda: None,
            lambda: Survey(weight.device, [layers], lambda name, _: bool(name), counts, lambda: None),
        )

    def linear(self, site: FusedLinear | ModuleFallback, x: Tensor) -> Tensor:
        out = in_graph.linear(self._layers[tuple(site.modules)], x, None)
        return super().linear(site, x) if out is None else out

    @staticmethod
    def gdn_patch(
        qkv: Tensor, a: Tensor, b: Tensor, weights: GdnWeights, state: GdnState, slots: Tensor, out: Tensor
    ) -> bool:
        gates, conv = (
            {"a_log": weights.a_log, "dt_bias": weights.dt_bias},
            {"conv_state": state.conv, "conv_weight": weights.conv_weight},
        )
        return in_graph.gdn(
            "vllm", qkv, a, b, **gates, **conv, state=state.recurrent, slots=slots, first_slot=1, out=out
        )


def compare(model: Model, plugged: PluggedModel, batches: list[int]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        (states, slots), graphs = (
            random_states(model, batch, CONTEXT),
            in_graph.Graphs("vllm", "the stock graph"),
        )
        tokens = torch.randint(model.spec.vocabulary, (batch,), device=model.embedding.device)
        stock, ours = (plugged.step(states, slots, CONTEXT, tokens.clone(), "") for _ in "ab")
        ours = graphs.running(batch)(ours)
        expected = stock().float()
        distance = harness.checked_distance(ours(), expected)
        times = []
        for step in (stock, ours, stock):
            graph = captured(step)
            times.append(statistics.median(replay_us(graph.replay) for _ in range(ROUNDS)))
            del graph
        projections, mixers = graphs.launches[batch]
        yield {
            "batch": batch,
            "stock_us": round(min(times[::2]), 1),
            "us": round(times[1], 1),
            "speedup": round(min(times[::2]) / times[1], 3),
            "projections": projections,
            "gdn": mixers,
            "logits_distance": round(distance, 4),
        }


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, metavar="PRESET:BATCH,BATCH")
    options, device, models = parser.parse_args(), harness.gpu(), {}
    for name, sizes in map(parse_case, options.cases):
        host, batches = load_model(name, device, random_weights=True), [batch for batch, _ in sizes]
        (plugged := PluggedModel(host, model := bind(host))).plug_in(batches)
        models[name] = [harness.shown({"model": name} | row) for row in compare(model, plugged, batches)]
    harness.write({"models": models}, options.output)


if __name__ == "__main__":
    main()
