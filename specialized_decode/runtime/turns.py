"""Orders the calls that share graphs and pools."""

import contextlib
from collections.abc import Iterator

import torch


class Turns:
    """Each turn's work comes after the previous one's, whatever its stream, and is free of the caller's modes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as stack:
            stack.enter_context(torch.autocast(self._device.type, enabled=False))
            if self._stream is not None:
                stack.enter_context(torch.cuda.device(self._device))
                previous, self._stream = self._stream, torch.cuda.current_stream()
                if previous != self._stream:
                    self._stream.wait_stream(previous)
            yield
