"""Generates one sequence with verify steps where drafts pay, and with plain steps where they do not.

A draft is accepted as far as it equals what the model itself chooses. The sampling kernel's noise depends only on the seed and
the position, so a sampled sequence, too, is the one that plain steps would give.
"""

from collections.abc import Collection, Iterator, Sequence

from ..operands import MAX_WIDTH
from . import generating
from .drafters import Drafter
from .generating import Row, Rule
from .slots import SlotBatch

# Costs are counted in bytes, not timed, so that a call takes the same steps each time.
_WIDER = 0.15  # what a verify step costs beyond a plain one
_LATENCY_BYTES = 200e6  # that a step could have read while its kernels start and end
_ROUND_TRIP_BYTES = 1200e6  # the same for the host's work around a verify step
_ALLOWANCE = 0.015  # the share of plain steps' time that drafts may lose
_MOST_CREDIT = 8


class Speculation:
    """Keeps an account, in plain steps, of what drafts have saved and cost. While it is overdrawn, none is made."""

    def __init__(self, batch: SlotBatch, drafter: Drafter) -> None:
        self._batch, self._drafter = batch, drafter
        step = batch.engine.model.step_bytes() + _LATENCY_BYTES
        self._cost = _WIDER + _ROUND_TRIP_BYTES * (2 if drafter.step_bytes else 1) / step
        self._cost_a_token = (drafter.step_bytes + _LATENCY_BYTES) / step if drafter.step_bytes else 0
        self._credit, self._counted = 0.0, 0
        self.proposed = self.accepted = 0

    def is_due(self, history: Sequence[int]) -> bool:
        self._credit = min(_MOST_CREDIT, self._credit + _ALLOWANCE * (len(history) - (self._counted or len(history))))
        self._counted = len(history)
        return self._credit >= 0 and self._drafter.offers(history, self._cost)

    def draft(self, history: Sequence[int], left: int) -> list[int]:
        """The tokens to verify, from the last of the history on, when `left` more are wanted. Empty if a plain step is due."""
        if left < 2 or not self.is_due(history):
            return []
        return [history[-1], *self._drafter.propose(history, min(left, MAX_WIDTH) - 1)]

    def accept(self, draft: Sequence[int], count: int) -> None:
        self._batch.engine.accept(self._batch.slots, [count])
        self._credit += count - 1 - self._cost - self._cost_a_token * (len(draft) - 1)
        self.proposed, self.accepted = self.proposed + len(draft) - 1, self.accepted + count - 1

    def generate(self, row: Row, count: int, stops: Collection[int], rule: Rule | None) -> Iterator[dict[int, int]]:
        """As `generating.generate`, for one row."""
        history, engine, end = row.history, self._batch.engine, len(row.history) + count
        while len(history) < end and history[-1] not in stops:
            banning = rule is not None and len(history) < rule.banned_until
            if banning or not (draft := self.draft(history, end - len(history))):
                yield from generating.generate(self._batch, [row], end - len(history), stops, rule, lambda: self.is_due(history))
                continue
            step = engine.prepare_verify(self._batch.slots, [draft], sampling=rule is not None)
            if rule and step.sampler:
                seen = [history[rule.ignored[0] :] + draft[1 : index + 1] for index in range(len(draft))]
                step.sampler.load(rule.settings, [row.seed] * len(draft), seen, {})
            positions = step.positions[: len(draft)]
            engine.run_verify(step, self._batch.slots, [draft])
            step.wait()
            chosen = step.chosen(positions)
            taken = next(i + 1 for i, token in enumerate(chosen) if token in stops or draft[i + 1 : i + 2] != [token])
            self.accept(draft, taken)
            for token in chosen[:taken]:
                history.append(token)
                yield {0: token}
