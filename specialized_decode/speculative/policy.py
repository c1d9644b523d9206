"""Generates one sequence with verify steps where drafts pay, and with plain steps where they do not.

A draft is accepted as far as it equals what the model itself chooses. The sampling kernel's noise depends
only on the seed and the position, so a sampled sequence, too, is the one that plain steps would give.
"""

from collections.abc import Callable, Collection, Generator, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ..engine import generating
from ..engine.decode import DecodeStep
from ..engine.generating import Row, Rule
from ..engine.slots import SlotBatch
from ..errors import KernelError, SamplingError, first_line
from ..operands import Mark
from .proposers import Drafter

# Costs are counted in bytes, not timed, so that a call takes the same steps each time.
_WIDER = 0.15  # what a verify step costs beyond a plain one
_LATENCY_BYTES = 200e6  # that a step could have read while its kernels start and end
_ROUND_TRIP_BYTES = 1200e6  # the same for the host's work around a verify step
_ALLOWANCE = 0.015  # the share of plain steps' time that drafts may lose
_MOST_CREDIT = 8


class Verified(NamedTuple):
    draft: list[int]  # from the last token of the history on
    step: DecodeStep
    logits: Tensor  # [1, the step's width, vocabulary], which last until the next step


class Speculation:
    """Keeps an account, in plain steps, of what drafts have saved and cost.

    While it is overdrawn, none is made.
    """

    def __init__(self, batch: SlotBatch, drafter: Drafter) -> None:
        self._batch, self._drafter, model = batch, drafter, batch.engine.model
        read = model.step_bytes()
        step, more_experts = read + _LATENCY_BYTES, model.step_bytes(2) - read
        drafters = drafter.step_bytes
        self._cost = _WIDER + _ROUND_TRIP_BYTES * (2 if drafters else 1) / step
        self._cost_a_token = (more_experts + (drafters + _LATENCY_BYTES if drafters else 0)) / step
        self._credit, self._counted = 0.0, 0
        self.proposed = self.accepted = 0
        self.stopped: str | None = None  # why no more is drafted
        self._asked = self._overdrawn = 0  # tokens
        if drafter.most <= self._cost + self._cost_a_token * drafter.most:
            model_is = (
                "on so small a model"
                if drafter.most <= self._cost or not drafters
                else "beside so large an assistant"
            )
            self.stopped = (
                f"nothing is drafted: {model_is}, a right draft of {drafter.most} would cost more "
                "than it saves"
            )

    @property
    def reason(self) -> str | None:
        """Why no more was drafted."""
        if self.stopped or not self._asked:
            return self.stopped
        if self._overdrawn:
            return f"drafting paused for {self._overdrawn} tokens: the drafts had cost more than they saved"
        return None if self.proposed else "nothing is drafted: no match was long enough to pay"

    def is_due(self, history: Sequence[int]) -> bool:
        new, self._counted = len(history) - (self._counted or len(history)), len(history)
        self._credit = min(_MOST_CREDIT, self._credit + _ALLOWANCE * new)
        self._asked, self._overdrawn = self._asked + new, self._overdrawn + (new if self._credit < 0 else 0)
        return not self.stopped and self._credit >= 0 and self._drafter.offers(history, self._cost)

    def verify(
        self, history: Sequence[int], left: int, rule: Rule | None = None, seed: int = 0
    ) -> Verified | None:
        """Drafts and launches a verify step, when `left` more tokens are wanted.

        None if a plain step is due.
        """
        banning = rule.bans_left(history) if rule else 0
        left, engine, slots = (
            min(left, banning or left),
            self._batch.engine,
            self._batch.slots,
        )  # a ban holds for a whole step
        if left < 2 or not self.is_due(history):
            return None
        self._batch.settle()
        try:
            draft = [history[-1], *self._drafter.propose(history, min(left - 1, self._drafter.most))]
            step = engine.prepare_verify(slots, [draft], sampling=rule is not None)
            if rule and step.sampler:
                seen = [[*history[rule.ignored[0] :], *draft[1 : index + 1]] for index in range(len(draft))]
                step.sampler.load(
                    rule.settings, [seed] * len(draft), seen, {Mark.BANNED: rule.banned if banning else ()}
                )
            return Verified(draft, step, engine.run_verify(step, slots, [draft]))
        except (KernelError, SamplingError) as error:  # the sequence is as it was
            self.stopped = f"drafting stopped: {first_line(error)}"
            return None

    def accept(self, draft: Sequence[int], count: int) -> None:
        self._batch.engine.accept(self._batch.slots, [count])
        self._credit += count - 1 - self._cost - self._cost_a_token * (len(draft) - 1)
        self.proposed, self.accepted = self.proposed + len(draft) - 1, self.accepted + max(0, count - 1)

    def generate(
        self, row: Row, count: int, stops: Collection[int], rule: Rule | None, is_void: Callable[[], bool]
    ) -> Generator[dict[int, int], None, None]:
        """As `generating.generate`, for one row."""
        history, end = row.history, len(row.history) + count
        while (left := end - len(history)) and history[-1] not in stops:
            if (verified := self.verify(history, left, rule, row.seed)) is None:
                is_due = partial(self.is_due, history)
                yield from generating.generate(
                    self._batch, [row], left, stops, rule, pause=is_due, is_void=is_void
                )
            else:
                yield from self._accepted(verified, history, stops, is_void)
            if len(history) < end and is_void():
                return

    def _accepted(
        self, verified: Verified, history: list[int], stops: Collection[int], is_void: Callable[[], bool]
    ) -> Generator[dict[int, int], None, None]:
        """The sequence takes only the tokens that have been yielded when this ends."""
        (draft, step, _), before = verified, len(history)
        step.wait()
        chosen = step.chosen(
            [position - 1 for position in step.positions[: len(draft)]]
        )  # the run has moved them on
        try:
            for index, token in enumerate(chosen):
                if is_void():
                    return
                generating.require_chosen([token])
                history.append(token)
                yield {0: token}
                if token in stops or draft[index + 1 : index + 2] != [token]:
                    return
        finally:
            self.accept(draft, len(history) - before)
