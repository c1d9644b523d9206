"""The harness's own transformers model, with our scoring and our scheduler for its forward passes.

Tokenizing, chat templates and rolling windows stay the harness's.
"""

import dataclasses
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..errors import InputError
from ..sampling_params import SamplingParams
from ..scheduler.background import RequestHandle
from ..text.defaults import sampling_defaults
from ..text.detokenizer import Detokenizer
from .scheduler import Scheduler
from .scoring import loglikelihood

_BATCH = 64
_QUERIES = 1024  # of one call of `loglikelihood`
_IDLE = ("num_beams", 1), ("top_k", -1)
_TOP_K = 50  # transformers' own default


class HarnessModel(HFLM):  # type: ignore[misc]
    def __init__(self, model: Any, tokenizer: Any, **options: Any) -> None:
        if options.get("mixed_precision_dtype"):
            raise InputError("mixed_precision_dtype is not supported; load the model in that dtype")
        super().__init__(model, tokenizer=tokenizer, **{"batch_size": _BATCH} | options)

    @cached_property
    def _scheduler(self) -> Scheduler:
        return Scheduler(self.model)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], *_: Any, **__: Any
    ) -> list[tuple[float, bool]]:
        """Continuations of one context share its prefill. A context that is too long loses its start."""
        by_context = defaultdict[tuple[int, ...], list[int]](list)
        for index, (_, context, continuation) in enumerate(requests):
            if len(continuation) > self.max_length:
                raise InputError(f"a continuation is longer than max_length, {self.max_length} tokens")
            by_context[tuple(context[len(continuation) - self.max_length - 1 :])].append(index)
        results, contexts = dict[int, tuple[float, bool]](), [*by_context]
        for first in range(0, len(contexts), _QUERIES):
            queries = [[*each] for each in contexts[first : first + _QUERIES]]
            groups = [by_context[tuple(each)] for each in queries]
            items = [[requests[index][2] for index in group] for group in groups]
            scored = loglikelihood(self.model, queries, items, per_token=True)
            for group, own in zip(groups, scored, strict=True):
                for index, each in zip(group, own, strict=True):
                    results[index] = float(each.logprobs.sum()), bool(each.is_greedy.all())
                    if (key := requests[index][0]) is not None:
                        self.cache_hook.add_partial("loglikelihood", key, results[index])
        return [results[index] for index in range(len(requests))]

    def _model_generate(
        self, context: Tensor, max_length: int, stop: list[str], attention_mask: Tensor, **settings: Any
    ) -> Tensor:
        params = self._params(max_length - context.shape[1], settings)
        prompts = (row[mask.bool()] for row, mask in zip(context.cpu(), attention_mask.cpu(), strict=True))
        handles = [self._scheduler.submit(each, params) for each in prompts]
        readers = ThreadPoolExecutor(len(handles))
        try:
            rows = [*map(torch.tensor, readers.map(partial(self._until, stops=stop), handles))]
        finally:
            for each in handles:
                each.cancel()
            readers.shutdown()
        new = pad_sequence(rows, batch_first=True, padding_value=self.tokenizer.pad_token_id)
        return torch.cat([context, new.to(context.device)], dim=1)

    def _params(self, count: int, settings: dict[str, Any]) -> SamplingParams:
        samples = settings.pop("do_sample", False)
        settings = {name: x for name, x in settings.items() if x is not None and (name, x) not in _IDLE}
        if unknown := settings.keys() - {field.name for field in dataclasses.fields(SamplingParams)}:
            raise InputError(f"the task's generation_kwargs has {', '.join(sorted(unknown))}, which we lack")
        fields: dict[str, Any] = {"top_k": _TOP_K, **sampling_defaults(self.model), **settings}
        params = dataclasses.replace(SamplingParams(**fields), max_new_tokens=count)
        return params if samples else dataclasses.replace(params, temperature=0)

    def _until(self, handle: RequestHandle, stops: list[str]) -> list[int]:
        """The tokens up to a stop string."""
        tokens, text = [], Detokenizer(self.tokenizer, [*filter(None, stops)], special=True)
        for token in handle:
            tokens.append(token)
            text.add(token)
            if text.has_stopped:
                break
        handle.cancel()
        return tokens
