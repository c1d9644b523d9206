"""One request's drafts: who makes them, and what has come of them."""

from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor

from .account import Account
from .policy import Wish


@dataclass
class Draft:
    """A draft that has been verified, and that its sequence has yet to take."""

    tokens: list[int]  # from the sequence's last token on
    start: int  # the new tokens that the sequence had
    account: Account | None  # of its proposer; None if it is the drafter's
    logits: Tensor | None = None  # after each token, if the request's owner chooses


@dataclass(eq=False)
class Speculation:
    wish: Wish | None = None  # of the model runner's drafter
    account: Account | None = None  # of a proposer on the CPU, which comes first
    draft: Draft | None = None
    proposed: int = 0
    accepted: int = 0
    rounds: int = 0  # of each sequence
    paused: Counter[str] = field(default_factory=Counter)  # steps without the drafter, by their cause
    _stopped: str | None = None

    @property
    def reason(self) -> str | None:
        """Why no more was drafted."""
        paused = (f"drafting paused for {steps} tokens: {why}" for why, steps in self.paused.most_common())
        return self._stopped or next(paused, self.account.reason if self.account and not self.wish else None)

    def count(self, proposed: int, accepted: int) -> None:
        """After a sequence's round with the drafter."""
        if self.wish:
            self.wish.count(proposed, accepted)
        self._add(proposed, accepted)

    def pause(self, why: str) -> None:
        """After a plain step."""
        if self.wish:
            self.wish.count(0, 0)
            self.paused[why] += 1

    def settle(self, taken: int) -> None:
        """Closes the open draft, of which the sequence has taken so many tokens."""
        assert self.draft is not None
        draft, self.draft = self.draft, None
        counts = len(draft.tokens) - 1, max(0, taken - 1)
        if draft.account:
            draft.account.settle(*counts)
        (self._add if draft.account else self.count)(*counts)

    def stop(self, reason: str) -> None:
        self.wish, self.account, self._stopped = None, None, f"drafting stopped: {reason}"

    def _add(self, proposed: int, accepted: int) -> None:
        self.proposed, self.accepted = self.proposed + proposed, self.accepted + accepted
        self.rounds += 1
