"""Decides when a draft pays that is proposed on the CPU, and so waits for it."""

from collections.abc import Sequence

from ..engine.round_runner import WIDER
from ..models.model import Model
from .proposers import Proposer

# Costs are counted in bytes, not timed, so that a call takes the same steps each time.
_LATENCY_BYTES = 200e6  # that a step could have read while its kernels start and end
_ROUND_TRIP_BYTES = 1200e6  # the same for the host's work around a verify step
_ALLOWANCE = 0.015  # the share of plain steps' time that drafts may lose
_MOST_CREDIT = 8


def round_trip(model: Model) -> float:
    """What it costs, in plain steps, that the CPU waits for a verify step."""
    return _ROUND_TRIP_BYTES / (model.step_bytes() + _LATENCY_BYTES)


class Account:
    """Keeps an account, in plain steps, of what drafts have saved and cost.

    While it is overdrawn, none is made, unless the user has asked for drafts `always`.
    """

    def __init__(self, model: Model, proposer: Proposer, prompt: list[int], *, always: bool) -> None:
        self._proposer, self._prompt = proposer, prompt
        read = model.step_bytes()
        step, more_experts = read + _LATENCY_BYTES, model.step_bytes(2) - read
        drafters = proposer.step_bytes
        self._cost = WIDER + round_trip(model) * (2 if drafters else 1)
        self._cost_a_token = (more_experts + (drafters + _LATENCY_BYTES if drafters else 0)) / step
        if always:
            self._cost = self._cost_a_token = 0
        self._credit, self._counted = 0.0, 0
        self._has_proposed = False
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
        return None if self._has_proposed else "nothing is drafted: no match was long enough to pay"

    def is_due(self, tokens: Sequence[int], rival: float = 1) -> bool:
        """Whether to draft after these new tokens, where else a plain step's time gives `rival` tokens."""
        history = [*self._prompt, *tokens]
        new, self._counted = len(history) - (self._counted or len(history)), len(history)
        self._credit = min(_MOST_CREDIT, self._credit + _ALLOWANCE * new)
        self._asked, self._overdrawn = self._asked + new, self._overdrawn + (new if self._credit < 0 else 0)
        least = rival * (1 + self._cost) - 1
        return not self.stopped and self._credit >= 0 and self._proposer.offers(history, least)

    def propose(self, tokens: Sequence[int], most: int) -> list[int]:
        return self._proposer.propose([*self._prompt, *tokens], min(most, self._proposer.most))

    def settle(self, proposed: int, accepted: int) -> None:
        self._credit += accepted - self._cost - self._cost_a_token * proposed
        self._has_proposed = True
