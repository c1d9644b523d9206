"""One POST, up to its last byte: its places in the queue, its body, and its client's leaving."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from .. import limits
from .protocol import Body
from .refusals import ApiError

B = TypeVar("B", bound=Body)

LEFT = 499  # the status of a request whose client has gone, as in nginx


class Queue:
    """Counts the sequences that run or wait. Only the event loop touches it."""

    def __init__(self, places: int) -> None:
        self.places, self.taken = places, 0


class Exchange:
    def __init__(self, request: Request, queue: Queue) -> None:
        self._request, self._queue, self._places = request, queue, 0
        self._watcher: asyncio.Task[None] | None = None
        self.arrived_at, self.status, self.has_left = time.monotonic(), 200, False
        self.on_end: list[
            Callable[[], None]
        ] = []  # called once: when the client leaves, or else at the close

    def take(self, places: int) -> None:
        """So many in all."""
        if places > self._queue.places:
            raise ApiError(400, f"it has {places} choices, and the server takes {self._queue.places} at once")
        if self._queue.taken - self._places + places > self._queue.places:
            raise ApiError(429, f"the queue is full: the limit is {self._queue.places} sequences")
        self._queue.taken, self._places = self._queue.taken - self._places + places, places

    async def read(self, kind: type[B]) -> B:
        """It takes a place first, so that the queue bounds the memory of bodies too."""
        self.take(1)
        headers = self._request.headers
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "the Content-Type must be application/json")
        too_large, content = ApiError(413, str(limits.BODY.error("the body"))), bytearray()
        if int(headers.get("content-length", 0)) > limits.BODY.most:
            raise too_large
        try:
            async with asyncio.timeout(limits.BODY_TIME.most):
                async for chunk in self._request.stream():
                    content += chunk
                    if len(content) > limits.BODY.most:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, f"the body has not arrived within {limits.BODY_TIME}") from None
        except ClientDisconnect:
            raise ApiError(LEFT, "the client has left") from None
        self._watcher = asyncio.create_task(self._watch())
        return await asyncio.to_thread(kind.parse, bytes(content))

    def check_present(self) -> None:
        if self.has_left:
            raise ApiError(LEFT, "the client has left")

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        self._queue.taken, self._places = self._queue.taken - self._places, 0
        self._end()

    async def _watch(self) -> None:
        """After stray bytes, uvicorn stops reading until it is asked again, and would miss the end."""
        while not self.has_left:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    self.has_left = (await self._request.receive())["type"] == "http.disconnect"
        self._end()

    def _end(self) -> None:
        while self.on_end:
            self.on_end.pop()()
