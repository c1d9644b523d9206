"""Who proposes the tokens that a verify step checks. A checkpoint's own MTP head would be one more."""

from collections.abc import Sequence
from typing import Protocol

from ..operands import MAX_WIDTH
from . import generating
from .engine import Engine
from .slots import SlotBatch

_FURTHEST = 32  # tokens of a match that are compared


class Drafter(Protocol):
    step_bytes: int  # what it reads for each token that it proposes

    def confidence(self, history: Sequence[int]) -> float:
        """0 if it has nothing to propose. Otherwise about as many tokens as it expects to get right."""

    def propose(self, history: Sequence[int], most: int) -> list[int]:
        """After a `confidence` above 0. Between calls the history only grows."""


class Lookup:
    """Proposes what followed the last time that the history ended as it does now. The longer the match, the surer it is."""

    step_bytes = 0

    def __init__(self, most: int, ngram: int) -> None:
        self._most, self._sizes = most, sorted({2 * ngram, ngram, 1}, reverse=True)
        self._ends: dict[tuple[int, ...], int] = {}  # where each n-gram last ended
        self._indexed = self._found = 0

    def confidence(self, history: Sequence[int]) -> float:
        length = len(history)
        for end in range(self._indexed + 1, length):
            self._ends.update((tuple(history[end - size : end]), end) for size in self._sizes if size <= end)
        self._indexed = length - 1
        self._found = next(filter(None, (self._ends.get(tuple(history[-size:])) for size in self._sizes)), 0)
        reach = min(self._found, _FURTHEST)
        return next((back for back in range(reach) if history[self._found - 1 - back] != history[-1 - back]), reach) / 2

    def propose(self, history: Sequence[int], most: int) -> list[int]:
        following = history[self._found : self._found + most]
        return [following[index % len(following)] for index in range(min(most, self._most))]  # a loop goes on


class Assistant:
    """A smaller model on its own planned steps. It samples with the target's noise, so the two mostly agree where they can."""

    def __init__(self, engine: Engine, slot: int, most: int, rule: generating.Rule | None, seed: int) -> None:
        self._engine, self._slot, self._most, self._rule, self._seed = engine, slot, most, rule, seed
        self.step_bytes = engine.model.step_bytes()

    def confidence(self, history: Sequence[int]) -> float:
        return float("inf")

    def propose(self, history: Sequence[int], most: int) -> list[int]:
        engine, slot = self._engine, self._slot
        with engine.session(check=False):
            unseen = history[engine.sequences.lengths[slot] : -1]
            if len(unseen) > MAX_WIDTH:
                engine.prefill([slot], [unseen])
            elif unseen:
                engine.verify([slot], [unseen], width=MAX_WIDTH)
                engine.accept([slot], [len(unseen)])
            row = generating.Row(list(history), self._seed)
            with engine.sequences.tentatively(slot):
                steps = generating.generate(SlotBatch(engine, [slot]), [row], min(most, self._most), (), self._rule)
                return [chosen[0] for chosen in steps]
