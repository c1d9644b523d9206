"""vLLM's LM head on the tactics of our step's plan, for an engine that drafts.

A draft's head runs inside the draft's graphs, where it is routed. The target's runs after its graph, where a
launch of ours would cost the CPU far more than it saves the GPU. So each small count gets a graph of its own.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...engine import graphs
from ...errors import UnsupportedError
from ...operands import Projection
from ...ops.projection import project
from ...tactics import Stock, Tactic
from ..plugin.own_gemms import has_own_gemm
from .matrices import tensor_of

_PLAIN_METHODS = "UnquantizedEmbeddingMethod", "UnquantizedLinearMethod"
_MOST_TOKENS = 16  # whose logits are held
_TOLERANCE = 0.01


def head_of(host: nn.Module, table: Tensor) -> Any:
    """The host's head, if it is a plain matrix of the size of its embedding `table`."""
    named = host.named_modules(remove_duplicate=False)
    head = next((module for name, module in named if name.rpartition(".")[2] == "lm_head"), None)
    if type(getattr(head, "quant_method", None)).__name__ not in _PLAIN_METHODS:
        raise UnsupportedError("it is not a plain matrix")
    if tensor_of(head, "weight", table).shape != table.shape:
        raise UnsupportedError("it has not the size of the embedding")
    return head


class HeadGraphs:
    """Stands in for the `apply` of a head's method object."""

    def __init__(self, head: Any, tactics: dict[int, Tactic]) -> None:
        """Captures the counts at which our tactic replaces torch's GEMM and agrees with it."""
        self._weight = head.weight.data.as_subclass(Tensor)
        self._graphs: dict[int, tuple[Tensor, graphs.Graph[Tensor]]] = {}
        self.replays = 0
        if (runner := graphs.graph_runner_for(self._weight.device)) is None:
            return
        counts = [count for count, tactic in tactics.items() if count <= _MOST_TOKENS and tactic != Stock()]
        for count in sorted(counts, reverse=True):  # the smaller fit into the memory of the larger
            if not has_own_gemm(head, count):
                self._capture(runner, count, tactics[count])

    def _capture(self, runner: graphs.GraphRunner, count: int, tactic: Tactic) -> None:
        weight, generator = self._weight, torch.Generator(self._weight.device).manual_seed(0)
        x = weight.new_empty(count, weight.shape[1]).normal_(generator=generator)

        def launch() -> Tensor:
            return project(x, Projection((weight,), (None,)), tactic)[0]

        expected = F.linear(x, weight).float()
        if (launch() - expected).norm() <= _TOLERANCE * expected.norm():
            self._graphs[count] = x, runner.record(launch)

    def __call__(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if torch.compiler.is_compiling() or bias is not None or not self._takes(layer.weight, x):
            return type(layer.quant_method).apply(layer.quant_method, layer, x, bias)
        given, graph = self._graphs[len(x)]
        given.copy_(x)
        graph.cuda.replay()
        self.replays += 1
        return graph.output.clone()

    def _takes(self, weight: Tensor, x: Tensor) -> bool:
        return (
            x.shape[1:] == self._weight.shape[1:]
            and len(x) in self._graphs
            and x.dtype == self._weight.dtype
            and weight.data_ptr() == self._weight.data_ptr()
            and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
        )
