"""The scheduler's backend for one call on a static cache, which transformers has prefilled."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from ....engine.decode import Step
from ....engine.round_runner import Pace
from ....sampler import Sampler
from ....scheduler import backend
from ....scheduler.request import Request, Sequence
from ..arguments import CACHE_NAMES
from ..prompts import Prompt
from .runner import FallbackRunner
from .step import FallbackStep, Form

_LEAST_COLUMNS = 256  # attention reads the whole cache, so it starts small, and grows by a half or a third


class StaticCacheBackend:
    """It borrows a step from the runner, and a larger one when the cache is full."""

    def __init__(self, runner: FallbackRunner, prompt: Prompt, inputs: dict[str, Any]) -> None:
        self._runner, self._prompt = runner, prompt
        self.device, self.lock, self.binding = runner.device, runner.lock, runner
        self._cache_name = next(name for name in CACHE_NAMES if inputs.get(name) is not None)
        self._with_positions = inputs.get("position_ids") is not None
        self._limit = getattr(runner.model.config.get_text_config(), "max_position_embeddings", None) or 0
        self._borrowed: list[FallbackStep] = []  # an outgrown one stays until its tokens have been read
        self._fed, self._is_filled = 0, False

    @property
    def step(self) -> FallbackStep:
        return self._borrowed[-1]

    @property
    def version(self) -> Hashable:
        return self.step.form if self._borrowed else None

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        with self.lock, self._runner.stream_guard.take():
            yield

    def _form_for(self, request: Request) -> Form:
        """With room for the request's next steps."""
        left = request.sequences[0].params.max_new_tokens - self._fed - 1
        needed = self._prompt.width + self._fed + max(1, min(left, backend.STRETCH))
        columns = max(_LEAST_COLUMNS, 1 << (needed - 1).bit_length())
        columns = columns * 3 // 4 if columns > _LEAST_COLUMNS and needed <= columns * 3 // 4 else columns
        if needed <= self._limit:  # a model may have tables of that length
            columns = min(columns, max(self._limit, 4))
        rows = len(request.sequences)
        return Form(rows, columns, request.needs_sampler, self._cache_name, self._with_positions)

    def prepare(self, request: Request) -> FallbackStep:
        """Borrows the first step. Raises `UnsupportedError` if the model can have none."""
        self._borrowed.append(self._runner.borrow(self._form_for(request)))
        return self.step

    def admit(self, request: Request) -> None:
        cache = self._prompt.cache
        self._fill(self.step, [(layer.keys, layer.values) for layer in cache.layers])
        self._is_filled = True
        if not self._prompt.hands_back:
            cache.layers[:] = type(cache)(config=self._runner.model.config).layers

    def is_stale(self) -> bool:
        return self._runner.is_stale()

    def is_resident(self, request: Request) -> bool:
        return self._is_filled

    def preempt(self, request: Request) -> NoReturn:
        raise AssertionError("a request that is alone is never preempted")

    def prefill(self, requests: list[Request], budget: float) -> NoReturn:
        raise AssertionError("transformers has run the prefill")

    def round_costs(self, requests: list[Request], pace: Pace) -> None:
        return None

    def lengthen(self, more: Mapping[Sequence, int]) -> NoReturn:
        raise AssertionError("a call with drafts stays stock")

    def verify(self, request: Request, drafts: backend.Drafts) -> NoReturn:
        raise AssertionError("a call with drafts stays stock")

    def accept(self, request: Request, count: int) -> NoReturn:
        raise AssertionError("a call with drafts stays stock")

    def drop_prefixes(self) -> bool:
        return False

    def release(self, request: Request) -> None:
        while self._borrowed:
            self._runner.give_back(self._borrowed.pop(0))

    def reserve(self, requests: list[Request]) -> None:
        (request,) = requests
        if (width := self._prompt.width + self._fed) >= self.step.form.columns:
            self._fill(larger := self._runner.borrow(self._form_for(request)), self.step.columns(0, width))
            self._borrowed.append(larger)

    def sampling(self, sequences: list[Sequence]) -> tuple[Sampler, list[int]]:
        assert self.step.sampler is not None
        for row, each in enumerate(sequences):
            self.step.sampler.load(row, each.params, each.origin, each.context, each.tokens)
        return self.step.sampler, [*range(len(sequences))]

    def load(self, requests: list[Request], drafts: backend.Drafts) -> FallbackStep:
        while len(self._borrowed) > 1:
            self._runner.give_back(self._borrowed.pop(0))
        sequences = requests[0].sequences
        if self.step.sampler is not None:
            self.sampling(sequences)
        self.step.load(
            [each.tokens[-1] for each in sequences], [each.origin + 1 + self._fed for each in sequences]
        )
        return self.step

    def advance(self, step: Step) -> Tensor:
        logits = step.run()
        self._fed += 1
        self._runner.runs[step.rows] += 1
        return logits

    def may_queue(self, step: Step) -> bool:
        return True

    def take_back(self, request: Request, steps: dict[Sequence, int]) -> None:
        if count := max(steps.values(), default=0):
            self._fed -= count
            torch._foreach_sub_([layer.cumulative_length for layer in self.step.layers], count)

    def _fill(self, step: FallbackStep, held: list[tuple[Tensor, Tensor]]) -> None:
        step.fill(held, self._prompt.width + self._fed, self._prompt.kept)
