"""`Scheduler`: continuous batching for programs that want the decode loop without `generate`."""

import contextlib
import dataclasses
import math
from types import TracebackType
from typing import Any, Self

import torch
from torch import nn

from .. import limits
from ..errors import CapacityError, InputError
from ..integrations.token_ids import Encoded, Integers, checked_tokens, nonempty_tokens, read_rows
from ..integrations.transformers.drafting import read_wish
from ..planner.step_planning import PlanArgument
from ..sampling_params import SamplingParams
from ..scheduler import scheduler
from ..scheduler.background import Background, RequestHandle
from ..scheduler.request import Constraint, Request, Sequence
from ..scheduler.slots import SlotBackend
from ..speculative.speculation import Speculation
from ..text.defaults import stop_tokens
from ..tools.drafters import DraftOption
from ..tools.loading import free_bytes
from .standalone import check_callable, standalone_runner


class Scheduler:
    """Runs requests from any thread in one batch, each with its own `SamplingParams`.

    `max_sequences` limits the requests that run at once, and `max_tokens` the tokens that they hold between
    them. Beyond those limits, or the GPU's memory, requests wait or are preempted. `draft` is as in
    `accelerate`, and "auto" follows that call if there was one. The other options are as in `Decoder`.

    A `prefix_cache` keeps what prompts have computed, in up to `prefix_cache_bytes`: by default a quarter of
    the free memory. It cannot see a write to the weights, after which you must `reset_prefix_cache`.

    Leaving its `with` block waits for the requests, or cancels them if the block has raised.
    """

    def __init__(
        self,
        model: nn.Module,
        max_sequences: int | None = None,
        max_tokens: int | None = None,
        prefix_cache: bool = False,
        *,
        prefix_cache_bytes: int | None = None,
        plan: PlanArgument = None,
        draft: DraftOption = "auto",
        pack_weights: bool = False,
        pure: bool = False,
    ) -> None:
        if prefix_cache_bytes is not None and (type(prefix_cache_bytes) is not int or prefix_cache_bytes < 1):
            raise InputError(f"prefix_cache_bytes must be a positive integer, not {prefix_cache_bytes!r:.40}")
        if prefix_cache_bytes and not prefix_cache:
            raise InputError("prefix_cache_bytes needs prefix_cache=True")
        self._model, self._max_tokens, self._is_closed = model, max_tokens, False
        self._runner = runner = standalone_runner(
            model, plan, max_sequences, max_tokens, pack_weights, pure, draft
        )

        def follow(request: Request) -> None:
            (sequence,), bound = request.sequences, runner.model
            longest = len(sequence.prompt) + sequence.params.max_new_tokens
            follows_length = bound.rope is not None and longest > bound.rope.fixed_until
            request.binding, request.exclusive = bound, bound.calls.sees_batch or follows_length

        size = (prefix_cache_bytes or free_bytes(runner.cache.device) // 4) if prefix_cache else 0
        self._backend = SlotBackend(runner, size)
        self._background = Background(scheduler.Scheduler(self._backend), follow)

    def submit(self, prompt_ids: Integers | Encoded, params: SamplingParams | None = None) -> RequestHandle:
        """Starts a request and returns at once. The prompt is ids, or a tokenizer's output for one text."""
        return self._submit(prompt_ids, SamplingParams() if params is None else params)

    def reset_prefix_cache(self) -> None:
        """Forgets every prompt, also those that are running."""
        with self._runner.lock:
            self._backend.drop_prefixes()

    def _submit(
        self, prompt_ids: Integers | Encoded, params: SamplingParams, constraint: Constraint | None = None
    ) -> RequestHandle:
        if not isinstance(params, SamplingParams):
            raise InputError(f"params must be a SamplingParams, not {type(params).__name__}")
        if self._is_closed:
            raise InputError("the scheduler is closed")
        check_callable(self._model)
        with self._runner.session():
            bound, wish = self._runner.model, read_wish(self._model, self._runner, {})
        rows = read_rows([("prompt_ids", prompt_ids)], bound.spec.vocabulary, limits.SEQUENCE_TOKENS)
        (prompt,) = nonempty_tokens(rows)
        checked_tokens([*(params.logit_bias or ())], "logit_bias", bound.scored)
        checked_tokens([*(params.stop_token_ids or ())], "stop_token_ids", bound.scored)
        if [*(params.logit_bias or {}).values()].count(-math.inf) == bound.scored:
            raise InputError("logit_bias bans every token")
        if self._max_tokens and (total := len(prompt) + params.max_new_tokens - 1) > self._max_tokens:
            raise CapacityError(f"the request may hold {total} tokens and max_tokens is {self._max_tokens}")
        sequence = Sequence(prompt, self._completed(params), prompt, len(prompt) - 1, constraint=constraint)
        speculation = Speculation(wish) if wish and not constraint else None  # a mask is for one token
        return self._background.submit(Request(sequences=[sequence], binding=None, speculation=speculation))

    def close(self, *, cancel: bool = False) -> None:
        """Takes no more requests, and waits until those that it has have ended."""
        self._is_closed, handles = True, self._background.handles
        try:
            for handle in () if cancel else handles:
                with contextlib.suppress(Exception):  # that is its owner's concern
                    handle.result()
        finally:
            for handle in handles:
                handle.cancel()
        for handle in handles:
            with contextlib.suppress(Exception):
                handle.result()
        self.reset_prefix_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close(cancel=kind is not None)

    def _completed(self, params: SamplingParams) -> SamplingParams:
        """With the model's own stop tokens and a seed, where it has none."""
        changes: dict[str, Any] = {}
        if params.stop_token_ids is None:
            changes["stop_token_ids"] = stop_tokens(self._model)
        if params.seed is None and params.temperature:
            changes["seed"] = int(torch.randint(2**63 - 1, (), device="cpu"))
        return dataclasses.replace(params, **changes)
