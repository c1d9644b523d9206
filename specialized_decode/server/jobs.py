"""Turns the body of a request into prompts, sampling parameters and the way to read what comes back."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from .. import limits
from ..errors import InputError
from ..integrations.token_ids import checked_tokens
from ..sampling_params import SamplingParams
from ..text import grammars
from ..text.replies import ReplyParser, opens_reasoning
from .conversation import messages_of, options_of, shown_tools
from .protocol import ChatBody, CompletionBody, Generating
from .refusals import ApiError
from .reply_rules import rules_of
from .served import Served

_COMPLETION_TOKENS = 16  # OpenAI's default
_PASSED_ON = "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"


@dataclass(frozen=True)
class Job:
    body: Generating
    prompts: list[list[int]]
    params: list[SamplingParams]  # for each prompt
    matcher: grammars.Matcher | None = None
    new_parser: Callable[[], ReplyParser] | None = None
    has_markers: bool = False
    takes_one_call: bool = False

    @property
    def stops(self) -> list[str]:
        return [self.body.stop] if isinstance(self.body.stop, str) else self.body.stop


def completion_job(served: Served, body: CompletionBody) -> Job:
    given: Any = body.prompt
    prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
    limits.CHOICES.check(len(prompts) * body.n, "n times the prompts")
    if isinstance(prompts[0], str):
        for text in prompts:
            served.check_text(text, "prompt")
        prompts = served.tokenizer(prompts, verbose=False)["input_ids"]
    prompts = [checked_tokens(each, "prompt", served.scorer.vocabulary) for each in prompts]
    if not all(prompts):
        raise ApiError(400, "prompt is empty", param="prompt")
    counts = [_new_tokens(served, len(each), body.max_tokens, "prompt") for each in prompts]
    counts = [count if body.max_tokens else min(count, _COMPLETION_TOKENS) for count in counts]
    params = _params(served, body, body.logprobs)
    return Job(body, prompts, [dataclasses.replace(params, max_new_tokens=count) for count in counts])


def chat_job(served: Served, body: ChatBody) -> Job:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs: true", param="top_logprobs")
    if body.max_tokens and body.max_completion_tokens not in (None, body.max_tokens):
        raise ApiError(400, "max_tokens and max_completion_tokens differ", param="max_tokens")
    params = _params(served, body, body.top_logprobs if body.logprobs else None)
    chat, tools = served.template, shown_tools(body)
    check = partial(served.check_text, param="messages")
    prompt = chat.encode(messages_of(body, chat, tools), tools, options_of(body, chat), check)
    count = _new_tokens(served, len(prompt), body.max_completion_tokens or body.max_tokens, "messages")
    (form, grammar), matcher = rules_of(served, body, tools), None
    if grammar is not None:
        if body.min_tokens or body.ignore_eos:
            raise InputError("min_tokens and ignore_eos cannot go with a schema, which ends the reply")
        is_reasoning = opens_reasoning(served.tokenizer, prompt)
        matcher = served.need_grammars().matcher(grammar, is_reasoning=is_reasoning)
    return Job(
        body,
        [prompt],
        [dataclasses.replace(params, max_new_tokens=count)],
        matcher,
        partial(ReplyParser, form, served.tokenizer, prompt, tools),
        form.has_markers,
        not body.parallel_tool_calls,
    )


def _params(served: Served, body: Generating, logprobs: int | None) -> SamplingParams:
    if body.stream_options and not body.stream:
        raise ApiError(400, "stream_options needs stream: true", param="stream_options")
    if body.min_tokens > (body.max_tokens or served.context):
        raise ApiError(400, "min_tokens is more than the reply may have", param="min_tokens")
    given = {name: value for name in _PASSED_ON if (value := getattr(body, name)) is not None}
    given |= {} if body.top_k is None else {"top_k": max(0, body.top_k)}
    return SamplingParams(
        **served.sampling | given,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        stop_token_ids=[*body.stop_token_ids, *([] if body.ignore_eos else served.stop_tokens)],
        min_new_tokens=body.min_tokens,
        seed=body.seed,
        logprobs=logprobs,
    )


def _new_tokens(served: Served, prompt: int, asked: int | None, param: str) -> int:
    if prompt + (asked or 1) > served.context:
        more = f", with {asked} more asked for" if asked else ", which leaves no room for a reply"
        raise served.too_long(f"the prompt has {prompt}{more}", param)
    return asked or served.context - prompt
