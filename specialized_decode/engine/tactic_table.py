"""Which token count a batch is padded to, and the tactics of that count."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch

from ..models.model import Model
from ..models.parts import Tactics
from ..operands import Projection
from ..plan import RoundTime
from ..tactics import MAX_SKINNY_TOKENS, MAX_TOKENS
from .drafter import Drafter
from .graphs import GraphRunner
from .steps import TAIL_ROWS, rung_for

# For a graph runner and a number of runs: the plain step as depth 0, and a round of each depth.
ScratchRuns = Callable[[GraphRunner, int], Iterable[tuple[int, Callable[[], object]]]]

_STOCK_ROWS = 16  # above the plan, batches are padded to a multiple of this, to bound the number of graphs
_VERIFIED_SEQUENCES = 8  # the same for verify steps, each of which keeps its logits


class PromptTactics(Protocol):
    def compile(self) -> None: ...

    def check(self) -> None: ...

    def __call__(self, tokens: int) -> tuple[int, Tactics] | None:
        """The count that holds so many tokens, and its tactics."""


class Planning(Protocol):
    """Where tactics come from. Asked once for each count, when it is first needed."""

    def counts(self, model: Model) -> Sequence[int]: ...

    def tactics(self, model: Model, tokens: int) -> Tactics: ...

    def for_prompts(self, model: Model) -> PromptTactics | None:
        """Those that need no measuring."""

    def alone(self, projections: Iterable[Projection], tokens: int) -> Tactics:
        """For projections that are not the model's."""

    def round_times(
        self, subject: object, sequences: int, depths: Sequence[int], runs: ScratchRuns, device: torch.device
    ) -> Sequence[RoundTime]:
        """`subject` is plain data that tells these rounds from others."""


class TacticTable:
    """For one binding of a model, its `packed` twin and its drafter. A count is planned at its first use."""

    def __init__(
        self,
        planning: Planning,
        counts: list[int],
        model: Model,
        packed: Model | None,
        drafter: Drafter | None,
    ) -> None:
        self.planning, self.counts = planning, counts
        self._model, self._packed, self._drafter = model, packed, drafter
        self.used: dict[int, Tactics] = {}
        self._unpacked: dict[int, Tactics] = {}  # where those above are for packed weights

    def model_for(self, rows: int) -> Model:
        """Of a decode or verify step. Prefill and scoring read the host's weights alone."""
        return self._packed if self._packed and rows <= MAX_SKINNY_TOKENS else self._model

    def rows_for(self, batch: int) -> int:
        """Padding costs a few idle columns in each GEMM, and nothing in the mixers."""
        pads = self._model.embedding.is_cuda and not self._model.calls.sees_batch
        above = batch + -batch % _STOCK_ROWS if pads else batch
        return next((count for count in self.counts if count >= batch), above)

    def verify_rows(self, batch: int, width: int) -> int:
        if self.counts and batch * width > self.counts[-1] and batch > _VERIFIED_SEQUENCES:
            batch += -batch % _VERIFIED_SEQUENCES
        rows = batch * width
        while (rows := self.rows_for(rows)) % width:
            rows += 1
        return rows

    def rows_to_run(self, batch: int, before: int) -> int:
        """The rows for a batch whose last step had `before`, or 0.

        Within the plan it is a count that has been used, so that no call stops halfway to plan. Beyond it,
        where every size costs a capture, a batch falls by few and fixed rungs.
        """
        rows = self.rows_for(batch)
        if self._model.calls.sees_batch:
            return rows
        largest = max(self.counts, default=MAX_TOKENS)
        if used := [count for count in self.used if batch <= count <= largest]:
            return min(used)
        return rows if rows > before else min(before, rung_for(batch))

    def plan_tail(self, batch: int) -> None:
        """Plans the counts that a batch will fall to as its sequences end."""
        for rows in (each for each in (*self.counts[-1:], *TAIL_ROWS) if each < batch):
            self.for_batch(rows)

    def for_batch(self, batch: int) -> Tactics:
        rows = self.rows_for(batch)
        if rows not in self.used:
            self.used[rows] = self._planned(rows) if rows in self.counts else {}
        return self.used[rows]

    def for_exactly(self, rows: int) -> Tactics:
        """For a step that is not padded to a planned count."""
        return self.for_batch(rows) if rows == self.rows_for(rows) else {}

    def for_scoring(self, tokens: int) -> tuple[int, Tactics] | None:
        """The count that holds a prefill of so many tokens, and its tactics."""
        if (rows := self.rows_for(tokens)) not in self.counts or self._model.calls:
            return None
        if self.model_for(rows) is self._model:
            return rows, self.for_batch(rows)
        if rows not in self._unpacked:
            self._unpacked[rows] = self.planning.tactics(self._model, rows)
        return rows, self._unpacked[rows]

    def stock_reason(self, rows: int) -> str:
        if rows in self.counts:
            return f"the plan has nothing faster at {rows} tokens"
        return f"{rows} tokens are beyond the plan"

    def _planned(self, rows: int) -> Tactics:
        own = self.planning.tactics(self.model_for(rows), rows)
        return {**self.planning.alone(self._drafter.observing(), rows), **own} if self._drafter else own
