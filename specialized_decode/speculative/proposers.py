"""Who proposes the tokens that a verify step checks. A checkpoint's own MTP head would be one more."""

from collections.abc import Sequence
from typing import Protocol

from ..engine import generating
from ..engine.model_runner import ModelRunner
from ..engine.slots import SlotBatch
from ..operands import MAX_WIDTH


class Drafter(Protocol):
    most: int  # tokens in one proposal

    @property
    def step_bytes(self) -> int:
        """What it reads for each token that it proposes."""

    def offers(self, history: Sequence[int], least: float) -> bool:
        """Whether it expects to get more than so many tokens right. Between calls the history only grows."""

    def propose(self, history: Sequence[int], most: int) -> list[int]:
        """After an offer."""


class Lookup:
    """Proposes what followed the last time that the history ended as it does now.

    A match is taken to go on for half its length. The history is kept as a string, whose search is fast and
    needs no index.
    """

    step_bytes = 0

    def __init__(self, most: int, ngram: int) -> None:
        self.most, self._sizes, self._text, self._following = most, (2 * ngram, ngram), "", 0

    def offers(self, history: Sequence[int], least: float) -> bool:
        self._text += "".join(map(chr, history[len(self._text) :]))
        shortest = int(2 * least) + 1
        for size in (*(each for each in self._sizes if each > shortest), shortest):
            if (start := self._text.rfind(self._text[-size:], 0, -1)) >= 0:
                self._following = start + size
                return True
        return False

    def propose(self, history: Sequence[int], most: int) -> list[int]:
        following = history[self._following : self._following + most]
        return [following[index % len(following)] for index in range(most)]  # a loop goes on


class Assistant:
    """A smaller model on its own planned steps.

    It samples with the target's noise, so the two mostly agree where they can.
    """

    def __init__(
        self, engine: ModelRunner, slot: int, most: int, rule: generating.Rule | None, seed: int
    ) -> None:
        self._engine, self._slot, self.most, self._rule, self._seed = engine, slot, most, rule, seed

    @property
    def step_bytes(self) -> int:
        return self._engine.model.step_bytes()

    def offers(self, history: Sequence[int], least: float) -> bool:
        return True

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
                steps = generating.generate(SlotBatch(engine, [slot]), [row], most, (), self._rule)
                return [chosen[0] for chosen in steps]
