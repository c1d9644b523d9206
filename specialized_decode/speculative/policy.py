"""Picks how many tokens are drafted in a round, from the acceptance so far and the rounds' costs.

Each request starts from the same guess and no clock is read, so a repeated call takes the same steps.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_GUESS, _GUESS_WEIGHT = 0.6, 2  # an acceptance rate, and the drafts that it counts for
_FADING = 1 - 1 / 256  # for each token
_FORGIVEN = 1 / 32  # drafts for each plain step, so that drafts that have failed are tried again now and then
_MARGIN = 1.03  # by which another depth must be better, since a change empties the queue


@dataclass(eq=False)
class Wish:
    """What a request wants of a drafter, and how that has done. Its drafts count as equally likely."""

    most: int
    always: bool = False  # so many, whatever they cost
    _right: float = 0
    _judged: float = 0

    def count(self, proposed: int, accepted: int) -> None:
        """After a step of one sequence, with or without drafts. Those after a wrong one show nothing."""
        fading = _FADING ** (1 + accepted) if proposed else _FADING - _FORGIVEN / max(1, self._judged)
        self._right = self._right * fading + accepted
        self._judged = self._judged * fading + min(proposed, accepted + 1)

    def expected(self, depth: int) -> float:
        """The tokens of a round."""
        rate = (self._right + _GUESS * _GUESS_WEIGHT) / (self._judged + _GUESS_WEIGHT)
        return (1 - rate ** (min(depth, self.most) + 1)) / (1 - rate)


def best_depth(costs: Mapping[int, float], wishes: Sequence[Wish | None], current: int) -> tuple[int, float]:
    """For sequences with these wishes: the depth, and its gain over plain steps. 0 is a plain step."""
    if insisted := [each.most for each in wishes if each and each.always]:
        return max(insisted), math.inf
    gains = {0: 1.0} | {
        depth: sum(each.expected(depth) if each else 1 for each in wishes) / (cost * len(wishes))
        for depth, cost in costs.items()
    }
    best = max(gains, key=lambda depth: gains[depth] * (_MARGIN if depth == current else 1))
    return best, gains[best]
