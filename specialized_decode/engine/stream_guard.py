"""Orders the calls that share graphs and pools."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from ..jit.streams import current_stream, stream_handle


class _Caller(threading.local):
    inference: bool | None = None  # whether the outermost turn was taken in inference mode


_caller = _Caller()
_AS_IT_IS = contextlib.nullcontext()


def callers_mode() -> contextlib.AbstractContextManager[object]:
    """For the host's own code, which may hold tensors that it made in that mode."""
    return torch.inference_mode() if _caller.inference else _AS_IT_IS


class StreamGuard:
    """Each turn's work comes after the previous one's, whatever its stream, and is free of the caller's
    modes.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._kind = device, device.type
        self._stream = current_stream(device) if device.type == "cuda" else None

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        inference, is_outermost = torch.is_inference_mode_enabled(), _caller.inference is None
        try:
            _caller.inference = inference if is_outermost else _caller.inference
            # There is a turn for each token, and in `generate` it seldom has a mode to leave.
            with _AS_IT_IS if self._is_plain() and not inference else self._plain():
                if self._stream is not None and stream_handle(self._device) != self._stream.cuda_stream:
                    previous, self._stream = self._stream, current_stream(self._device)
                    self._stream.wait_stream(previous)
                yield
        finally:
            if is_outermost:
                _caller.inference = None

    def _is_plain(self) -> bool:
        is_here = self._stream is None or torch.cuda.current_device() == self._device.index
        return is_here and not torch.is_grad_enabled() and not torch.is_autocast_enabled(self._kind)

    @contextlib.contextmanager
    def _plain(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as stack:
            if torch.is_autocast_enabled(self._kind):
                stack.enter_context(torch.autocast(self._kind, enabled=False))
            if self._stream is not None:
                stack.enter_context(torch.cuda.device(self._device))
            yield
