"""Who proposes drafts on the CPU. A proposer serves one sequence, and is shown its new tokens."""

from collections.abc import Sequence
from typing import Protocol

import torch

from ..engine import verifying
from ..engine.model_runner import ModelRunner
from ..sampling_params import SamplingParams

CATCH_UP = 8  # tokens that an assistant takes in a verify step; more go through its prefill
_LONG_MATCH = 8  # tokens


class Proposer(Protocol):
    def cost(self, depth: int) -> float:
        """Of proposing so many tokens, in the model's plain steps."""

    def offers(self, tokens: Sequence[int], *, has_rival: bool) -> bool:
        """Whether it has a draft, or beside a rival drafter a likely one. The tokens only grow."""

    def propose(self, tokens: Sequence[int], most: int) -> list[int]:
        """After an offer."""


class Lookup:
    """Proposes what followed the last time that the text ended as it does now.

    The text is kept as a string, whose search is fast and needs no index.
    """

    def __init__(self, prompt: Sequence[int], ngram: int, *, eager: bool) -> None:
        """An `eager` one settles for a match of one token."""
        self._text, self._prompt_length, self._following = "".join(map(chr, prompt)), len(prompt), 0
        self._sizes = sorted({_LONG_MATCH, 2 * ngram, ngram, 1 if eager else ngram}, reverse=True)

    def cost(self, depth: int) -> float:
        return 0

    def offers(self, tokens: Sequence[int], *, has_rival: bool) -> bool:
        self._text += "".join(map(chr, tokens[len(self._text) - self._prompt_length :]))
        for size in self._sizes[: 1 if has_rival else None]:
            if (start := self._text.rfind(self._text[-size:], 0, -1)) >= 0:
                self._following = start + size
                return True
        return False

    def propose(self, tokens: Sequence[int], most: int) -> list[int]:
        following = self._text[self._following : self._following + most]
        return [ord(following[index % len(following)]) for index in range(most)]  # a loop goes on


class Assistant:
    """A smaller model on its own planned steps.

    It samples with the target's noise, so the two mostly agree where they can.
    """

    def __init__(
        self, runner: ModelRunner, slot: int, prompt: list[int], params: SamplingParams, share: float
    ) -> None:
        """`share` is the time of its step, in the model's."""
        self._runner, self._slot, self._prompt, self._params, self._share = (
            runner,
            slot,
            prompt,
            params,
            share,
        )

    def cost(self, depth: int) -> float:
        return (depth + 1) * self._share  # one step catches up

    def offers(self, tokens: Sequence[int], *, has_rival: bool) -> bool:
        return True

    def propose(self, tokens: Sequence[int], most: int) -> list[int]:
        runner, slot, history = self._runner, self._slot, [*self._prompt, *tokens]
        with runner.session(check=False):
            unseen = history[runner.cache.lengths[slot] : -1]
            if len(unseen) > CATCH_UP:
                runner.prefill([slot], [unseen])
            elif unseen:
                verifying.verify(runner, [slot], [unseen], width=CATCH_UP)
                verifying.accept(runner, [slot], [len(unseen)])
            runner.cache.reserve({slot: most})
            step = runner.prepare(1, sampling=not self._params.is_argmax)
            if step.sampler:
                step.sampler.load(slot, self._params, len(self._prompt) - 1, self._prompt, tokens)
            step.load([slot], history[-1:])
            with runner.cache.tentatively(slot):
                drafts = []
                for _ in range(most):
                    runner.advance(step, [slot])
                    drafts.append(step.next_tokens[:1].clone())
            return torch.cat(drafts).tolist()
