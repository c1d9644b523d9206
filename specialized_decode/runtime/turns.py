"""Orders the calls that share graphs and pools."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

import torch


class _Caller(threading.local):
    inference: bool | None = None  # whether the outermost turn was taken in inference mode


_caller = _Caller()
_HELD_BACK = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)  # whose handlers commonly raise


def callers_mode() -> contextlib.AbstractContextManager[object]:
    """For the host's own code, which may hold tensors that it made in that mode."""
    return torch.inference_mode() if _caller.inference else contextlib.nullcontext()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C and timeouts back until the block ends, so that none falls between a launch and the record of it."""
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


class Turns:
    """Each turn's work comes after the previous one's, whatever its stream, and is free of the caller's modes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        inference = torch.is_inference_mode_enabled()
        with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as stack:
            if _caller.inference is None:
                _caller.inference = inference
                stack.callback(setattr, _caller, "inference", None)
            stack.enter_context(torch.autocast(self._device.type, enabled=False))
            if self._stream is not None:
                stack.enter_context(torch.cuda.device(self._device))
                previous, self._stream = self._stream, torch.cuda.current_stream()
                if previous != self._stream:
                    self._stream.wait_stream(previous)
            yield
