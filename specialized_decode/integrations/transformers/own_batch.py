"""The sequences of one `generate` call, in the slots of our own engine."""

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.model_runner import ModelRunner
from ...engine.reasons import ON_CPU
from ...engine.slots import SlotBatch
from ...errors import UnsupportedError
from ...models.model import Model
from ...spec import GdnSpec
from ..token_ids import checked_tokens
from . import caches
from .prompts import Prompt


class OwnBatch(SlotBatch):
    def __init__(self, engine: ModelRunner, prompt: Prompt) -> None:
        super().__init__(engine)
        self._prompt, model, self.vocabulary = prompt, engine.model, engine.model.spec.vocabulary
        self.rows_interact, self.runs_users_code = model.calls.sees_batch, model.calls.uncaptured is not None
        # Frequencies that follow the length do so for finished rows too, and the module remembers a step that
        # is taken back.
        follows_length = model.rope is not None and prompt.longest > model.rope.fixed_until
        self.fixed = self.rows_interact or follows_length
        self.runs_ahead = not (follows_length and model.rope is not None and model.rope.is_dynamic)
        self._model = model

    def may_launch_unchecked(self) -> bool:
        return self.runs_ahead and self.engine.is_safe_to_launch()

    def turn(self) -> contextlib.AbstractContextManager[None]:
        return self.engine.session(check=False)

    def prepare(self, count: int, *, sampling: bool) -> None:
        self.engine.refresh_packs()
        self.engine.tactics_for(len(self._prompt.kept))

    @contextlib.contextmanager
    def opened(self, *, reversible: bool) -> Iterator[None]:
        """With `reversible`, a step that is taken back leaves no trace."""
        sequences, count = self.engine.sequences, len(self._prompt.kept)
        with contextlib.ExitStack() as stack:
            with self.turn():
                self.slots = stack.enter_context(sequences.scratch(count))
                if reversible and any(isinstance(mixer, GdnSpec) for mixer in sequences.mixers):
                    self.spares = stack.enter_context(sequences.scratch(count, cleared=False))
            yield

    def is_stale(self, *, brief: bool) -> bool:
        if (rope := self.engine.model.rope) is not None and rope.is_copy:
            if rope.was_replaced():
                return True
            with self.turn():
                rope.refresh()
        # A call of `score` from the caller's code may have taken up the change already.
        return self.engine.model is not self._model or self.engine.is_stale(brief=brief)

    def follow(self) -> None:
        """Takes up a change of the model in mid-call.

        Raises `UnsupportedError` if transformers must go on instead.
        """
        before = self._model
        if self._prompt.cache is None:
            raise UnsupportedError("use_cache is off")
        with self.engine.session():
            model = self._model = self.engine.model
        if new := [
            name for name in (*model.calls.reasons, *model.calls.hooks) if name not in before.calls.reasons
        ]:
            raise UnsupportedError(f"{new[0]}: {model.calls.reasons[new[0]]}")
        if model.calls.uncaptured and model.signature() != before.signature():
            raise UnsupportedError("a hook may be changing it at every step")
        if model.calls.sees_batch > before.calls.sees_batch or _cache_layout(model) != _cache_layout(before):
            raise UnsupportedError("its layers are not the same")

    def take_over(self) -> None:
        if self.engine.model.rope is not None:  # transformers' prefill may have changed the frequencies
            self.engine.model.rope.refresh()
        caches.read(self._prompt.cache, self.engine, self.slots, self._prompt.kept, self._prompt.shifts)

    def prefill(self, ids: Tensor) -> Tensor:
        engine, prompt, slots = self.engine, self._prompt, self.slots
        new = zip(ids[:, prompt.past - prompt.width :].cpu(), prompt.kept[:, prompt.past :], strict=True)
        rows = [checked_tokens(row[kept], "input_ids", self.vocabulary) for row, kept in new]
        if prompt.past:
            caches.read(prompt.cache, engine, slots, prompt.kept[:, : prompt.past], prompt.shifts)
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
        self.settle()
        prompt, lengths = self._prompt, self.engine.sequences.lengths
        kept = F.pad(prompt.kept, (0, fed), value=True)
        held = torch.tensor([lengths[slot] for slot in self.slots], device="cpu")
        kept &= kept.cumsum(1) <= held[:, None]  # a row may have left the batch
        caches.extend(prompt.cache, self.engine, self.slots, kept, prompt.shifts, count)

    def outcome(self) -> tuple[str, int, str | None]:
        engine, batch = self.engine, len(self._prompt.kept)
        rows = engine.rows_for(batch)
        if not engine.on_gpu:
            return "references", rows, ON_CPU
        if self.step is not None and not self.step.captured and (reason := engine.why_uncaptured()):
            return "uncaptured", rows, reason
        if rows in engine.counts:
            return "planned", rows, None
        return "stock step", rows, f"{batch} sequences are more than the plan's largest count"


def _cache_layout(model: Model) -> object:
    rope = model.rope
    return (
        [layer.cache_index for layer in model.layers],
        model.spec.vocabulary,
        model.scored,
        rope and rope.fixed_until,
    )
