"""Runs a scheduler in a thread of its own, for requests whose owners do not wait in `Drivers`."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass

from ..sampler import Choice
from .request import Request
from .scheduler import Scheduler


@dataclass(frozen=True)
class Result:
    token_ids: list[int]  # the new ones, with the stop token if one ended them
    finish_reason: str  # "stop", "length" or "cancelled"
    logprobs: list[float] | None  # of each token, under the model's own logits
    top_logprobs: list[dict[int, float]] | None
    cached_tokens: int = 0  # of the prompt, which came from the prefix cache
    drafted: int = 0  # tokens that were proposed, how many of them were right, and in how many rounds
    accepted: int = 0
    rounds: int = 0


class RequestHandle:
    """Iterate over it, with `for` or `async for`, to get the tokens as they come."""

    def __init__(self, request: Request) -> None:
        self._request, (self._sequence,) = request, request.sequences
        self._listeners: set[Callable[[], object]] = set()
        self._ended, self._is_cancelled, self._told = threading.Event(), False, 0

    def cancel(self) -> None:
        """Ends the request after the tokens that it has. It does nothing to one that has ended."""
        self._is_cancelled = True

    def result(self, timeout: float | None = None) -> Result:
        """Waits for the end. Raises the request's error, or `TimeoutError` after so many seconds."""
        if not self._ended.wait(timeout):
            raise TimeoutError(f"the request has not ended within {timeout} s")
        if self._request.error is not None:
            raise self._request.error
        sequence, count = self._sequence, self._sequence.params.logprobs
        return Result(
            [*sequence.tokens],
            sequence.finish_reason or "cancelled",
            None if count is None else [each.logprob or 0.0 for each in sequence.choices],
            [each.top_logprobs or {} for each in sequence.choices] if count else None,
            sequence.cached,
            *((each.proposed, each.accepted, each.rounds) if (each := self._request.speculation) else ()),
        )

    def __iter__(self) -> Iterator[int]:
        given, news = 0, threading.Event()
        while True:
            while not self._has_news(given):
                with self._listening(news.set):
                    if not self._has_news(given):
                        news.wait()
                news.clear()
            if not (choices := self._after(given)):
                return
            yield from (each.token for each in choices)
            given += len(choices)

    async def __aiter__(self) -> AsyncIterator[int]:
        given = 0
        while True:
            await self._news(given)
            if not (choices := self._after(given)):
                return
            for each in choices:
                yield each.token
            given += len(choices)

    async def _news(self, given: int) -> None:
        """Waits for more than so many tokens, or for the end."""
        news, loop = asyncio.Event(), asyncio.get_running_loop()
        while not self._has_news(given):
            with self._listening(lambda: loop.call_soon_threadsafe(news.set)):
                if not self._has_news(given):
                    await news.wait()
            news.clear()

    @property
    def _has_ended(self) -> bool:
        return self._ended.is_set()

    def _has_news(self, given: int) -> bool:
        return self._ended.is_set() or self._told > given

    def _after(self, given: int) -> list[Choice]:
        """After news, all that follow the first so many. At the end there are none, or the error."""
        sequence, end = self._sequence, self._told
        if given == end:
            self.result()
        if sequence.params.logprobs is None:
            return [*map(Choice, sequence.tokens[given:end])]
        return sequence.choices[given:end]

    @contextlib.contextmanager
    def _listening(self, listener: Callable[[], object]) -> Iterator[None]:
        """Only one who waits is called, since waking a thread costs as much as a launch."""
        self._listeners.add(listener)
        try:
            yield
        finally:
            self._listeners.discard(listener)

    def _tell(self, *, has_ended: bool = False) -> None:
        if has_ended or len(self._sequence.tokens) > self._told:
            self._told = len(self._sequence.tokens)
            if has_ended:
                self._ended.set()
            for listener in self._listeners.copy():
                self._listeners.discard(listener)
                with contextlib.suppress(RuntimeError):  # its event loop has been closed
                    listener()


class Background:
    """Its thread lives only while there are requests."""

    def __init__(self, scheduler: Scheduler, follow: Callable[[Request], None]) -> None:
        """`follow` fits a request to the model once that has been bound again."""
        self._scheduler, self._follow = scheduler, follow
        self._lock, self._is_running = threading.Lock(), False
        self._handles: list[RequestHandle] = []

    @property
    def handles(self) -> list[RequestHandle]:
        """Of the requests that have not ended."""
        with self._lock:
            return [*self._handles]

    def submit(self, request: Request) -> RequestHandle:
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._run, name="specialized-decode scheduler").start()
                self._is_running = True
            self._handles.append(handle := RequestHandle(request))
            self._scheduler.submit(request)
        return handle

    def _run(self) -> None:
        while True:
            with self._lock:
                if not (handles := [*self._handles]):
                    self._is_running = False
                    return
            try:
                self._step(handles)
            except BaseException as error:  # the GPU has failed, and nobody may wait for ever
                for handle in (each for each in handles if not each._ended.is_set()):
                    handle._request.error = handle._request.error or error
                    with contextlib.suppress(Exception):
                        self._scheduler.release(handle._request)
                    self._end(handle)

    def _step(self, handles: list[RequestHandle]) -> None:
        for handle in handles:
            if handle._request.binding is not self._scheduler.backend.binding:
                self._follow(handle._request)
        self._scheduler.step()
        for handle in handles:
            request = handle._request
            if handle._is_cancelled or request.error is not None or request.is_finished:
                self._scheduler.finish(request.sequences, "cancelled")  # a queued step adds no more
                self._scheduler.release(request)
                self._end(handle)
            else:
                handle._tell()

    def _end(self, handle: RequestHandle) -> None:
        with self._lock:
            self._handles.remove(handle)
        handle._tell(has_ended=True)
