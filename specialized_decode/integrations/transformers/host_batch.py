"""The sequences of one `generate` call on a model that we do not know: prefilled by the host, then moved to a
static cache.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from ...engine.reasons import ON_CPU
from ...errors import UnsupportedError, first_line
from .arguments import CACHE_NAMES
from .host_engine import HostEngine, cache_refusal
from .host_step import Form, HostStep
from .prompts import Prompt

_LEAST_COLUMNS = 256  # attention reads the whole cache, so it starts small, and grows by a half or a third
_STEP_INPUTS = {"input_ids", "attention_mask", "position_ids", "use_cache", "logits_to_keep", *CACHE_NAMES}


def _step_refusal(model: Any, ids: Tensor, inputs: dict[str, Any], prompt: Prompt) -> str | None:
    """Whether the host's own loop would give its step anything but a token, a position, the mask and the
    cache.
    """
    own = {name: value for name, value in inputs.items() if name != "inputs_embeds"}
    try:
        given = model.prepare_inputs_for_generation(
            ids if ids.shape[1] else ids.new_zeros(len(ids), 1),
            next_sequence_length=1,
            is_first_iteration=False,
            **own,
        )
    except Exception as error:  # a model's own code may raise anything
        return f"its step's inputs cannot be foreseen: {first_line(error)}"
    if odd := [
        name
        for name, value in given.items()
        if name not in _STEP_INPUTS and value is not None and value is not False
    ]:
        return f"its step takes {odd[0]}"
    positions, mask = own.get("position_ids"), own.get("attention_mask")
    for name, expected in (
        ("position_ids", None if positions is None else positions[..., -1:]),
        ("attention_mask", mask),
    ):
        found = given.get(name)
        if found is not expected and not (
            torch.is_tensor(found) and expected is not None and torch.equal(found, expected)
        ):
            return f"its step takes a {name} of its own"
    if given.get("input_ids") is None or getattr(positions, "ndim", 2) != 2:
        return "its step takes more than a token and a position"
    # Phi-3 computes its whole cache again there.
    own_inputs = (
        type(model).prepare_inputs_for_generation
        is not transformers.GenerationMixin.prepare_inputs_for_generation
    )
    limit = getattr(model.config, "original_max_position_embeddings", None) or prompt.longest
    if own_inputs and prompt.width <= limit < prompt.longest:
        return "it may pass the model's original_max_position_embeddings"
    return None


class HostBatch:
    fixed = runs_ahead = True
    runs_users_code = False

    def __init__(self, engine: HostEngine, prompt: Prompt, ids: Tensor, inputs: dict[str, Any]) -> None:
        """Raises `UnsupportedError` if the call must stay stock."""
        if reason := cache_refusal(prompt.cache) or _step_refusal(engine.model, ids, inputs, prompt):
            raise UnsupportedError(reason)
        self._engine, self._prompt, self.device = engine, prompt, engine.device
        self._inputs = (
            next(name for name in CACHE_NAMES if inputs.get(name) is not None),
            inputs.get("position_ids") is not None,
        )
        self._limit = getattr(engine.model.config.get_text_config(), "max_position_embeddings", None) or 0
        self._step: HostStep | None = None
        self._fed, self.rows_interact = 0, engine.sees_batch

    @property
    def may_overrun(self) -> bool:
        return self.runs_ahead

    def turn(self) -> contextlib.AbstractContextManager[None]:
        return self._engine.stream_guard.take()

    def prepare(self, count: int, *, sampling: bool) -> HostStep:
        needed = self._prompt.width + self._fed + count
        columns = max(_LEAST_COLUMNS, 1 << (needed - 1).bit_length())
        columns = columns * 3 // 4 if columns > _LEAST_COLUMNS and needed <= columns * 3 // 4 else columns
        if needed <= self._limit:  # a model may have tables of that length
            columns = min(columns, max(self._limit, 4))
        step = self._engine.step(Form(len(self._prompt.kept), columns, sampling, *self._inputs))
        self.vocabulary = step.scored
        return step

    def opened(self, *, reversible: bool) -> contextlib.AbstractContextManager[None]:
        """Its steps always are: they only append keys and values."""
        return contextlib.nullcontext()

    def may_launch_unchecked(self) -> bool:
        return False

    def is_stale(self, *, brief: bool) -> bool:
        return self._engine.is_stale(brief=brief)

    def follow(self) -> None:
        """Raises `UnsupportedError` if transformers must go on instead."""
        if not self._engine.still_serves():
            raise UnsupportedError("its captured step no longer holds")

    def take_over(self) -> None:
        """The first `load` does, once it is known which step runs."""

    def load(self, rows: Sequence[int], tokens: Sequence[int], count: int, *, sampling: bool) -> HostStep:
        prompt, width = self._prompt, self._prompt.width + self._fed
        if self._step is None or width + count > self._step.form.columns:
            held = (
                self._step.columns(0, width)
                if self._step
                else [(layer.keys, layer.values) for layer in prompt.cache.layers]
            )
            self._step = self.prepare(count, sampling=sampling)
            self._step.fill(held, width, prompt.kept)
            self._engine.trim()
            if not prompt.hands_back:
                prompt.cache.layers[:] = type(prompt.cache)(config=self._engine.model.config).layers
        self._step.load(
            tokens,
            [length + shift + self._fed for length, shift in zip(prompt.lengths, prompt.shifts, strict=True)],
        )
        return self._step

    def advance(self) -> Tensor:
        assert self._step is not None
        self._fed += 1
        self._engine.runs[self._step.rows] += 1
        return self._step.run()

    def take_back(self) -> None:
        assert self._step is not None
        self._fed -= 1
        torch._foreach_sub_([layer.cumulative_length for layer in self._step.layers], 1)

    def hand_back(self, fed: int, count: int) -> None:
        assert self._step is not None
        end = self._prompt.width + fed
        for index, (keys, values) in enumerate(self._step.columns(end - count, end)):
            self._prompt.cache.update(keys, values, index)

    def outcome(self) -> tuple[str, int, str | None]:
        rows = len(self._prompt.kept)
        return ("routed", rows, None) if self._engine.on_gpu else ("references", rows, ON_CPU)
