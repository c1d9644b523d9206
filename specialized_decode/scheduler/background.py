"""Runs a scheduler in a thread of its own, for requests whose owners do not wait in `Drivers`."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from dataclasses import dataclass

from .request import Request
from .scheduler import Scheduler


@dataclass(frozen=True)
class Result:
    token_ids: list[int]  # the new ones, with the stop token if one ended them
    finish_reason: str  # "stop", "length" or "cancelled"
    logprobs: list[float] | None  # of each token, under the model's own logits
    top_logprobs: list[dict[int, float]] | None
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
            *((each.proposed, each.accepted, each.rounds) if (each := self._request.speculation) else ()),
        )

    def __iter__(self) -> Iterator[int]:
        news = threading.Event()
        with contextlib.closing(self._poll(news.set)) as polled:
            for token in polled:
                if token is None:
                    news.wait()
                    news.clear()
                else:
                    yield token

    async def __aiter__(self) -> AsyncIterator[int]:
        news, loop = asyncio.Event(), asyncio.get_running_loop()
        with contextlib.closing(self._poll(lambda: loop.call_soon_threadsafe(news.set))) as polled:
            for token in polled:
                if token is None:
                    await news.wait()
                    news.clear()
                else:
                    yield token

    def _poll(self, listener: Callable[[], object]) -> Generator[int | None]:
        """The tokens, and None wherever the caller must wait until `listener` is called."""
        self._listeners.add(listener)
        try:
            given = 0
            while True:
                has_ended, tokens = self._ended.is_set(), self._sequence.tokens[given:]
                yield from tokens
                if has_ended:
                    self.result()
                    return
                given += len(tokens)
                yield None
        finally:
            self._listeners.discard(listener)

    def _tell(self) -> None:
        if self._ended.is_set() or len(self._sequence.tokens) > self._told:
            self._told = len(self._sequence.tokens)
            for listener in self._listeners.copy():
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
        handle._ended.set()
        handle._tell()
