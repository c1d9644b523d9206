"""Records CUDA graphs, and leaves torch as it was when a recording fails."""

import contextlib
import gc
import re
import sys
import threading
import time
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch

from .. import jit
from ..errors import UnsupportedError, unsupported_reason
from ..jit import capture
from . import dumping

T = TypeVar("T")

_DRAW_REFUSED = re.compile("CUDA generator not in capture mode|RNG op during graph capture")  # by release
_SYNCHRONIZING = (torch.cuda.synchronize.__code__, torch.accelerator.synchronize.__code__)
_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)
no_capture = threading.RLock()  # held during each capture, so that they come one at a time


def check_allocator(device: torch.device) -> None:
    """cudaMallocAsync makes a node of each allocation, which breaks a capture of our kernels' chain.

    Freeing a tensor of a capture that broke then aborts the process. So with it, nothing is captured.
    """
    if device.type == "cuda" and torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        raise UnsupportedError(
            "graphs need torch's own allocator; take backend:cudaMallocAsync out of PYTORCH_CUDA_ALLOC_CONF"
        )


class Replayable(Protocol):
    def replay(self) -> None: ...


@dataclass(frozen=True)
class Graph(Generic[T]):
    """`output` is overwritten by every replay."""

    cuda: Replayable
    output: T
    graph_runner: "GraphRunner"


class GraphRunner:
    """Makes graphs that never run at the same time, and so may share their memory.

    It has a stream to itself, because torch keeps one cuBLAS workspace for each stream: graphs from two graph
    runners may overlap.
    """

    def __init__(self, device: torch.device) -> None:
        check_allocator(device)
        self._device = device
        self._stream = _idle_streams[device].pop() if _idle_streams[device] else jit.create_stream(device)
        # A memory pool ends with its last graph.
        self._latest: tuple[Replayable, tuple[int, int]] | None = None
        weakref.finalize(self, _idle_streams[device].append, self._stream)

    def record(self, body: Callable[[], T], *, once: bool = False) -> Graph[T]:
        """Nothing that `body` launches is run.

        A body that turns out to draw random numbers is called again under torch's capture, which alone can
        replay draws; one that may be called only `once` goes there straight away. In some releases of torch,
        other threads cannot draw meanwhile.
        """
        if not once:
            try:
                return self._record(self._with_driver, body)
            except RuntimeError as error:
                if not _DRAW_REFUSED.search(str(error)):
                    raise
        return self._record(self._with_torch, body)

    def _record(
        self, way: Callable[[Callable[[], T], Any], tuple[Replayable, T]], body: Callable[[], T]
    ) -> Graph[T]:
        pool = torch.cuda.graph_pool_handle() if self._latest is None else self._latest[1]
        with no_capture, _without_gc(), _holding_back_synchronize(), torch.cuda.device(self._device):
            torch.cuda.current_blas_handle()  # cannot be created inside a capture
            with self._on_own_stream():
                graph, output = way(body, pool)
        self._latest = graph, pool
        return Graph(graph, output, self)

    def _with_driver(self, body: Callable[[], T], pool: tuple[int, int]) -> tuple[Replayable, T]:
        index, graph = self._device.index, None
        torch._C._cuda_beginAllocateCurrentThreadToPool(index, pool)
        try:
            capture.begin(self._stream)
            try:
                output = body()
                dumping.read_capture()
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    capture.end(self._stream)
                raise
            graph = capture.end(self._stream)
        finally:
            torch._C._cuda_endAllocateToPool(index, pool)
            if graph is None:
                torch._C._cuda_releasePool(index, pool)
        weakref.finalize(graph, torch._C._cuda_releasePool, index, pool).atexit = False
        return graph, output

    def _with_torch(self, body: Callable[[], T], pool: Any) -> tuple[Replayable, T]:
        graph = torch.cuda.CUDAGraph()
        # "relaxed" lets a first call load modules and allocate, and leaves other threads alone.
        graph.capture_begin(pool, capture_error_mode="relaxed")
        try:
            output = body()
        except BaseException:
            with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                self._end(graph, pool)
            raise
        self._end(graph, pool)
        return graph, output

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """In order with the caller's: starting a capture writes the random generator's tensors, which replays
        read.
        """
        callers = torch.cuda.current_stream()
        self._stream.wait_stream(callers)
        with torch.cuda.stream(self._stream):
            yield
        callers.wait_stream(self._stream)

    def _end(self, graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch gave up halfway: its allocator may still serve the graph's pool, and its generator
            # believes in a capture until another one ends.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, pool)
                torch._C._cuda_releasePool(self._device.index, pool)
            with warnings.catch_warnings(action="ignore"):
                empty = torch.cuda.CUDAGraph()
                empty.capture_begin(capture_error_mode="relaxed")
                empty.capture_end()
            raise


def graph_runner_for(device: torch.device) -> GraphRunner | None:
    """None where there are no graphs. Tests on a CPU put a stand-in here."""
    return (
        GraphRunner(device)
        if device.type == "cuda" and not unsupported_reason(check_allocator, device)
        else None
    )


def free_dropped_pools() -> None:
    """torch keeps the memory of dropped graphs until it runs out, and cannot then free it
    inside a capture.
    """
    with no_capture:
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _holding_back_synchronize() -> Iterator[None]:
    """Makes another thread's `torch.cuda.synchronize()` wait for the capture. It would fail, and break that.

    A graph that is built node by node would need no capture, but cannot hold cuBLAS's or Triton's launches.
    """

    def held_back(synchronize: Callable[..., None], *args: object) -> None:
        with no_capture:
            synchronize(*args)

    own = {name: getattr(torch._C, name) for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice")}
    vars(torch._C).update({name: partial(held_back, each) for name, each in own.items()})
    try:
        # One that has begun already may not have reached the driver yet.
        while any(frame.f_code in _SYNCHRONIZING for frame in sys._current_frames().values()):
            time.sleep(1e-5)
        yield
    finally:
        vars(torch._C).update(own)


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """A collection could destroy some other graph in the middle of this one's capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
