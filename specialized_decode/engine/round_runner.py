"""Plans, prices and captures the rounds of a model runner's drafter."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeVar

from ..cache.manager import ROUND_ROOM, CacheManager
from ..models.parts import Tactics
from ..tactics import MAX_TOKENS, Shape, Tactic
from .decode import DecodeStep
from .drafter import Drafter
from .graphs import GraphRunner
from .model_runner import ModelRunner, StepKey, width_for
from .rounds import DraftedStep, Limits, Round

S = TypeVar("S", bound=DraftedStep)

WIDER = 0.15  # what a verify step costs beyond a plain one, where that cannot be measured
_DEPTHS = (1, 2, 3, 5, 7, 15)  # among which the policy chooses
_CONTEXT = 512  # of the sequences that are timed


class RoundRunner:
    """Every call is made inside the runner's `session`."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._drafter = runner, runner.drafter
        self._costs: dict[int, Mapping[int, float]] = {}  # by sequences
        self._tactics: dict[tuple[int, int], Tactics] = {}  # of the drafts, by sequences and depth

    def prepare(self, batch: int, always: int = 0) -> None:
        """Plans and prices each depth for a batch, and plans that of `always`, so no call stops halfway."""
        if self._current() is None:
            return
        if (sequences := self._runner.rows_for(batch)) not in self._costs:
            self._costs[sequences] = self._priced(sequences)
        if always:
            self._plan(sequences, always)

    def costs(self, batch: int) -> Mapping[int, float] | None:
        """What a round of each depth costs in plain steps; None if no round of this batch is prepared."""
        return self._costs.get(self._sequences_for(batch)) if self._current() else None

    def step(self, kind: type[S], batch: int, depth: int, *, sampling: bool) -> S:
        sequences, width = self._sequences_for(batch), width_for(depth + 1)
        make = partial(kind, depth=depth, draft_tactics=self._plan(sequences, depth))
        return self._runner.captured(StepKey(sequences * width, sampling, width, drafts=(kind, depth)), make)

    def _current(self) -> Drafter | None:
        if self._drafter is not self._runner.drafter:
            self._drafter, self._costs, self._tactics = self._runner.drafter, {}, {}
        return self._drafter

    def _sequences_for(self, batch: int) -> int:
        return min((count for count in self._costs if count >= batch), default=0)

    def _plan(self, sequences: int, depth: int) -> Tactics:
        """Plans a round, and gives the tactics of its drafts. Shapes that the model has keep its tactics."""
        runner = self._runner
        if (sequences, depth) not in self._tactics:
            assert self._drafter is not None
            runner.exact_tactics(sequences * width_for(depth + 1))
            uses, tactics = [*self._drafter.drafting(sequences, depth)], dict[Shape, Tactic]()
            for count in {tokens for _, tokens in uses if tokens in runner.counts}:
                own, known = [each for each, tokens in uses if tokens == count], runner.tactics_for(count)
                tactics |= {each.shape: known[each.shape] for each in own if each.shape in known}
                tactics |= runner.planning.alone([each for each in own if each.shape not in known], count)
            self._tactics[sequences, depth] = tactics
        return self._tactics[sequences, depth]

    def _priced(self, sequences: int) -> Mapping[int, float]:
        runner, drafter = self._runner, self._drafter
        assert drafter is not None
        counts = runner.counts if runner.on_gpu else range(MAX_TOKENS + 1)
        depths = [
            each for each in _DEPTHS if each <= drafter.usual and sequences * width_for(each + 1) in counts
        ]
        for depth in depths:
            self._plan(sequences, depth)
        model = runner.model_for(sequences)
        if depths and runner.on_gpu and not model.calls:  # the host's code is not run on scratch tokens
            drafted = [each.shape for each, _ in drafter.drafting(sequences, 1)]
            key = model.spec, [*runner.tactics_for(sequences)], drafted, sequences, depths
            return runner.planning.round_costs(
                key, runner.cache.device, sequences, partial(self._on_scratch, sequences, depths)
            )
        read = {
            depth: model.step_bytes(sequences * (depth + 1)) + drafter.draft_bytes(depth) for depth in depths
        }
        return {depth: WIDER + size / model.step_bytes(sequences) for depth, size in read.items()}

    def _on_scratch(
        self, sequences: int, depths: list[int], graph_runner: GraphRunner, runs: int
    ) -> Iterator[tuple[int, Callable[[], object]]]:
        """The plain step, as depth 0, and a round of each depth. Each may be run so many times."""
        runner, drafter = self._runner, self._drafter
        assert drafter is not None
        end, model = _CONTEXT + runs * (max(depths) + 1), runner.model
        cache = CacheManager(model.spec, model.embedding, sequences, sequences * end, drafter.spec)
        slots = cache.open(sequences)
        cache.reserve(dict.fromkeys(slots, end), ROUND_ROOM)
        cache.lengths.update(dict.fromkeys(slots, _CONTEXT))
        tokens = [slot % model.spec.vocabulary for slot in slots]

        def on_scratch(make: Callable[..., DecodeStep], rows: int) -> DecodeStep:
            own = runner.model_for(rows), cache, rows, runner.tactics_for(rows), graph_runner
            return make(*own, drafter=drafter, width=rows // sequences)

        (plain := on_scratch(DecodeStep, sequences)).load(slots, tokens)
        yield 0, plain.run
        for depth in depths:
            make = partial(Round, depth=depth, draft_tactics=self._plan(sequences, depth))
            step = on_scratch(make, sequences * width_for(depth + 1))
            assert isinstance(step, Round)
            step.load_sequences(slots, tokens, [Limits(end, depth)] * sequences)
            yield depth, step.run
