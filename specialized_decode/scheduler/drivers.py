"""Who runs the loop: the threads that wait for its tokens, in turn."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from .request import Request
from .scheduler import PATIENCE, Scheduler


@dataclass(eq=False)
class _Waiter:
    is_ready: Callable[[], bool]
    needs_turns: bool
    bell: threading.Event = field(default_factory=threading.Event)
    pause: float = 0  # that it is taking as the driver


class Drivers:
    """The thread that has waited longest runs the steps of all, until it has what it waits for.

    So a lone call switches no thread, and a thread that is in its user's code holds nothing up. A thread is
    woken only if it has something to do, since each switch costs as much as a launch.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._lock = threading.Lock()
        self._waiters = deque[_Waiter]()  # the first is the driver
        self._driver: int | None = None

    @property
    def is_driving(self) -> bool:
        """Whether this thread is inside a step, as a hook is."""
        return self._driver == threading.get_ident()

    def wait(self, is_ready: Callable[[], bool], *, needs_turns: bool = False) -> None:
        """With `needs_turns`, this thread has steps that no other may launch."""
        waiter = _Waiter(is_ready, needs_turns)
        try:
            with self._lock:
                self._waiters.append(waiter)
                driver = self._waiters[0]
                if driver is not waiter and not (driver.pause <= PATIENCE and self.scheduler.is_gathering()):
                    driver.bell.set()
            while True:
                waiter.bell.clear()
                with self._lock:
                    is_first = self._waiters[0] is waiter
                if is_ready():
                    return
                if is_first:
                    self._drive(waiter)
                else:
                    waiter.bell.wait()
        finally:
            with self._lock:
                if waiter in self._waiters:
                    was_first = self._waiters[0] is waiter
                    self._waiters.remove(waiter)
                    if was_first and self._waiters:
                        self._waiters[0].bell.set()

    def acknowledge(self, request: Request, count: int) -> None:
        """The owner has dealt with so many tokens, and is about to wait."""
        request.is_punctual = time.monotonic() - request.received_at < PATIENCE
        request.acknowledged = count

    def wake(self) -> None:
        """After a request has been released, which the driver may be waiting for."""
        with self._lock:
            if self._waiters:
                self._waiters[0].bell.set()

    def _drive(self, waiter: _Waiter) -> None:
        self._driver, waiter.pause = threading.get_ident(), math.inf
        try:
            waiter.pause = self.scheduler.step()
        finally:
            self._driver = None
        with self._lock:
            others = [*self._waiters][1:]
        for each in others:
            if not each.bell.is_set() and each.is_ready():
                each.bell.set()
        in_turn = bool(others) and any(each.needs_turns for each in (waiter, *others))
        if waiter.pause and not waiter.is_ready():
            waiter.bell.wait(min(waiter.pause, PATIENCE if in_turn else 1))
        if in_turn:
            with self._lock:
                self._waiters.rotate(-1)
                self._waiters[0].bell.set()
