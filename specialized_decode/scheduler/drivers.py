"""Who runs the loop: the threads that wait for its tokens, in turn."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from .request import Request
from .scheduler import PATIENCE, Scheduler


@dataclass(eq=False)
class _Waiter:
    is_ready: Callable[[], bool]
    needs_turns: bool


class Drivers:
    """The thread that has waited longest runs the steps of all, until it has what it waits for.

    So a lone call switches no thread, and a thread that is in its user's code holds nothing up.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._changed = threading.Condition()
        self._waiters = deque[_Waiter]()  # the first is the driver
        self._news = 0  # counts what owners have done
        self._driver: int | None = None

    @property
    def is_driving(self) -> bool:
        """Whether this thread is inside a step, as a hook is."""
        return self._driver == threading.get_ident()

    def wait(self, is_ready: Callable[[], bool], *, needs_turns: bool = False) -> None:
        """With `needs_turns`, this thread has steps that no other may launch."""
        waiter = _Waiter(is_ready, needs_turns)
        try:
            with self._changed:
                self._waiters.append(waiter)
                self._announce()
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: is_ready() or self._waiters[0] is waiter)
                    if is_ready():
                        return
                self._drive(waiter)
        finally:
            with self._changed:
                if waiter in self._waiters:
                    self._waiters.remove(waiter)
                self._announce()

    def acknowledge(self, request: Request, count: int) -> None:
        """The owner has dealt with so many tokens."""
        request.is_punctual = time.monotonic() - request.received_at < PATIENCE
        request.acknowledged = count

    def wake(self) -> None:
        """After anything that the driver may be waiting for, unless `wait` follows."""
        with self._changed:
            self._announce()

    def _announce(self) -> None:
        self._news += 1
        self._changed.notify_all()

    def _drive(self, waiter: _Waiter) -> None:
        news, self._driver = self._news, threading.get_ident()
        try:
            pause = self.scheduler.step()
        finally:
            self._driver = None
        with self._changed:
            others = [*self._waiters][1:]
            if any(each.is_ready() for each in others):
                self._changed.notify_all()
            if pause and news == self._news and not waiter.is_ready():
                in_turn = any(each.needs_turns for each in others)
                self._changed.wait(min(pause, PATIENCE if in_turn else 1))
            if any(each.needs_turns for each in self._waiters) and len(self._waiters) > 1:
                self._waiters.rotate(-1)
                self._changed.notify_all()
