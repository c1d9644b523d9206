"""Keeps signal handlers out of a block."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_HELD_BACK = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)  # whose handlers commonly raise


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C and timeouts back until the block ends, so that none falls between a launch and the record
    of it.
    """
    in_main = threading.current_thread() is threading.main_thread()
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {
        number: found for number in _HELD_BACK if in_main and callable(found := signal.getsignal(number))
    }
    held: list[tuple[int, FrameType | None]] = []
    holding = True

    def hold(number: int, frame: FrameType | None) -> None:
        if holding:
            held.append((number, frame))
        else:  # another signal has broken off the restoring
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        try:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        finally:
            holding = False
        for number, frame in held:
            handlers[number](number, frame)
