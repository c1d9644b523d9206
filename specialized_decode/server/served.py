"""The model that a server owns: its scheduler, the size of its pools, and whether its GPU still works."""

from dataclasses import dataclass
from typing import Any

import torch

from ..api.scheduler import Scheduler
from ..api.scoring import Scorer
from ..cache.pools import Pools
from ..engine import graphs, scoring
from ..engine.prefill import MAX_PREFILL
from ..errors import InputError, first_line
from ..models.binding import bind
from ..operands import PAGE
from ..planner.step_planning import NoPlanning
from ..sampling_params import SamplingParams
from ..tactics import MAX_TOKENS
from ..text import defaults
from ..text.grammars import Grammars
from ..text.templates import ChatTemplate
from ..tools.loading import free_bytes
from .refusals import ApiError

_CPU_POOLS = 2**30  # bytes
# Prompts that show every size of prefill that is captured, largest first. A hybrid's pauses 8 before its end.
_WARM_LENGTHS = (2 * MAX_PREFILL.tokens + 8, *range(2048 + 8, 128, -128), 71, 64, 32)
_WARM_TURNS = (1024 + 8, 384 + 8, 256, 128, 96, 64, 32, 16)  # the same after a long context that is cached


@dataclass(frozen=True)
class Sizes:
    """None is as many as fit."""

    max_sequences: int | None = None
    max_tokens: int | None = None
    prefix_cache_bytes: int | None = None  # 0 turns the cache off


def _pool_sizes(model: Any, given: Sizes, context: int) -> tuple[int, int]:
    """The pools take half of the free memory at once, since growing them would stall every stream."""
    bound = bind(model)
    pools, room = Pools(bound.spec, bound.embedding, None), free_bytes(model.device) // 2
    room = room if model.device.type == "cuda" else min(room, _CPU_POOLS)
    sequences = given.max_sequences or max(1, min(MAX_TOKENS, room // 2 // max(1, pools.slot_bytes)))
    pages = max(room - sequences * pools.slot_bytes, room // 2) // max(1, pools.page_bytes)
    return sequences, given.max_tokens or max(PAGE, min(pages * PAGE, sequences * context))


class Served:
    def __init__(self, name: str, model: Any, tokenizer: Any, sizes: Sizes, **options: Any) -> None:
        """The `options` are the scheduler's."""
        self.name, self.model, self.tokenizer = name, model, tokenizer
        self.max_sequences, max_tokens = _pool_sizes(model, sizes, defaults.context_length(model))
        self.context = min(defaults.context_length(model), max_tokens)
        self.scheduler = Scheduler(
            model,
            self.max_sequences,
            max_tokens,
            prefix_cache=sizes.prefix_cache_bytes != 0,
            prefix_cache_bytes=sizes.prefix_cache_bytes or None,
            **options,
        )
        self.template = ChatTemplate(tokenizer)
        self.scorer = Scorer(model, NoPlanning())
        self.stop_tokens = defaults.stop_tokens(model, tokenizer)
        self.sampling = defaults.sampling_defaults(model)
        self.grammars: Grammars | str  # or why there are none
        try:
            self.grammars = Grammars(tokenizer, self.scorer.scored, self.stop_tokens)
        except InputError as error:
            self.grammars = str(error)
        self.failure: str | None = None

    def warm_up(self) -> None:
        """Compiles, plans and captures what requests will need, so that none of them waits for it."""
        self.tokenizer("")  # which settles its truncation, before threads share it
        if self.model.device.type != "cuda":
            return
        each = max(1, min(2048 // self.max_sequences, self.context // 2))
        most = self.max_sequences.bit_length() + 1
        # The batch halves every few steps.
        falling = [([index] * each, 6 * (most - index.bit_length())) for index in range(self.max_sequences)]
        for temperature in (1.0, 0.0):
            self._run(falling, temperature)
            self.scheduler.reset_prefix_cache()
        for length in _WARM_LENGTHS:
            for _ in range(2):
                self._run([([0] * length, 1)])
                self.scheduler.reset_prefix_cache()
        for index, length in enumerate((8, *_WARM_TURNS * 2)):
            self._run([([0] * 2048 + [1 + index] * length, 1)])
        self.scheduler.reset_prefix_cache()
        [*self.scorer.probabilities([scoring.Request([0], [[0]], [0])])]

    def _run(self, requests: list[tuple[list[int], int]], temperature: float = 0) -> None:
        """Each is a prompt and a count of new tokens. They start together."""
        with self.scheduler._runner.lock:
            handles = [
                self.scheduler.submit(
                    [token % self.scorer.vocabulary for token in prompt],
                    SamplingParams(count, temperature, stop_token_ids=(), seed=0),
                )
                for prompt, count in requests
                if len(prompt) + count <= self.context
            ]
        for each in handles:
            each.result()

    def probe(self) -> None:
        """Asks the GPU. An error that it gives is final, since CUDA cannot recover within a process."""
        if self.model.device.type == "cuda" and self.failure is None:
            try:
                with graphs.no_capture:
                    torch.cuda.default_stream(self.model.device).query()
            except RuntimeError as error:
                self.failure = first_line(error)

    def check_health(self) -> None:
        if self.failure is not None:
            raise ApiError(503, f"the GPU has failed ({self.failure}); restart the server", code="gpu_failed")
