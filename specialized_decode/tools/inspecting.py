"""What `dump` does with a model: one planned step or round, read back, timed and compared."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

import torch

from ..cache.manager import ROUND_ROOM
from ..dump.records import Dump
from ..engine import dumping
from ..engine.decode import DecodeStep
from ..engine.graphs import GraphRunner
from ..engine.model_runner import ModelRunner
from ..engine.round_runner import Pace, RoundRunner
from ..engine.rounds import Limits, Round
from ..engine.steps import width_for
from ..errors import UnsupportedError, unsupported_reason
from ..models.binding import bind_wholly
from ..operands import MAX_WIDTH
from ..plan import Plan
from ..planner.roof import roof_gb_per_s
from ..planner.step_planning import StepPlanning
from ..planner.store import environment_of
from .comparing import Check, compare
from .draft_choice import DraftChoice
from .tracing import RUNS, with_times

S = TypeVar("S", bound=DecodeStep)

_SPARE_TOKENS = 2 * MAX_WIDTH + RUNS  # for the compared step, and the timed one, which each run advances


def _random_tokens(runner: ModelRunner, batch: int, count: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(runner.model.spec.vocabulary, (batch, count), generator=generator)


def _read_back(
    runner: ModelRunner, capture: Callable[[], S], title: str, rows: int, batch: int, context: int
) -> tuple[S, Dump]:
    dumps, device = list[Dump](), runner.cache.device
    with dumping.reading(
        title, dumps.append, stock_reason=runner.tactics.stock_reason(rows), context=context, live=batch
    ):
        step = capture()
    if not dumps:
        raise UnsupportedError("the graph could not be read back")
    environment, roof = asdict(environment_of(device)), round(roof_gb_per_s(device))
    return step, replace(dumps[0], environment=environment, roof_gb_per_s=roof)


class Inspection:
    """A step to dump or compare: `batch` sequences of random tokens, whose next step attends over `context`
    of them.

    With a `width` above 1, that is a verify step.
    """

    def __init__(
        self,
        host: Any,
        plan: Plan | None,
        batch: int,
        context: int,
        *,
        width: int = 1,
        pack_weights: bool = False,
    ) -> None:
        bind_wholly(host)
        self._runner = runner = ModelRunner(
            host, StepPlanning(plan), batch, batch * (context + _SPARE_TOKENS), pack_weights=pack_weights
        )
        if width > 1 and (reason := unsupported_reason(runner.model.check_verifiable)):
            raise UnsupportedError(f"drafts cannot be verified: the model {reason}")
        self._context, self._width = context, width
        ids = _random_tokens(runner, batch, context - 1 + width)
        with runner.session():
            self._slots, self._drafts = runner.cache.open(batch), ids[:, -width:].tolist()
            if context > 1:
                runner.prefill(self._slots, ids[:, :-width].tolist())
            runner.cache.reserve(dict.fromkeys(self._slots, _SPARE_TOKENS))
            self._rows = (
                runner.tactics.rows_for(batch) if width == 1 else runner.tactics.verify_rows(batch, width)
            )
            self._model, self._tactics = (
                runner.tactics.model_for(self._rows),
                runner.tactics.for_batch(self._rows),
            )
        self._graph_runner = GraphRunner(runner.cache.device) if runner.on_gpu else None

    def compare(self) -> tuple[int, float, Check | None]:
        """How many stages passed, the largest error among them, and the first that did not.

        Call it before `dump`.
        """
        runner, errors = self._runner, list[float]()
        with runner.session():
            for check in compare(
                self._model,
                runner.cache,
                self._slots,
                self._drafts,
                self._rows,
                self._tactics,
                self._graph_runner,
            ):
                if check.fault:
                    return len(errors), max(errors, default=0), check
                errors.append(check.error)
        return len(errors), max(errors), None

    def dump(self, title: str) -> Dump:
        runner, rows = self._runner, self._rows
        capture = partial(
            DecodeStep, self._model, runner.cache, rows, self._tactics, self._graph_runner, width=self._width
        )
        with runner.session():
            step, dump = _read_back(runner, capture, title, rows, len(self._slots), self._context)
            step.load_drafts(self._slots, self._drafts)
            return with_times(dump, step.run)


class RoundInspection:
    """A round to dump, as the scheduler would run it for `batch` sequences of `context` random tokens."""

    def __init__(
        self,
        host: Any,
        plan: Plan | None,
        batch: int,
        context: int,
        choice: DraftChoice,
        *,
        pack_weights: bool = False,
    ) -> None:
        bind_wholly(host)
        room = RUNS * (choice.depth + 1) + 1  # so that no replay ends a sequence
        self._runner = runner = choice.runner(host, plan, batch, context + room, pack_weights)
        self._rounds, self._context = RoundRunner(runner), context
        self._limits, ids = Limits(context - 1 + room, choice.depth), _random_tokens(runner, batch, context)
        with runner.session():
            self._slots, self._tokens = runner.cache.open(batch), ids[:, -1].tolist()
            if context > 1:
                runner.prefill(self._slots, ids[:, :-1].tolist())
            runner.cache.reserve(dict.fromkeys(self._slots, room), ROUND_ROOM)
            self._rounds.prepare(batch, Pace.QUEUED, choice.depth, always=True)

    def dump(self, title: str) -> Dump:
        runner, batch, depth = self._runner, len(self._slots), self._limits.drafts
        capture = partial(self._rounds.step, Round, batch, depth, sampling=False)
        rows = runner.tactics.rows_for(batch) * width_for(depth + 1)
        with runner.session():
            step, dump = _read_back(runner, capture, title, rows, batch, self._context)
            step.load_sequences(self._slots, self._tokens, [self._limits] * batch)
            return with_times(_with_drafts_named(dump), step.run)


def _with_drafts_named(dump: Dump) -> Dump:
    """A drafter's layers have the same stages as the model's, and would be folded in with them."""
    first = next(index for index, stage in enumerate(dump.stages) if stage.operation == "verify inputs")
    drafts = (
        replace(stage, operation=f"draft {stage.operation.removeprefix('draft ')}")
        for stage in dump.stages[:first]
    )
    return replace(dump, stages=(*drafts, *dump.stages[first:]))
