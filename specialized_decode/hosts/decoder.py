"""`Decoder`: for a host that schedules its own sequences."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..errors import InputError, warn
from ..runtime.engine import Engine
from .planning import OwnStepPlanning, PlanArgument

ON_CPU = "the model is not on a GPU, so it runs the stock step on the plain torch references"

Integers = Sequence[int] | Tensor


def _as_list(values: Any, name: str) -> list[Any]:
    try:
        return list(values.tolist() if hasattr(values, "tolist") else values)
    except TypeError:
        raise InputError(f"{name} must be a sequence, not {type(values).__name__}") from None


def _integers(values: Any, name: str) -> list[int]:
    try:
        return [operator.index(value) for value in _as_list(values, name)]
    except TypeError as error:
        raise InputError(f"{name} must be a flat sequence of integers ({error})") from None


def checked_tokens(values: Any, name: str, vocabulary: int) -> list[int]:
    tokens = _integers(values, name)
    if tokens and not (min(tokens) >= 0 and max(tokens) < vocabulary):
        bad = next(token for token in tokens if not 0 <= token < vocabulary)
        raise InputError(f"{name} holds the token {bad}, outside the vocabulary of {vocabulary}")
    return tokens


class Decoder:
    """Holds sequences of any length in slots, and advances any of them together.

    `max_sequences` limits the open sequences and `max_tokens` the tokens that they hold between them. With a limit, its
    memory is taken at once; without, the pools grow as needed. A call that raises leaves every sequence as it was.
    """

    def __init__(
        self, model: nn.Module, plan: PlanArgument = None, max_sequences: int | None = None, max_tokens: int | None = None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be a transformers model, not {type(model).__name__}")
        for name, limit in (("max_sequences", max_sequences), ("max_tokens", max_tokens)):
            if limit is not None and (not isinstance(limit, int) or limit < 1):
                raise InputError(f"{name} must be a positive integer or None, not {limit!r}")
        self._engine = Engine(model, OwnStepPlanning(plan), max_sequences, max_tokens)
        if not self._engine.on_gpu:
            warn(ON_CPU)

    def open(self) -> int:
        """The slot of a new, empty sequence."""
        with self._engine.session():
            return self._engine.sequences.open()[0]

    def close(self, slot: int) -> None:
        """Frees the slot, whose number `open` may give out again."""
        with self._engine.session(check=False):
            self._engine.sequences.close(self._checked_slots([slot], 1)[0])

    def prefill(self, slots: Integers, token_ids: Sequence[Integers] | Tensor) -> Tensor:
        """Appends one or more tokens to each slot. Gives the logits after the last: [sequences, vocabulary]."""
        with self._engine.session():
            vocabulary = self._engine.model.spec.vocabulary
            prompts = [
                checked_tokens(ids, f"token_ids[{i}]", vocabulary) for i, ids in enumerate(_as_list(token_ids, "token_ids"))
            ]
            if [] in prompts:
                raise InputError(f"token_ids[{prompts.index([])}] is empty")
            checked = self._checked_slots(slots, len(prompts))
            return self._engine.prefill(checked, prompts) if checked else self._no_logits()

    def step(self, slots: Integers, tokens: Integers) -> Tensor:
        """Appends one token to each slot, in one CUDA graph. Gives [sequences, vocabulary]."""
        with self._engine.session():
            ids = checked_tokens(tokens, "tokens", self._engine.model.spec.vocabulary)
            checked = self._checked_slots(slots, len(ids))
            return self._engine.step(checked, ids) if checked else self._no_logits()

    def refresh_weights(self) -> None:
        """Reads the model again. Open sequences go on from the state that the old weights left."""
        with self._engine.session(check=False):
            self._engine.rebind()

    def _checked_slots(self, slots: Any, count: int) -> list[int]:
        found = _integers(slots, "slots")
        if len(found) != count:
            raise InputError(f"there are {len(found)} slots, but tokens for {count}")
        if closed := [slot for slot in found if slot not in self._engine.sequences.lengths]:
            raise InputError(f"slot {closed[0]} is not open")
        if len(set(found)) != count:
            raise InputError(f"slot {next(slot for slot in found if found.count(slot) > 1)} is given twice")
        return found

    def _no_logits(self) -> Tensor:
        model = self._engine.model
        return model.embedding.new_empty(0, model.head.projection.shape.width)
