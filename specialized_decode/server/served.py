"""The model that a server owns: its scheduler, the size of its pools, and whether its GPU still works."""

from dataclasses import dataclass
from typing import Any

import torch

from ..api.scheduler import Scheduler
from ..api.scoring import Scorer
from ..cache.pools import Pools
from ..engine import graphs
from ..errors import InputError, first_line
from ..models.binding import bind
from ..operands import PAGE
from ..planner.step_planning import NoPlanning
from ..tactics import MAX_TOKENS
from ..text import defaults
from ..text.grammars import Grammars
from ..text.templates import ChatTemplate
from ..tools.loading import free_bytes
from .refusals import ApiError

_CHARACTERS_A_TOKEN = 8  # more than ordinary text has
_CPU_POOLS = 2**30  # bytes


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
        self.grammars: Grammars | None = None
        try:
            self.grammars = Grammars(tokenizer, self.scorer.scored, self.stop_tokens)
        except InputError as error:
            self._no_grammars = str(error)
        self.failure: str | None = None

    def need_grammars(self) -> Grammars:
        if self.grammars is None:
            raise InputError(self._no_grammars)
        return self.grammars

    def too_long(self, what: str, param: str) -> ApiError:
        message = f"the model's maximum context length is {self.context} tokens, and {what}"
        return ApiError(400, message, param=param, code="context_length_exceeded")

    def check_text(self, text: str, param: str) -> None:
        """Refuses a far too long text after tokenizing only its start."""
        start = _CHARACTERS_A_TOKEN * self.context
        tokens = self.tokenizer.encode(text[:start], verbose=False) if len(text) > 2 * start else ()
        if len(tokens) > self.context * 9 // 8:
            raise self.too_long("the prompt has more", param)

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
