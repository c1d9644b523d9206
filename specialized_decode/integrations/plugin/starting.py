"""After an engine has loaded its weights: one plan for the ranks' own shapes, compiled and
attached on each.
"""

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import jit
from ...engine import graphs, routing
from ...errors import PlanError, UnsupportedError, first_line, unsupported_reason
from ...operands import Projection
from ...ops import eligibility, projection
from ...plan import Plan
from ...planner.making import Planner
from ...planner.step_planning import is_current, named_plan
from ...planner.store import check_covers
from ...tactics import MAX_TOKENS, Shape, Stock, Tactic
from . import in_graph, log_of, stay_stock, warnings_to_log
from .agreement import agree
from .own_gemms import has_own_gemm

_ENCODERS = ("visual", "vision", "audio")  # no decode graph runs them


class Survey(NamedTuple):
    """What an engine finds on one rank."""

    device: torch.device
    models: Sequence[nn.Module]
    is_plain: Callable[[str, Any], bool]  # by a module's name: whether it runs the engine's plain GEMM
    counts: Iterable[int]
    install: Callable[[], None]  # wraps the patch points, which have been found


def start(engine: str, group: Callable[[], Any], survey: Callable[[], Survey]) -> None:
    """Plans and routes an engine's layers, or logs why they stay stock. It never raises. `survey` raises
    `UnsupportedError` for a reason to stay stock.
    """
    rank = _Rank(engine, survey)
    with _or_stock(engine):
        agree(group(), rank.describe, rank.plan, rank.prepare)
        rank.install()


def make_routable(engine: str, survey: Callable[[], Survey]) -> bool:
    """Plans nothing, but lets a later `start` reach layers that have been traced by then.

    Gives whether it could.
    """
    rank = _Rank(engine, survey)
    with _or_stock(engine):
        rank.describe()
        rank.install(unplanned=True)
        return True
    return False


@contextlib.contextmanager
def _or_stock(engine: str) -> Iterator[None]:
    try:
        with warnings_to_log(engine):
            yield
    except Exception as error:  # nothing may stop the engine from starting
        stay_stock(engine, first_line(error))
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # the engine sizes its caches next


class _Rank:
    def __init__(self, engine: str, survey: Callable[[], Survey]) -> None:
        self._engine, self._survey = engine, survey

    def describe(self) -> bytes:
        self._found = found = self._survey()
        eligibility.check_device(found.device)
        graphs.check_allocator(found.device)
        if not (counts := sorted({count for count in found.counts if 0 < count <= MAX_TOKENS})):
            raise UnsupportedError(f"it captures no full decode graph of up to {MAX_TOKENS} tokens")
        named = (each for model in found.models for each in model.named_modules(remove_duplicate=False))
        decoding = (
            module
            for name, module in named
            if found.is_plain(name, module) and not any(x in name for x in _ENCODERS)
        )
        self._layers = {
            layer: in_graph.shape_of(layer)
            for layer in decoding
            if unsupported_reason(routing.check_routable, layer) is None
        }
        sizes = sorted({(shape.width, shape.inputs) for shape in self._layers.values()})
        return json.dumps([counts, sizes]).encode()

    def plan(self, descriptions: Sequence[bytes]) -> bytes:
        wanted = [*map(json.loads, descriptions)]
        counts = sorted({count for each, _ in wanted for count in each})
        shapes = [
            Shape((outputs,), inputs)
            for outputs, inputs in sorted({tuple(size) for _, each in wanted for size in each})
        ]
        planner, given = Planner(self._found.device), named_plan(None)
        if given is not None and shapes and not {shape for shape, _ in given._choices} & set(shapes):
            raise PlanError(
                f"the plan has none of its projections; make it with `plan --host {self._engine} --tp N`"
            )
        known = given._choices if given is not None and is_current(given, self._found.device) else {}
        choices = [choice for choice in known.values() if choice.shape in shapes]
        lacking = defaultdict[tuple[int, ...], list[Shape]](list)  # by the counts that they lack
        for shape in shapes:
            if absent := tuple(count for count in counts if (shape, count) not in known):
                lacking[absent].append(shape)
        for absent, group in lacking.items():
            if known:
                message = "specialized-decode plans what the named plan lacks: %s at %s tokens"
                log_of(self._engine).warning(message, ", ".join(map(str, group)), list(absent))
            choices += planner.for_engine(group, absent)._choices.values()
        return Plan(planner.store.environment, choices)._to_bytes()

    def prepare(self, content: bytes) -> None:
        plan, gpu = Plan._from_bytes(content), jit.gpu_of(self._found.device)
        self._tactics = self._routable(plan)
        uses = {}
        for layer, shape in self._layers.items():
            whole = routing.projection_of(layer)
            for tokens, tactic in self._tactics[shape].items():
                check_covers(plan, [shape], tokens, gpu)
                for each in (whole, Projection(whole.weights, (None,))):
                    uses[each.shape, tokens] = (each, tokens, tactic)
        projection.compile_all(uses.values(), gpu)
        for use in uses.values():
            projection.prepare(*use)

    def install(self, *, unplanned: bool = False) -> None:
        for layer, shape in self._layers.items():
            if unplanned or self._tactics[shape]:
                in_graph.attach(layer, {} if unplanned else self._tactics[shape])
        self._found.install()

    def _routable(self, plan: Plan) -> dict[Shape, dict[int, Tactic]]:
        """Our tactics by shape and token count, where torch's GEMM is what they would replace."""
        layers = defaultdict[Shape, list[nn.Module]](list)
        for layer, shape in self._layers.items():
            layers[shape].append(layer)
        tactics: dict[Shape, dict[int, Tactic]] = {shape: {} for shape in layers}
        for (shape, tokens), choice in plan._choices.items():
            ours = shape in layers and choice.tactic != Stock()
            if ours and not any(has_own_gemm(layer, tokens) for layer in layers[shape]):
                tactics[shape][tokens] = choice.tactic
        return tactics
