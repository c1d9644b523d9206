"""After an engine has loaded its weights: one plan for the ranks' own shapes, compiled and attached on each."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import jit
from ...errors import PlanError, UnsupportedError, first_line
from ...kernels.tiling import MAX_TOKENS
from ...operands import Projection
from ...ops import eligibility, projection
from ...plan import Plan
from ...planner.making import Planner
from ...planner.store import check_covers
from ...runtime import routing
from ...tactics import Shape, Stock
from ..planning import is_current, named_plan
from . import guest, log_of, stay_stock
from .agreement import agree

_ENCODERS = ("visual", "vision", "audio")  # no decode graph runs them


class Survey(NamedTuple):
    """What an engine finds on one rank."""

    device: torch.device
    models: Sequence[nn.Module]
    is_plain: Callable[[str, Any], bool]  # by a module's name: whether it runs the engine's plain GEMM
    counts: Iterable[int]
    install: Callable[[], None]  # wraps the seams, which have been found


def start(engine: str, group: Callable[[], Any], survey: Callable[[], Survey]) -> None:
    """Never raises. `survey` raises `UnsupportedError` for a reason to stay stock."""
    rank = _Rank(engine, survey)
    try:
        if (reason := agree(group(), rank.describe, rank.plan, rank.prepare)) is None:
            rank.install()
    except Exception as error:  # nothing may stop the engine from starting
        reason = first_line(error)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # the engine sizes its caches next
    if reason is not None:
        stay_stock(engine, reason)


class _Rank:
    def __init__(self, engine: str, survey: Callable[[], Survey]) -> None:
        self._engine, self._survey = engine, survey

    def describe(self) -> bytes:
        self._found = found = self._survey()
        if reason := eligibility.device_refusal(found.device):
            raise UnsupportedError(reason)
        if not (counts := sorted({count for count in found.counts if 0 < count <= MAX_TOKENS})):
            raise UnsupportedError(f"it captures no full decode graph of up to {MAX_TOKENS} tokens")
        named = (each for model in found.models for each in model.named_modules(remove_duplicate=False))
        decoding = (module for name, module in named if found.is_plain(name, module) and not any(x in name for x in _ENCODERS))
        self._layers = {layer: guest.shape_of(layer) for layer in decoding if routing.refusal(layer) is None}
        sizes = sorted({(shape.width, shape.inputs) for shape in self._layers.values()})
        return json.dumps([counts, sizes]).encode()

    def plan(self, descriptions: Sequence[bytes]) -> bytes:
        wanted = [*map(json.loads, descriptions)]
        counts = sorted({count for each, _ in wanted for count in each})
        shapes = [Shape((outputs,), inputs) for outputs, inputs in sorted({tuple(size) for _, each in wanted for size in each})]
        if (given := named_plan(None)) is not None:
            counts = [count for count in counts if count in given.tokens]
            lacking = [shape for shape in shapes if not any((shape, count) in given._choices for count in counts)]
            if shapes and lacking == shapes:
                raise PlanError(f"the plan has none of its projections; make it with `plan --host {self._engine} --tp N`")
            if lacking:
                log_of(self._engine).warning("specialized-decode's plan lacks %s", ", ".join(map(str, lacking)))
            if is_current(given, self._found.device):
                return given._to_bytes()
        return Planner(self._found.device).for_engine(shapes, counts)._to_bytes()

    def prepare(self, content: bytes) -> None:
        self._plan, gpu = Plan._from_bytes(content), jit.gpu_of(self._found.device)
        uses = {}
        for layer, shape in self._layers.items():
            whole = routing.projection_of(layer)
            for tokens, tactic in self._tactics(shape).items():
                check_covers(self._plan, [shape], tokens, gpu)
                for each in (whole, Projection(whole.weights, (None,))):
                    uses[each.shape, tokens] = (each, tokens, tactic)
        projection.compile_all(uses.values(), gpu)
        for use in uses.values():
            projection.prepare(*use)

    def install(self) -> None:
        for layer, shape in self._layers.items():
            if any(tactic != Stock() for tactic in self._tactics(shape).values()):
                guest.attach(layer, self._tactics(shape))
        self._found.install()

    def _tactics(self, shape: Shape) -> dict[int, Any]:
        return {tokens: choice.tactic for (each, tokens), choice in self._plan._choices.items() if each == shape}
