"""Plans, prices and captures a model runner's rounds."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import TypeVar

from ..cache.manager import ROUND_ROOM, CacheManager
from ..models.model import Model
from ..models.parts import Tactics
from ..tactics import MAX_TOKENS, Shape, Tactic
from .decode import DecodeStep
from .graphs import GraphRunner
from .model_runner import ModelRunner
from .rounds import DraftedStep, Limits, Round
from .steps import StepKey, width_for

S = TypeVar("S", bound=DraftedStep)

_WIDER = 0.15  # what a verify step costs beyond a plain one, where that cannot be measured
_CONTEXT = 512  # of the sequences that are timed


class Pace(Enum):
    """How a round is run."""

    QUEUED = "queued"  # the drafter's, behind the one before
    AWAITED = "awaited"  # the drafter's, and the caller's code sees each of its tokens before the next
    GIVEN = "given"  # its drafts come from the CPU, which must wait for the one before
    GIVEN_AWAITED = "given and awaited"

    @property
    def is_given(self) -> bool:
        return self in (Pace.GIVEN, Pace.GIVEN_AWAITED)

    def depths(self, most: int) -> list[int]:
        """Among which the policy chooses. Given drafts cost nothing here, so they fill their step."""
        if self.is_given:
            return [depth for depth in (1, 3, 7, 15) if depth < width_for(most + 1)]
        return [depth for depth in (1, 2, 3, 5, 7, 15) if depth <= most]


@dataclass
class Costs:
    rounds: dict[int, float] = field(default_factory=dict)  # by depth, in plain steps
    plain_us: float | None = None  # None where they are estimated from bytes
    most: int = 0  # the wish that they have been priced for


class RoundRunner:
    """Every call is made inside the runner's `session`."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self._start_again()

    def _start_again(self) -> None:
        self._table = weakref.ref(self.runner.tactics)
        self._costs = defaultdict[bool, dict[int, dict[Pace, Costs]]](dict)  # by `given`, and by sequences
        self._tactics: dict[tuple[int, int], Tactics] = {}  # of the drafter, by sequences and depth

    def prepare(self, batch: int, pace: Pace, most: int, *, always: bool = False) -> Costs:
        """Plans the rounds of up to `most` drafts, so that no call stops halfway, and prices them.

        For a request that `always` wants so many, it plans that one alone.
        """
        sequences, given = self.runner.tactics.rows_for(batch), pace.is_given
        prepared = self._prepared(given)
        if not given and self.runner.drafter is None:
            return Costs()
        costs = prepared.get(sequences, {}).get(pace, Costs())
        if always:
            self._plan(sequences, most, given)
        elif most > costs.most:
            costs = self._priced(sequences, pace, most)
        prepared.setdefault(sequences, {})[pace] = costs
        return costs

    def costs(self, batch: int, pace: Pace) -> Mapping[int, float] | None:
        """What a round of each depth costs in plain steps; None if no round of this batch is prepared."""
        prepared = self._prepared(pace.is_given).get(self._sequences_for(batch, pace.is_given))
        return prepared.get(pace, Costs()).rounds if prepared else None

    def step(self, kind: type[S], batch: int, depth: int, *, sampling: bool, given: bool = False) -> S:
        sequences, width = self._sequences_for(batch, given), width_for(depth + 1)
        make = partial(kind, depth=depth, draft_tactics=self._plan(sequences, depth, given))
        return self.runner.captured(
            StepKey(sequences * width, sampling, width, False, (kind, depth, given)), make
        )

    def _prepared(self, given: bool) -> dict[int, dict[Pace, Costs]]:
        if self._table() is not self.runner.tactics:
            self._start_again()
        return self._costs[given]

    def _sequences_for(self, batch: int, given: bool) -> int:
        return min((count for count in self._prepared(given) if count >= batch), default=0)

    def _plan(self, sequences: int, depth: int, given: bool) -> Tactics | None:
        """Plans a round, and gives its drafter's tactics. Shapes that the model has keep the model's."""
        runner = self.runner
        runner.tactics.for_exactly(rows := sequences * width_for(depth + 1))
        runner.expect_rows(rows)
        if given or runner.drafter is None:
            return None
        if (sequences, depth) not in self._tactics:
            uses, tactics = [*runner.drafter.drafting(sequences, depth)], dict[Shape, Tactic]()
            for count in {tokens for _, tokens in uses if tokens in runner.tactics.counts}:
                own, known = (
                    [each for each, tokens in uses if tokens == count],
                    runner.tactics.for_batch(count),
                )
                tactics |= {each.shape: known[each.shape] for each in own if each.shape in known}
                tactics |= runner.tactics.planning.alone(
                    [each for each in own if each.shape not in known], count
                )
            self._tactics[sequences, depth] = tactics
        return self._tactics[sequences, depth]

    def _priced(self, sequences: int, pace: Pace, most: int) -> Costs:
        runner, model = self.runner, self.runner.tactics.model_for(sequences)
        drafter = None if pace.is_given else runner.drafter
        counts = runner.tactics.counts if runner.on_gpu else range(MAX_TOKENS + 1)
        depths = pace.depths(min(most, drafter.usual) if drafter else most)
        depths = [each for each in depths if sequences * width_for(each + 1) in counts]
        for depth in depths:
            self._plan(sequences, depth, drafter is None)
        if depths and runner.on_gpu and not model.calls:  # the host's code is not run on scratch tokens
            shapes = [each.shape for each, _ in drafter.drafting(sequences, 1)] if drafter else []
            subject = [*runner.tactics.for_batch(sequences), *shapes], len(model.layers), pace.value
            runs = partial(self._on_scratch, sequences, pace, depths)
            times = runner.tactics.planning.round_times(subject, sequences, depths, runs, runner.cache.device)
            plain_us = next((each.plain_us for each in times), None)
            return Costs({each.drafts: each.us / each.plain_us for each in times}, plain_us, most)
        drafted = {each: drafter.draft_bytes(each) if drafter else 0 for each in depths}
        read = {each: model.step_bytes(sequences * (each + 1)) + size for each, size in drafted.items()}
        return Costs(
            {each: _WIDER + size / model.step_bytes(sequences) for each, size in read.items()}, None, most
        )

    def _on_scratch(
        self, sequences: int, pace: Pace, depths: list[int], graph_runner: GraphRunner, runs: int
    ) -> Iterator[tuple[int, Callable[[], object]]]:
        """The plain step, as depth 0, and a round of each depth. Each may be run so many times."""
        runner, model, drafter = self.runner, self.runner.model, self.runner.drafter
        end = _CONTEXT + runs * (max(depths) + 1)
        cache = CacheManager(
            model.spec, model.embedding, sequences, sequences * end, drafter.spec if drafter else None
        )
        slots = cache.open(sequences)
        cache.reserve(dict.fromkeys(slots, end), ROUND_ROOM)
        cache.lengths.update(dict.fromkeys(slots, _CONTEXT))
        tokens = [slot % model.spec.vocabulary for slot in slots]

        def arguments(rows: int) -> tuple[Model, CacheManager, int, Tactics, GraphRunner]:
            return runner.tactics.model_for(rows), cache, rows, runner.tactics.for_batch(rows), graph_runner

        (plain := DecodeStep(*arguments(sequences), drafter=drafter)).load(slots, tokens)
        yield 0, plain.run
        for depth in depths:
            width, tactics = width_for(depth + 1), self._plan(sequences, depth, pace.is_given)
            step = Round(
                *arguments(sequences * width),
                width=width,
                depth=depth,
                draft_tactics=tactics,
                drafter=drafter,
            )
            given = [[0] * depth] * sequences if pace.is_given else ()
            (load := partial(step.load_sequences, slots, tokens, [Limits(end, depth)] * sequences, given))()
            # The model is checked for changes after each token that the caller's code sees, which a plain
            # step hides and this round does not. The rest of a token's work on the CPU takes about as long,
            # and the round's own as much as one token's.
            checks = 2 * (depth + 2) if pace in (Pace.AWAITED, Pace.GIVEN_AWAITED) else 0
            yield depth, step.run if pace is Pace.QUEUED else partial(self._awaited, step, load, checks)

    def _awaited(self, step: Round, load: Callable[[], None], checks: int) -> None:
        load()
        turns = step.positions
        step.run()
        step.wait()
        step.read(turns, [None] * len(turns))
        for _ in range(checks):
            self.runner.is_stale()
