"""The LM heads, on the tactics of the target's plan: the target's, which vLLM calls after its graph, and a
draft model's, which it calls inside.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...engine import routing
from ...errors import UnsupportedError
from ...models.model import Model
from ...models.parts import FusedLinear, Tactics
from ...operands import Projection
from ...ops.projection import normed
from ...planner.search import Subject
from ...tactics import Stock
from ..plugin import in_graph, log_of, patch_points
from ..plugin.own_gemms import has_own_gemm
from . import known
from .matrices import tensor_of
from .whole_step import borrowed

_PLAIN = "UnquantizedEmbeddingMethod", "UnquantizedLinearMethod"
_TOLERANCE = 0.02  # of the largest logit; the two heads differ by their roundings


class TargetHead:
    """Ends our step, inside its graph: a launch of its own would cost the CPU more than it saves the GPU.

    vLLM's call of its head is answered with these logits, so all that it does around that call still holds.
    It gets a copy, since a hook or a sampler may keep them beyond the next step.
    """

    @torch.no_grad()
    def __init__(self, host: Any, model: Model, tactics: dict[int, Tactics], config: Any) -> None:
        self._module, self._linear = _read(host, model, config)
        self._way = known.WayToHead(host, self._module)
        self._tactics = {
            count: own
            for count, own in sorted(tactics.items())
            if self._linear.tactic_in(own) != Stock() and not has_own_gemm(self._module, count)
        }
        if not self._tactics:
            raise UnsupportedError("the plan has no tactic that replaces its GEMM")
        self._logits = model.embedding.new_empty(max(self._tactics), len(model.embedding))
        generator = torch.Generator(self._logits.device).manual_seed(0)
        for count in self._tactics:
            self._check(host, self._logits.new_empty(count, model.spec.hidden).normal_(generator=generator))

    def run(self, stream: Tensor) -> bool:
        """Takes the residual stream before the last norm. Gives whether it has a tactic at that size."""
        if tactics := self._tactics.get(len(stream)):
            self._linear(stream, tactics, out=self._logits[: len(stream)])
        return bool(tactics)

    def answer(self, compute_logits: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """`hidden` is the first rows of the latest step. vLLM's GEMM runs if they may reach it changed."""
        if not self._way.is_unchanged():
            return compute_logits(hidden)
        method = self._module.quant_method
        stock = method.apply

        def apply(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
            is_ours = layer is self._module and x is hidden and bias is None
            return self._logits[: len(x)].clone() if is_ours else stock(layer, x, bias)

        with patch_points.replacing(method, "apply", apply):
            return compute_logits(hidden)

    def _check(self, host: Any, stream: Tensor) -> None:
        """vLLM is given other hidden states than ours, so it agrees only if it has taken our logits."""
        hidden = normed(stream, self._linear.projection.norm)
        theirs = host.compute_logits(hidden)
        self._logits.fill_(torch.nan)
        self.run(stream)
        ours = self.answer(host.compute_logits, -hidden)
        if not (ours - theirs).abs().max() <= _TOLERANCE * theirs.abs().max():
            raise UnsupportedError(f"at size {len(stream)}, its logits are not those of our projection")


def route_draft_head(draft: nn.Module, model: Model, tactics: dict[int, Tactics], config: Any) -> list[int]:
    """Gives the token counts that are now ours. `model` is the target."""
    head, planned = _read(draft, model, config)
    if not routing.is_routed(head):
        raise UnsupportedError("it is not a plain BF16 matrix")
    projection, taken = Projection(planned.projection.weights, (None,)), {}
    for count, tactic in sorted(borrowed(tactics, planned.projection.shape, projection).items()):
        if has_own_gemm(head, count):
            continue
        if reason := Subject(projection, count).check(tactic).rejected:
            message = "specialized-decode leaves the draft's LM head stock at size %d: %s"
            log_of("vllm").warning(message, count, reason)
        else:
            taken[count] = tactic
    if not taken:
        raise UnsupportedError("the plan has no tactic that replaces its GEMM")
    in_graph.attach(head, taken)
    return [*taken]


def _read(host: nn.Module, model: Model, config: Any) -> tuple[Any, FusedLinear]:
    """A host's head, and the planned one of `model` on that head's weight."""
    named = host.named_modules(remove_duplicate=False)
    head: Any = next((module for name, module in named if name.rpartition(".")[2] == "lm_head"), None)
    if type(getattr(head, "quant_method", None)).__name__ not in _PLAIN:
        raise UnsupportedError("it is not a plain matrix")
    if (weight := tensor_of(head, "weight", model.embedding)).shape != model.embedding.shape:
        raise UnsupportedError("it has not the size of the target's embedding")
    if (dtype := config.model_config.head_dtype) != weight.dtype:
        raise UnsupportedError(f"its head_dtype is {dtype}")
    assert isinstance(model.head, FusedLinear)
    return head, replace(model.head, projection=replace(model.head.projection, weights=(weight,)))
