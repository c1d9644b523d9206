"""torch's streams, at a cost that a loop can pay for each token."""

import torch

_known: dict[tuple[torch.device, int], torch.cuda.Stream] = {}


def stream_handle(device: torch.device) -> int:
    """The driver's handle of the current stream."""
    return torch._C._cuda_getCurrentRawStream(
        torch.cuda.current_device() if device.index is None else device.index
    )


def current_stream(device: torch.device) -> torch.cuda.Stream:
    """For a device with an index. `torch.cuda.current_stream` takes as long as a launch."""
    if (key := (device, stream_handle(device))) not in _known:
        _known[key] = torch.cuda.current_stream(device)
    return _known[key]


class SideStream:
    """Work in its block waits for none that has been queued since it was made. Later work waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._side = device, torch.cuda.Stream(device, priority=-1)
        self._end = torch.cuda.Event()
        self._side.wait_stream(current_stream(device))

    def __enter__(self) -> None:
        self._before = current_stream(self._device), torch.cuda.current_device()
        torch.cuda.set_stream(self._side)

    def __exit__(self, *_: object) -> None:
        main, index = self._before
        torch.cuda.set_stream(main)
        if index != self._device.index:
            torch.cuda.set_device(index)
        self._end.record(self._side)
        self._end.wait(main)
