"""Captures a stream with the driver alone. torch's capture also takes over its random generator, for all
threads.
"""

import weakref

import torch

from .bindings import driver
from .driver import Context, check
from .streams import stream_handle


class Executable:
    """A graph that has been instantiated."""

    def __init__(self, handle: object, device: torch.device) -> None:
        self._handle, self._device = handle, device
        weakref.finalize(self, driver.cuGraphExecDestroy, handle).atexit = False

    def replay(self) -> None:
        with Context(self._device):
            check(driver.cuGraphLaunch(self._handle, stream_handle(self._device)), "launching a graph")


def begin(stream: torch.cuda.Stream) -> None:
    with Context(stream.device):
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        check(driver.cuStreamBeginCapture(stream.cuda_stream, mode), "beginning a capture")


def end(stream: torch.cuda.Stream) -> Executable:
    with Context(stream.device):
        graph = check(driver.cuStreamEndCapture(stream.cuda_stream), "ending a capture")
        try:
            return Executable(
                check(driver.cuGraphInstantiate(graph, 0), "instantiating a graph"), stream.device
            )
        finally:
            driver.cuGraphDestroy(graph)
