"""Decides when a draft pays."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..models.model import Model
from .proposers import Proposer

# Costs are counted in bytes, not timed, so that a call takes the same steps each time.
_WIDER = 0.15  # what a verify step costs beyond a plain one
_LATENCY_BYTES = 200e6  # that a step could have read while its kernels start and end
_ROUND_TRIP_BYTES = 1200e6  # the same for the host's work around a verify step
_ALLOWANCE = 0.015  # the share of plain steps' time that drafts may lose
_MOST_CREDIT = 8


@dataclass
class Draft:
    """A draft that has been verified, and that its sequence has yet to take."""

    tokens: list[int]  # from the sequence's last token on
    start: int  # the new tokens that the sequence had
    logits: Tensor | None = None  # after each token, if the request's owner chooses


class Speculation:
    """Keeps an account, in plain steps, of what drafts have saved and cost.

    While it is overdrawn, none is made, unless the user has asked for drafts `always`.
    """

    def __init__(self, model: Model, proposer: Proposer, prompt: list[int], *, always: bool) -> None:
        self._proposer, self._prompt = proposer, prompt
        self.draft: Draft | None = None
        read = model.step_bytes()
        step, more_experts = read + _LATENCY_BYTES, model.step_bytes(2) - read
        drafters = proposer.step_bytes
        self._cost = _WIDER + _ROUND_TRIP_BYTES * (2 if drafters else 1) / step
        self._cost_a_token = (more_experts + (drafters + _LATENCY_BYTES if drafters else 0)) / step
        if always:
            self._cost = self._cost_a_token = 0
        self._credit, self._counted = 0.0, 0
        self.proposed = self.accepted = 0
        self.stopped: str | None = None  # why no more is drafted
        self._asked = self._overdrawn = 0  # tokens
        if proposer.most <= self._cost + self._cost_a_token * proposer.most:
            model_is = (
                "on so small a model"
                if proposer.most <= self._cost or not drafters
                else "beside so large an assistant"
            )
            self.stopped = (
                f"nothing is drafted: {model_is}, a right draft of {proposer.most} would cost more "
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

    def is_due(self, tokens: Sequence[int]) -> bool:
        """Whether to draft after these new tokens."""
        history = [*self._prompt, *tokens]
        new, self._counted = len(history) - (self._counted or len(history)), len(history)
        self._credit = min(_MOST_CREDIT, self._credit + _ALLOWANCE * new)
        self._asked, self._overdrawn = self._asked + new, self._overdrawn + (new if self._credit < 0 else 0)
        return not self.stopped and self._credit >= 0 and self._proposer.offers(history, self._cost)

    def propose(self, tokens: Sequence[int], most: int) -> list[int]:
        return self._proposer.propose([*self._prompt, *tokens], min(most, self._proposer.most))

    def settle(self, taken: int) -> None:
        """Closes the open draft, of which the sequence has taken so many tokens."""
        assert self.draft is not None
        proposed, self.draft = len(self.draft.tokens) - 1, None
        self._credit += max(taken, 1) - 1 - self._cost - self._cost_a_token * proposed
        self.proposed, self.accepted = self.proposed + proposed, self.accepted + max(0, taken - 1)

    def stop(self, reason: str) -> None:
        self.stopped = f"drafting stopped: {reason}"
