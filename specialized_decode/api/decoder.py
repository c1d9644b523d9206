"""`Decoder`: for a host that schedules its own sequences."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from .. import limits
from .._signals import uninterrupted
from ..engine import verifying
from ..engine.scoring import Request, label_probabilities
from ..errors import InputError, UnsupportedError, unsupported_reason
from ..integrations.padding import PaddingCheck, Row
from ..integrations.token_ids import (
    Encoded,
    Integers,
    checked_tokens,
    integers,
    named_members,
    nonempty_tokens,
    read_items,
    read_rows,
)
from ..models.families import unwrapped
from ..operands import MAX_WIDTH
from ..planner.step_planning import PlanArgument
from .standalone import check_callable, standalone_runner


class Decoder:
    """Holds sequences of any length in slots, and advances any of them together.

    `max_sequences` limits the open sequences and `max_tokens` the tokens that they hold between them. With a
    limit, its memory is taken at once; without, the pools grow as needed. A call that raises leaves every
    sequence as it was.

    With `pack_weights`, steps read a packed copy of the weights, as in `accelerate`. Call `refresh_weights`
    after changing them. `pure` is as in `accelerate` too.
    """

    def __init__(
        self,
        model: nn.Module,
        plan: PlanArgument = None,
        max_sequences: int | None = None,
        max_tokens: int | None = None,
        *,
        pack_weights: bool = False,
        pure: bool = False,
    ) -> None:
        self._given = model
        self._runner = standalone_runner(model, plan, max_sequences, max_tokens, pack_weights, pure)
        self._padding = PaddingCheck(unwrapped(model))

    def open(self) -> int:
        """The slot of a new, empty sequence."""
        return self._opened(lambda: self._runner.cache.open()[0])

    def fork(self, slot: int) -> int:
        """The slot of a new sequence that continues from this one.

        They share their pages until one of them is written.
        """
        return self._opened(lambda: self._runner.cache.fork(self._checked_slots([slot], 1)[0]))

    def close(self, slot: int) -> None:
        """Frees the slot, whose number `open` may give out again."""
        with self._runner.session(check=False):
            self._runner.cache.close(self._checked_slots([slot], 1)[0])

    def prefill(self, slots: Integers, token_ids: Sequence[Integers | Encoded] | Tensor | Encoded) -> Tensor:
        """Appends one or more tokens to each slot.

        Gives the logits after the last: [sequences, vocabulary].
        """
        with self._session():
            rows = self._rows(token_ids, "token_ids")
            self._padding.check(rows, may_stop=not any(row.is_array for row in rows))
            prompts = nonempty_tokens(rows)
            checked = self._checked_slots(slots, len(prompts))
            return self._runner.prefill(checked, prompts) if checked else self._no_logits()

    def step(self, slots: Integers, tokens: Integers) -> Tensor:
        """Appends one token to each slot, in one CUDA graph. Gives [sequences, vocabulary]."""
        with self._session():
            ids = checked_tokens(tokens, "tokens", self._runner.model.spec.vocabulary, limits.SEQUENCES)
            checked = self._checked_slots(slots, len(ids))
            return self._runner.step(checked, ids) if checked else self._no_logits()

    def verify(self, slots: Integers, drafts: Sequence[Integers | Encoded] | Tensor | Encoded) -> Tensor:
        """The logits after each of up to 8 more tokens of each slot, in one CUDA graph.

        No slot changes until `accept`.

        Gives [sequences, the longest draft, vocabulary], with NaN beyond a shorter draft.
        """
        with self._session():
            model = self._runner.model
            if reason := unsupported_reason(model.check_verifiable):
                raise UnsupportedError(f"drafts cannot be verified: the model {reason}")
            rows = self._rows(drafts, "drafts")
            self._padding.check_drafts(rows)
            tokens = nonempty_tokens(rows)
            checked, longest = self._checked_slots(slots, len(tokens)), max(map(len, tokens), default=0)
            if longest > MAX_WIDTH:
                raise InputError(f"a draft has {longest} tokens, and a step verifies at most {MAX_WIDTH}")
            logits = model.embedding.new_empty(len(checked), longest, model.scored)
            if checked:
                logits.copy_(verifying.verify(self._runner, checked, tokens)[:, :longest])
            for row, draft in enumerate(tokens):
                if len(draft) < longest:
                    logits[row, len(draft) :] = math.nan
            return logits

    def accept(self, slots: Integers, counts: Integers) -> None:
        """Appends the first so many tokens of each slot's draft in the latest `verify`, and
        drops the rest.
        """
        with self._runner.session(check=False):
            numbers, sequences = integers(counts, "counts", limits.SEQUENCES), self._runner.cache
            checked = self._checked_slots(slots, len(numbers))
            for slot, count in zip(checked, numbers, strict=True):
                if slot not in sequences.drafted:
                    raise InputError(
                        f"slot {slot} has no draft: it was not in the latest verify, or has changed since"
                    )
                if not 0 <= count <= sequences.drafted[slot].tokens:
                    raise InputError(
                        f"slot {slot} has a draft of {sequences.drafted[slot].tokens} tokens, so "
                        f"{count} cannot be accepted"
                    )
            sequences.check_room(sum(numbers))
            with uninterrupted():
                verifying.accept(self._runner, checked, numbers)

    def score(
        self,
        slots: Integers,
        items_ids: Sequence[Any] | Tensor,
        label_token_ids: Integers,
        *,
        apply_softmax: bool = False,
    ) -> list[Tensor]:
        """For each slot and its list of items: [items, labels], as `score` gives them. No slot changes."""
        with self._session():
            model = self._runner.model
            labels = checked_tokens(label_token_ids, "label_token_ids", model.scored, limits.LABELS)
            lists = read_items(
                named_members(items_ids, "items_ids", limits.SEQUENCES), model.spec.vocabulary, len(labels)
            )
            for rows in lists:
                self._padding.check(rows)
            requests = [Request((), nonempty_tokens(rows), labels, bool(apply_softmax)) for rows in lists]
            return label_probabilities(self._runner, self._checked_slots(slots, len(requests)), requests)

    def refresh_weights(self) -> None:
        """Reads the model again, and repacks what has changed.

        Open sequences go on from the state that the old weights left.
        """
        with self._runner.session(check=False):
            self._runner.rebind()
            self._runner.refresh_packs()

    def _session(self) -> contextlib.AbstractContextManager[None]:
        check_callable(self._given)
        return self._runner.session()

    def _opened(self, open_slot: Callable[[], int]) -> int:
        """A slot whose number does not reach the caller is closed again."""
        slots = []
        try:
            with self._runner.session(), uninterrupted():
                slots.append(open_slot())
        except BaseException:
            for slot in slots:
                self.close(slot)
            raise
        return slots[0]

    def _rows(self, batch: Any, name: str) -> list[Row]:
        named = named_members(batch, name, limits.SEQUENCES)
        return read_rows(named, self._runner.model.spec.vocabulary, limits.SEQUENCE_TOKENS)

    def _checked_slots(self, slots: Any, count: int) -> list[int]:
        found = integers(slots, "slots", limits.SEQUENCES)
        if len(found) != count:
            raise InputError(f"there are {len(found)} slots, but tokens for {count}")
        if closed := [slot for slot in found if slot not in self._runner.cache.lengths]:
            raise InputError(f"slot {closed[0]} is not open")
        if len(set(found)) != count:
            raise InputError(f"slot {next(slot for slot in found if found.count(slot) > 1)} is given twice")
        return found

    def _no_logits(self) -> Tensor:
        model = self._runner.model
        return model.embedding.new_empty(0, model.scored)
