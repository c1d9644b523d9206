"""Turns the body of a request into prompts, sampling parameters and the way to read what comes back."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from .. import limits
from ..errors import InputError
from ..integrations.token_ids import checked_tokens
from ..sampling_params import SamplingParams
from ..text import grammars
from ..text.replies import ReplyFormat, ReplyParser, opens_reasoning
from ..text.templates import ChatTemplate, Json, thinking_options
from .protocol import Call, ChatBody, CompletionBody, Generating, Message, NamedTool
from .refusals import ApiError
from .served import Served

_COMPLETION_TOKENS = 16  # OpenAI's default
_CHARACTERS_A_TOKEN = 8  # more than ordinary text has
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
            _check_text(served, text, "prompt")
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
    chat, tools = served.template, _tools(body)
    messages = [_message(index, each) for index, each in enumerate(body.messages)]
    if any("tool_calls" in each for each in messages) and not chat.reads("tool_calls", tools):
        messages = [*map(_with_calls_as_text, messages)]
    _check_text(served, "".join(each["content"] for each in messages), "messages")
    prompt = chat.encode(messages, tools, _template_options(chat, body))
    count = _new_tokens(served, len(prompt), body.max_completion_tokens or body.max_tokens, "messages")
    form, grammar = _reply(served, body, chat, tools)
    matcher = None
    if grammar is not None:
        if body.min_tokens or body.ignore_eos:
            raise InputError(
                "min_tokens and ignore_eos cannot go with a schema, which says where a reply ends"
            )
        matcher = _grammars(served).matcher(grammar, is_reasoning=opens_reasoning(served.tokenizer, prompt))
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


def _too_long(served: Served, what: str, param: str) -> ApiError:
    message = f"the model's maximum context length is {served.context} tokens, and {what}"
    return ApiError(400, message, param=param, code="context_length_exceeded")


def _check_text(served: Served, text: str, param: str) -> None:
    """Refuses a far too long text after tokenizing only its start."""
    start = _CHARACTERS_A_TOKEN * served.context
    if (
        len(text) > 2 * start
        and len(served.tokenizer.encode(text[:start], verbose=False)) > served.context * 9 // 8
    ):
        raise _too_long(served, "the prompt has more", param)


def _new_tokens(served: Served, prompt: int, asked: int | None, param: str) -> int:
    if prompt + (asked or 1) > served.context:
        more = f", with {asked} more asked for" if asked else ", which leaves no room for a reply"
        raise _too_long(served, f"the prompt has {prompt}{more}", param)
    return asked or served.context - prompt


def _message(index: int, message: Message) -> Json:
    """As chat templates take it."""
    if message.content is None and message.role != "assistant":
        raise ApiError(400, f"messages[{index}] has no content", param=f"messages[{index}].content")
    content = message.content or ""
    found = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    found["role"] = "system" if message.role == "developer" else message.role
    found["content"] = content if isinstance(content, str) else "\n".join(each.text for each in content)
    calls = [_call(f"messages[{index}].tool_calls[{at}]", each) for at, each in enumerate(message.tool_calls)]
    return found | ({"tool_calls": calls} if calls else {})


def _with_calls_as_text(message: Json) -> Json:
    """For a template that would drop them: as the model has written them."""
    calls = (json.dumps(each["function"], ensure_ascii=False) for each in message.get("tool_calls", ()))
    return message | {"content": "\n".join(filter(None, (message["content"], *calls)))}


def _call(place: str, call: Call) -> Json:
    try:
        arguments = json.loads(call.function.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ApiError(
            400, f"the arguments of {place} are no JSON object", param=f"{place}.function.arguments"
        )
    function = {"name": call.function.name, "arguments": arguments}
    return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})


def _tools(body: ChatBody) -> list[Json] | None:
    """Those that the model is shown."""
    if not body.tools and body.tool_choice not in ("auto", "none"):
        raise ApiError(400, "tool_choice needs tools", param="tool_choice")
    if not body.tools or body.tool_choice == "none":
        return None
    return [each.model_dump(exclude={"function": {"strict"}}, exclude_none=True) for each in body.tools]


def _template_options(chat: ChatTemplate, body: ChatBody) -> Json:
    if (effort := body.reasoning_effort) is None:
        return body.chat_template_kwargs
    own = thinking_options(chat, False) if effort == "none" else {"reasoning_effort": effort}
    return own | body.chat_template_kwargs


def _reply(
    served: Served, body: ChatBody, chat: ChatTemplate, tools: list[Json] | None
) -> tuple[ReplyFormat, str | None]:
    """How the reply is read, and the grammar that it is held to, if any."""
    form, schema = ReplyFormat.of(chat, tools), _schema(body)
    answer = None if schema is None else grammars.in_json(schema)
    if tools is None:
        return form.without_calls(), answer
    if isinstance(choice := body.tool_choice, NamedTool):
        tools = [each for each in tools if each["function"]["name"] == choice.function.name][:1]
        if not tools:
            raise ApiError(400, "tool_choice names none of the tools", param="tool_choice")
    is_shown = chat.reads("tools", tools)
    if choice != "auto" and not (is_shown and form.is_qwen):
        return form.as_one_call(), grammars.bare_call(tools)
    if not (is_shown and form.has_calls):
        reason = (
            "we do not know how this model marks a call" if is_shown else "its template shows it no tools"
        )
        raise ApiError(400, f'the model cannot choose a tool: {reason}; use "required"', param="tool_choice")
    if choice == "auto" and answer is None and not any(each.function.strict for each in body.tools):
        return form, None
    if not form.is_qwen:
        raise InputError('with this model, strict tools and a response_format need tool_choice "required"')
    parallel = body.parallel_tool_calls and isinstance(choice, str)
    calls = _grammars(served).marked_calls(tools, parallel=parallel)
    if choice != "auto":
        return form, calls
    return form, f"{answer} | {calls}" if answer else f"{_grammars(served).free_text()} ({calls})?"


def _schema(body: ChatBody) -> Json | None:
    kind, given = body.response_format.type, body.response_format.json_schema
    if (kind == "json_schema") != (given is not None):
        raise ApiError(400, 'json_schema goes with the type "json_schema"', param="response_format")
    return given.schema_ if given else {"type": "object"} if kind == "json_object" else None


def _grammars(served: Served) -> grammars.Grammars:
    if isinstance(served.grammars, str):
        raise InputError(served.grammars)
    return served.grammars
