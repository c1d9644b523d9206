"""The sequences of one `generate` call, in the slots of our own engine."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from ..errors import UnsupportedError
from ..runtime.engine import Engine
from ..runtime.slots import SlotBatch
from . import caches
from .arguments import checked_tokens
from .calls import Prompt
from .decoder import ON_CPU


class OwnBatch(SlotBatch):
    def __init__(self, engine: Engine, prompt: Prompt, longest: int) -> None:
        """No sequence will have more than `longest` tokens. Raises `UnsupportedError` if the call must stay stock."""
        super().__init__(engine)
        self._prompt, model, self.vocabulary = prompt, engine.model, engine.model.spec.vocabulary
        # A hook sees every row, and frequencies that follow the length do so for finished rows too.
        self.fixed = model.calls.hooked or (model.rope is not None and longest > model.rope.fixed_until)
        if model.rope is not None and any(prompt.shifts) and longest + max(prompt.shifts) > model.rope.fixed_until:
            raise UnsupportedError("its positions are not its tokens' indices, and its frequencies follow the length")

    def turn(self) -> contextlib.AbstractContextManager[None]:
        return self.engine.session(check=False)

    def prepare(self, count: int, *, sampling: bool) -> None:
        self.engine.refresh_packs()
        self.engine.tactics_for(len(self._prompt.lengths))

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with self.turn():
                self.slots = stack.enter_context(self.engine.sequences.scratch(len(self._prompt.lengths)))
            yield

    def take_over(self) -> None:
        caches.read(self._prompt.cache, self.engine, self.slots, self._prompt.lengths, self._prompt.shifts)

    def prefill(self, ids: Tensor) -> Tensor:
        engine, prompt, slots = self.engine, self._prompt, self.slots
        counts = [min(length, prompt.width - prompt.past) for length in prompt.lengths]
        rows = [checked_tokens(row[-n:], "input_ids", self.vocabulary) for row, n in zip(ids.tolist(), counts, strict=True)]
        if prompt.past:
            cached = [length - count for length, count in zip(prompt.lengths, counts, strict=True)]
            caches.read(prompt.cache, engine, slots, cached, prompt.shifts)
            return engine.prefill(slots, rows)
        # Equal prompts, as num_return_sequences makes them, are computed once.
        firsts = {tuple(tokens): row for row, tokens in reversed([*enumerate(rows)])}
        sources, distinct = [firsts[tuple(tokens)] for tokens in rows], sorted(firsts.values())
        logits = engine.prefill([slots[row] for row in distinct], [rows[row] for row in distinct])
        for row, source in enumerate(sources):
            if row != source:
                engine.sequences.copy(slots[source], slots[row])
        return logits if len(distinct) == len(rows) else logits[[*map(distinct.index, sources)]]

    def hand_back(self, fed: int, count: int) -> None:
        prompt = self._prompt
        caches.extend(prompt.cache, self.engine, self.slots, [length + fed for length in prompt.lengths], prompt.shifts, count)

    def outcome(self) -> tuple[str, int, str | None]:
        engine, batch = self.engine, len(self._prompt.lengths)
        rows = engine.rows_for(batch)
        if not engine.on_gpu:
            return "references", rows, ON_CPU
        if self.step is not None and self.step.deferred and self.step.deferred.reason:
            return "uncaptured", rows, self.step.deferred.reason
        if rows in engine.counts:
            return "planned", rows, None
        return "stock step", rows, f"{batch} sequences are more than the plan's largest count"
