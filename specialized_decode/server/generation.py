"""Submits a job's sequences, and turns their tokens into what each choice has gained."""

import asyncio
import dataclasses
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..sampler import Choice
from ..scheduler.background import RequestHandle
from ..text.detokenizer import Detokenizer
from ..text.replies import Piece, ToolCall
from .jobs import Job
from .protocol import CompletionBody
from .served import Served

# Seconds between two events of a stream. Faster tokens share one, since an event costs more than a small
# model's step, both here and in the client.
_INTERVAL = 0.005


class Scored(NamedTuple):
    choice: Choice
    start: int  # of its text, in characters
    end: int


@dataclass
class Delta:
    index: int
    parts: list[Piece | ToolCall] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)
    finish_reason: str | None = None


class _Output:
    """One choice. A token's log-probability waits for its text."""

    handle: RequestHandle

    def __init__(self, index: int, text: Detokenizer, job: Job) -> None:
        self.index, self.tokens, self.is_done = index, 0, False
        self._text, self._parser = text, job.new_parser() if job.new_parser else None
        self._stop_tokens, self._takes_one_call = job.params[0].stop_token_ids or (), job.takes_one_call
        self._min_tokens = job.body.min_tokens
        self._scored, self._released, self._calls = deque[Scored](), 0, 0

    def take(self, choices: list[Choice]) -> Delta:
        """None are left at the end."""
        delta = Delta(self.index)
        for choice in choices:
            self.tokens, start = self.tokens + 1, self._text.length
            if choice.token in self._stop_tokens:
                return self._end(delta, "stop", is_whole=True)
            text = self._text.add(choice.token, may_stop=self.tokens > self._min_tokens)
            if choice.logprob is not None:
                self._scored.append(Scored(choice, start, max(self._text.length, start + 1)))
            self._release(delta, text)
            if self._text.has_stopped or (self._calls and self._takes_one_call):
                return self._end(delta, "stop")
        return delta if choices else self._end(delta, "length")

    def _release(self, delta: Delta, text: str) -> None:
        self._released += len(text)
        while self._scored and self._scored[0].end <= self._released:
            delta.scored.append(self._scored.popleft())
        if text:
            self._note(delta, self._parser.add(text) if self._parser else [Piece("content", text)])

    def _note(self, delta: Delta, parts: Iterable[Piece | ToolCall]) -> None:
        for part in parts:
            delta.parts.append(part)
            self._calls += isinstance(part, ToolCall)

    def _end(self, delta: Delta, reason: str, *, is_whole: bool = False) -> Delta:
        self.handle.cancel()
        self._release(delta, self._text.end())
        delta.scored += (x for x in self._scored if x.start < self._released or not self._text.has_stopped)
        if self._parser:
            self._note(delta, self._parser.end(is_whole=is_whole))
        delta.finish_reason, self.is_done = "tool_calls" if self._calls and reason == "stop" else reason, True
        return delta


class Generation:
    """`cancel` may come from another thread, and at any time."""

    def __init__(self) -> None:
        self._outputs: list[_Output] = []
        self.is_cancelled = False
        self.first_token_at: float | None = None
        self._prompt_tokens, self._copies = 0, 1

    def start(self, served: Served, job: Job) -> None:
        """It waits for the scheduler's lock. A prompt's choices take successive seeds."""
        self._prompt_tokens, self._copies = sum(map(len, job.prompts)), job.body.n
        for prompt, params in zip(job.prompts, job.params, strict=True):
            after = prompt if isinstance(job.body, CompletionBody) else ()
            for copy in range(job.body.n):
                own = params if params.seed is None else dataclasses.replace(params, seed=params.seed + copy)
                text = Detokenizer(served.tokenizer, job.stops, after=after, special=job.has_markers)
                output = _Output(len(self._outputs), text, job)
                output.handle = served.scheduler._submit(prompt, own, job.matcher and job.matcher.copy())
                self._outputs.append(output)
                if self.is_cancelled:
                    return self.cancel()
        return None

    def cancel(self) -> None:
        self.is_cancelled = True
        for each in self._outputs:
            each.handle.cancel()

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """It waits for the oldest choice, which the scheduler serves first, and takes what all have."""
        due = 0.0
        while running := [each for each in self._outputs if not each.is_done]:
            await running[0].handle._news(running[0].tokens)
            if (early := due - time.monotonic()) > 0 and not running[0].handle._has_ended:
                await asyncio.sleep(early)
            now = time.monotonic()
            self.first_token_at, due = self.first_token_at or now, now + _INTERVAL
            ready = (each for each in running if each.handle._has_news(each.tokens))
            yield [each.take(each.handle._after(each.tokens)) for each in ready]

    def usage(self) -> dict[str, Any]:
        new = sum(each.tokens for each in self._outputs)
        cached = sum(each.handle._sequence.cached for each in self._outputs[:: self._copies])
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": new,
            "total_tokens": self._prompt_tokens + new,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
