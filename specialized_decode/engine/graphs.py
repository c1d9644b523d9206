"""Records CUDA graphs, and leaves torch as it was when a recording fails."""

import contextlib
import gc
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from .. import jit
from ..errors import UnsupportedError, unsupported_reason

T = TypeVar("T")

_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)
_one_at_a_time = threading.RLock()  # torch's random generator keeps one capture's state


def check_allocator(device: torch.device) -> None:
    """cudaMallocAsync makes a node of each allocation, which breaks a capture of our kernels' chain.

    Freeing a tensor of a capture that broke then aborts the process. So with it, nothing is captured.
    """
    if device.type == "cuda" and torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        raise UnsupportedError(
            "graphs need torch's own allocator; take backend:cudaMallocAsync out of PYTORCH_CUDA_ALLOC_CONF"
        )


@dataclass(frozen=True)
class Graph(Generic[T]):
    """`output` is overwritten by every replay."""

    cuda: torch.cuda.CUDAGraph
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
        self._latest: torch.cuda.CUDAGraph | None = None  # a memory pool ends with its last graph
        weakref.finalize(self, _idle_streams[device].append, self._stream)

    def record(self, body: Callable[[], T]) -> Graph[T]:
        """Nothing that `body` launches is run."""
        pool = torch.cuda.graph_pool_handle() if self._latest is None else self._latest.pool()
        graph = torch.cuda.CUDAGraph()
        with _one_at_a_time, _without_gc(), torch.cuda.device(self._device):
            torch.cuda.current_blas_handle()  # cannot be created inside a capture
            with self._on_own_stream():
                # "relaxed" lets a first call load modules and allocate, and leaves other threads alone.
                graph.capture_begin(pool, capture_error_mode="relaxed")
                try:
                    output = body()
                except BaseException:
                    with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                        self._end(graph, pool)
                    raise
                self._end(graph, pool)
        self._latest = graph
        return Graph(graph, output, self)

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
    with _one_at_a_time:
        torch.cuda.empty_cache()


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
