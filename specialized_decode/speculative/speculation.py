"""One request's drafts: who makes them, and what has come of them."""

from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor

from .policy import Wish
from .proposers import Proposer


@dataclass
class Draft:
    """A draft that has been verified, and that its sequence has yet to take."""

    tokens: list[int]  # from the sequence's last token on
    start: int  # the new tokens that the sequence had
    is_given: bool  # by a proposer, and not the drafter's
    logits: Tensor | None = None  # after each token, if the request's owner chooses


@dataclass(eq=False)
class Speculation:
    wish: Wish | None = None  # of the model runner's drafter
    given_wish: Wish | None = None  # of the proposers
    proposers: list[Proposer] = field(default_factory=list)  # one for each sequence
    draft: Draft | None = None
    proposed: int = 0
    accepted: int = 0
    rounds: int = 0  # of each sequence
    _paused: Counter[str] = field(default_factory=Counter)  # plain steps, by their cause
    _stopped: str | None = None

    @property
    def reason(self) -> str | None:
        """Why no more was drafted."""
        paused = (
            f"drafting paused for {steps} tokens: {why}" for why, steps in self._paused.most_common() if why
        )
        is_unmatched = self._paused[""] and not self.rounds
        return self._stopped or next(
            paused, "nothing is drafted: no match was found" if is_unmatched else None
        )

    def count(self, proposed: int, accepted: int, *, is_given: bool) -> None:
        """After a sequence's round."""
        own = self.given_wish if is_given else self.wish
        for wish in filter(None, (self.wish, self.given_wish)):
            wish.count(*(proposed, accepted) if wish is own else (0, 0))
        self.proposed, self.accepted = self.proposed + proposed, self.accepted + accepted
        self.rounds += proposed > 0 or (own is not None and not is_given)

    def pause(self, why: str) -> None:
        """For a plain step. `why` is empty if nobody has a draft."""
        for wish in filter(None, (self.wish, self.given_wish)):
            wish.count(0, 0)
        self._paused[why] += 1

    def settle(self, taken: int) -> None:
        """Closes the open draft, of which the sequence has taken so many tokens."""
        assert self.draft is not None
        draft, self.draft = self.draft, None
        self.count(len(draft.tokens) - 1, max(0, taken - 1), is_given=draft.is_given)

    def stop(self, reason: str) -> None:
        self.wish, self.given_wish, self._stopped = None, None, f"drafting stopped: {reason}"
