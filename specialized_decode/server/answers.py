"""Writes deltas as OpenAI's chat completions and completions, whole or as server-sent events."""

import functools
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from itertools import count

from ..text.replies import Piece, ToolCall
from ..text.templates import Json
from .generation import Delta, Generation, Scored
from .jobs import Job
from .served import Served

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def event(value: Json) -> str:
    return f"data: {json.dumps(value, allow_nan=False, separators=(',', ':'))}\n\n"


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and _LEAST_LOGPROB < logprob < 1 else _LEAST_LOGPROB


def _joined(delta: Delta, field: str) -> str:
    return "".join(each.text for each in delta.parts if isinstance(each, Piece) and each.field == field)


class Answer(ABC):
    _prefix: str
    _kinds: tuple[str, str]  # of the whole, and of an event

    def __init__(self, served: Served, job: Job, generation: Generation) -> None:
        self._served, self._body, self._generation = served, job.body, generation
        self._choices, self._has_logprobs = len(job.prompts) * job.body.n, job.params[0].logprobs is not None
        name = f"{self._prefix}-{uuid.uuid4().hex}"
        self._head = {"id": name, "object": self._kinds[job.body.stream], "created": int(time.time())}
        self._head |= {"model": served.name}
        self._spelled = functools.cache(lambda token: served.tokenizer.decode([token]))

    async def whole(self) -> Json:
        sums = [*map(Delta, range(self._choices))]
        async for deltas in self._generation.deltas():
            for each in deltas:
                own = sums[each.index]
                own.parts += each.parts
                own.scored += each.scored
                own.finish_reason = each.finish_reason
        return self._head | {"choices": [*map(self._choice, sums)], "usage": self._generation.usage()}

    async def events(self) -> AsyncIterator[str]:
        counts = bool(self._body.stream_options and self._body.stream_options.include_usage)
        head = self._head | ({"usage": None} if counts else {})
        async for deltas in self._generation.deltas():
            if news := [each for each in deltas if each.parts or each.scored or each.finish_reason]:
                yield "".join(event(head | {"choices": [self._choice(each)]}) for each in news)
        if counts:
            yield event(head | {"choices": [], "usage": self._generation.usage()})
        yield "data: [DONE]\n\n"

    def _choice(self, delta: Delta) -> Json:
        logprobs = self._logprobs(delta.scored) if self._has_logprobs else None
        rest = {"logprobs": logprobs, "finish_reason": delta.finish_reason}
        return {"index": delta.index, **self._text(delta), **rest}

    @abstractmethod
    def _text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, scored: list[Scored]) -> Json: ...


class CompletionAnswer(Answer):
    _prefix, _kinds = "cmpl", ("text_completion", "text_completion")

    def _text(self, delta: Delta) -> Json:
        return {"text": _joined(delta, "content")}

    def _logprobs(self, scored: list[Scored]) -> Json:
        """The likeliest tokens include the chosen one. Of those that are spelled alike, the first stays."""
        choices = (each.choice for each in scored)
        tops = ([*((top or {}) | {token: logprob}).items()][::-1] for token, logprob, top in choices)
        named = ({self._spelled(token): _finite(value) for token, value in top} for top in tops)
        return {
            "tokens": [self._spelled(each.choice.token) for each in scored],
            "token_logprobs": [_finite(each.choice.logprob) for each in scored],
            "top_logprobs": [dict(sorted(top.items(), key=lambda pair: -pair[1])) for top in named],
            "text_offset": [each.start for each in scored],
        }


class ChatAnswer(Answer):
    _prefix, _kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, served: Served, job: Job, generation: Generation) -> None:
        super().__init__(served, job, generation)
        self._calls: dict[int, count[int]] = {}  # of each choice that has begun

    def _text(self, delta: Delta) -> Json:
        message: Json = {} if delta.index in self._calls else {"role": "assistant"}
        numbers = self._calls.setdefault(delta.index, count())
        message |= {name: text for name in ("reasoning_content", "content") if (text := _joined(delta, name))}
        calls = [
            {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": each._asdict()}
            | ({"index": next(numbers)} if self._body.stream else {})
            for each in delta.parts
            if isinstance(each, ToolCall)
        ]
        message |= {"tool_calls": calls} if calls else {}
        if self._body.stream:
            return {"delta": message}
        return {"message": {"content": None if calls else ""} | message}

    def _logprobs(self, scored: list[Scored]) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            text, grammars = self._spelled(token), self._served.grammars
            spelled = text.encode() if not (grammars and text) else grammars.bytes_of(token)
            return {"token": text, "logprob": _finite(logprob), "bytes": [*spelled]}

        choices = (each.choice for each in scored)
        return {
            "content": [
                entry(token, logprob) | {"top_logprobs": [entry(*each) for each in (top or {}).items()]}
                for token, logprob, top in choices
            ]
        }
