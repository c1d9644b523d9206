"""The sequences of one `generate` call on a model that we do not know."""

from typing import Any

import torch
import transformers
from torch import Tensor

from ....engine.reasons import ON_CPU
from ....errors import UnsupportedError, first_line
from ....scheduler.drivers import Drivers
from ....scheduler.request import Request
from ....scheduler.scheduler import Scheduler
from ..arguments import CACHE_NAMES
from ..prompts import Prompt
from .backend import StaticCacheBackend
from .runner import FallbackRunner, check_cache

_STEP_INPUTS = {"input_ids", "attention_mask", "position_ids", "use_cache", "logits_to_keep", *CACHE_NAMES}


def _check_step_inputs(model: Any, ids: Tensor, inputs: dict[str, Any], prompt: Prompt) -> None:
    """Checks that the host's loop gives its step only a token, a position, the mask and the cache."""
    own = {name: value for name, value in inputs.items() if name != "inputs_embeds"}
    try:
        given = model.prepare_inputs_for_generation(
            ids if ids.shape[1] else ids.new_zeros(len(ids), 1),
            next_sequence_length=1,
            is_first_iteration=False,
            **own,
        )
    except Exception as error:  # a model's own code may raise anything
        raise UnsupportedError(f"its step's inputs cannot be foreseen: {first_line(error)}") from error
    if odd := [
        name
        for name, value in given.items()
        if name not in _STEP_INPUTS and value is not None and value is not False
    ]:
        raise UnsupportedError(f"its step takes {odd[0]}")
    positions, mask = own.get("position_ids"), own.get("attention_mask")
    for name, expected in (
        ("position_ids", None if positions is None else positions[..., -1:]),
        ("attention_mask", mask),
    ):
        found = given.get(name)
        if found is not expected and not (
            torch.is_tensor(found) and expected is not None and torch.equal(found, expected)
        ):
            raise UnsupportedError(f"its step takes a {name} of its own")
    if given.get("input_ids") is None or getattr(positions, "ndim", 2) != 2:
        raise UnsupportedError("its step takes more than a token and a position")
    # Phi-3 computes its whole cache again there.
    own_inputs = (
        type(model).prepare_inputs_for_generation
        is not transformers.GenerationMixin.prepare_inputs_for_generation
    )
    limit = getattr(model.config, "original_max_position_embeddings", None) or prompt.longest
    if own_inputs and prompt.width <= limit < prompt.longest:
        raise UnsupportedError("it may pass the model's original_max_position_embeddings")


class FallbackBatch:
    """The call's own scheduler and its backend, since a static cache serves one call."""

    keeps_rows = calls_modules = True
    keeps_pages = runs_users_code = False

    def __init__(self, runner: FallbackRunner, prompt: Prompt, ids: Tensor, inputs: dict[str, Any]) -> None:
        """Raises `UnsupportedError` if the call must stay stock."""
        check_cache(prompt.cache)
        _check_step_inputs(runner.model, ids, inputs, prompt)
        self._runner, self.prompt, self.binding, self.rows_interact = (
            runner,
            prompt,
            runner,
            runner.sees_batch,
        )
        self.backend = StaticCacheBackend(runner, prompt, inputs)
        self.drivers = Drivers(Scheduler(self.backend))
        head = runner.model.get_output_embeddings()
        self.vocabulary = self.scored = getattr(
            head, "out_features", runner.model.config.get_text_config().vocab_size
        )

    def prompts(self, rows: list[list[int]]) -> list[tuple[list[int], int]]:
        return [
            ([], length + shift - 1)
            for length, shift in zip(self.prompt.lengths, self.prompt.shifts, strict=True)
        ]

    def restorer(self) -> None:
        """The backend takes transformers' cache over itself."""

    def prepare(self, request: Request) -> None:
        self.vocabulary = self.backend.prepare(request).scored

    def release(self, request: Request) -> None:
        self.drivers.scheduler.release(request)

    def follow(self) -> None:
        """Raises `UnsupportedError` if transformers must go on instead."""
        if not self._runner.still_serves():
            raise UnsupportedError("its captured step no longer holds")

    def hand_back(self, request: Request, fed: int, count: int) -> None:
        end = self.prompt.width + fed
        for index, (keys, values) in enumerate(self.backend.step.columns(end - count, end)):
            self.prompt.cache.update(keys, values, index)

    def outcome(self) -> tuple[str, int, str | None]:
        rows = len(self.prompt.kept)
        return ("routed", rows, None) if self._runner.on_gpu else ("references", rows, ON_CPU)
