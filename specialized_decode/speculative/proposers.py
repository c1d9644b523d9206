"""Who proposes the tokens that a verify step checks."""

from collections.abc import Sequence
from typing import Protocol

import torch

from ..engine.model_runner import ModelRunner
from ..sampling_params import SamplingParams

CATCH_UP = 8  # tokens that an assistant takes in a verify step; more go through its prefill


class Proposer(Protocol):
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
        self, runner: ModelRunner, slot: int, most: int, params: SamplingParams, prompt_length: int
    ) -> None:
        self._runner, self._slot, self.most = runner, slot, most
        self._params, self._prompt_length = params, prompt_length

    @property
    def step_bytes(self) -> int:
        return self._runner.model.step_bytes()

    def offers(self, history: Sequence[int], least: float) -> bool:
        return True

    def propose(self, history: Sequence[int], most: int) -> list[int]:
        runner, slot, cut = self._runner, self._slot, self._prompt_length
        with runner.session(check=False):
            unseen = history[runner.cache.lengths[slot] : -1]
            if len(unseen) > CATCH_UP:
                runner.prefill([slot], [unseen])
            elif unseen:
                runner.verify([slot], [unseen], width=CATCH_UP)
                runner.accept([slot], [len(unseen)])
            runner.cache.reserve({slot: most})
            step = runner.prepare(1, sampling=not self._params.is_argmax)
            if step.sampler:
                step.sampler.load(slot, self._params, cut - 1, history[:cut], history[cut:])
            step.load([slot], history[-1:])
            with runner.cache.tentatively(slot):
                tokens = []
                for _ in range(most):
                    runner.advance(step, [slot])
                    tokens.append(step.next_tokens[:1].clone())
            return torch.cat(tokens).tolist()
