"""Orders the calls that share graphs and pools."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from ..jit.driver import current_stream


class _Caller(threading.local):
    inference: bool | None = None  # whether the outermost turn was taken in inference mode


_caller = _Caller()


def callers_mode() -> contextlib.AbstractContextManager[object]:
    """For the host's own code, which may hold tensors that it made in that mode."""
    return torch.inference_mode() if _caller.inference else contextlib.nullcontext()


class StreamGuard:
    """Each turn's work comes after the previous one's, whatever its stream, and is free of the caller's
    modes.
    """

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
            if torch.is_autocast_enabled(self._device.type):
                stack.enter_context(torch.autocast(self._device.type, enabled=False))
            if self._stream is not None:
                if torch.cuda.current_device() != self._device.index:
                    stack.enter_context(torch.cuda.device(self._device))
                if current_stream(self._device) != self._stream.cuda_stream:
                    previous, self._stream = self._stream, torch.cuda.current_stream(self._device)
                    self._stream.wait_stream(previous)
            yield
