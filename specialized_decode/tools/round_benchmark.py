"""What `bench --draft` measures: whole rounds against the plain step."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from ..cache.manager import ROUND_ROOM
from ..engine.decode import DecodeStep
from ..engine.model_runner import ModelRunner
from ..engine.round_runner import Pace, RoundRunner
from ..engine.rounds import Limits, Round
from ..operands import MAX_WIDTH
from ..plan import Plan
from ..planner.making import Planner
from ..planner.timing import MAX_REPLAYS, Stopwatch, Timing
from .draft_choice import DraftChoice


def run(
    host: Any,
    choice: DraftChoice,
    batches: Sequence[int],
    context: int,
    plan: Plan | None,
    *,
    every_depth: bool,
    pack_weights: bool,
) -> dict[str, Any]:
    """With `every_depth`, times each depth that the scheduler would choose among for a batch."""
    end = context + MAX_REPLAYS * MAX_WIDTH
    runner = choice.runner(host, plan, max(batches), end, pack_weights)
    rounds, planner, rows = RoundRunner(runner), Planner(runner.cache.device), list[dict[str, Any]]()
    with runner.session():
        slots = runner.cache.open(max(batches))
        runner.cache.reserve(dict.fromkeys(slots, end), ROUND_ROOM)
        runner.cache.lengths.update(dict.fromkeys(slots, context - 1))
        for batch in batches:
            runner.tactics.for_batch(batch)
            priced = rounds.prepare(batch, Pace.QUEUED, MAX_WIDTH - 1).rounds if every_depth else {}
            if not priced:
                rounds.prepare(batch, Pace.QUEUED, choice.depth, always=True)
            depths = [*priced] or [choice.depth]
            with planner.working(len(depths), "Timing") as stopwatch:
                plain = stopwatch.time_replays(_plain_step(runner, slots[:batch], stopwatch).run)
                for depth, step in _loaded_rounds(runner, rounds, slots[:batch], depths, end):
                    rows.append(row_of(batch, depth, stopwatch.time_replays(step.run), plain))
                    planner.advance()
    return {"environment": asdict(planner.store.environment), "context": context, "rows": rows}


def _tokens(runner: ModelRunner, slots: Sequence[int]) -> list[int]:
    return [slot % runner.model.spec.vocabulary for slot in slots]


def _plain_step(runner: ModelRunner, slots: Sequence[int], stopwatch: Stopwatch) -> DecodeStep:
    """The step of a model without a drafter. The runner's own would keep the drafter's cache right."""
    rows = runner.tactics.rows_for(len(slots))
    step = DecodeStep(
        runner.tactics.model_for(rows),
        runner.cache,
        rows,
        runner.tactics.for_batch(rows),
        stopwatch.graph_runner,
    )
    step.load(slots, _tokens(runner, slots))
    return step


def _loaded_rounds(
    runner: ModelRunner, rounds: RoundRunner, slots: Sequence[int], depths: Sequence[int], end: int
) -> Iterator[tuple[int, Round]]:
    for depth in depths:
        step = rounds.step(Round, len(slots), depth, sampling=False)
        step.load_sequences(slots, _tokens(runner, slots), [Limits(end, depth)] * len(slots))
        yield depth, step


def row_of(batch: int, depth: int, own: Timing, plain: Timing) -> dict[str, Any]:
    cost = own.us / plain.us
    return {
        "tokens": batch,
        "draft_tokens": depth,
        "us": own.us,
        "spread_us": own.spread_us,
        "plain_us": plain.us,
        "plain_spread_us": plain.spread_us,
        "plain_steps": round(cost, 3),
        "break_even_tokens": round(max(cost, 1), 3) if cost <= depth + 1 else None,
        "best_speedup": round((depth + 1) / cost, 3),
    }
