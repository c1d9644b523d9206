"""Reads graphs back as they are captured, for `dump` and for SPECIALIZED_DECODE_DUMP."""

import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from ..dump import formats
from ..dump.records import Dump
from ..errors import KernelError, warn
from ..jit.graphs import read_graph
from ..ops.stages import Notes, current
from ..tactics import Stock

_serial = itertools.count()
_patching = threading.Lock()
_readers: dict[int, Callable[[], None]] = {}  # by thread
_capture_end = torch.cuda.CUDAGraph.capture_end


def read_capture() -> None:
    """Just before a capture of this thread ends."""
    if reader := _readers.get(threading.get_ident()):
        reader()


def _read_then_end(graph: torch.cuda.CUDAGraph) -> None:
    try:
        read_capture()
    finally:
        _capture_end(graph)


@contextlib.contextmanager
def _before_capture_ends(reader: Callable[[], None]) -> Iterator[None]:
    """Calls `reader` just before each capture that this thread ends, while the graph can still be read."""
    # torch's `keep_graph` does not fit. It is an argument of `CUDAGraph()`, and a host makes its graphs
    # itself and never shows them to us. Nor has torch 2.10, the oldest that we take, a hook for a capture's
    # end.
    global _capture_end
    with _patching:
        if not _readers:
            _capture_end = torch.cuda.CUDAGraph.capture_end
            torch.cuda.CUDAGraph.capture_end = _read_then_end  # type: ignore[method-assign, assignment]
        _readers[threading.get_ident()] = reader
    try:
        yield
    finally:
        with _patching:
            del _readers[threading.get_ident()]
            if not _readers:
                torch.cuda.CUDAGraph.capture_end = _capture_end  # type: ignore[method-assign]


@contextlib.contextmanager
def reading(
    title: str,
    sink: Callable[[Dump], None],
    *,
    stock_reason: str = "",
    context: int | None = None,
    live: int | None = None,
) -> Iterator[None]:
    """Hands `sink` each graph whose capture this thread ends inside; and one still under way at the end, as
    far as it has got.

    `stock_reason` is the reason for stages of our own step that are on the stock GEMM.
    """
    if current.notes is not None:
        yield
        return
    handled = sys.exception()

    def read() -> None:
        notes, current.notes = current.notes, Notes(context, live)
        if notes is None or sys.exception() is not handled:  # the capture has failed
            return
        try:
            nodes, edges = read_graph(torch.cuda.current_stream())
        except KernelError as error:
            warn(f"{title} is not dumped: {error}")
            return
        if nodes:
            owned = (replace(node, stage=notes.owners.get(index)) for index, node in enumerate(nodes))
            stock = {
                name: stock_reason
                for stage in notes.stages
                if stage.tactic == str(Stock())
                for name in stage.modules
            }
            environment = {"gpu": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
            sink(
                Dump(title, environment, tuple(owned), tuple(edges), tuple(notes.stages), stock | notes.stock)
            )

    current.notes = Notes(context, live)
    try:
        with _before_capture_ends(read):
            yield
        if torch.cuda.is_current_stream_capturing():
            read()
    finally:
        current.notes = None


def asked_folder() -> Path | None:
    name = os.environ.get("SPECIALIZED_DECODE_DUMP")
    return Path(name).expanduser() if name else None


def if_asked(title: str, *, stock_reason: str = "") -> contextlib.AbstractContextManager[None]:
    """Dumps what is captured inside to the folder that the variable names.

    A dump that cannot be written only warns.
    """
    if (folder := asked_folder()) is None or not torch.cuda.is_available():
        return contextlib.nullcontext()

    def write(dump: Dump) -> None:
        try:
            formats.write(dump, folder, f"graph-{os.getpid()}-{next(_serial):03}")
        except OSError as error:
            warn(f"cannot write dumps to {folder}: {error.strerror}")

    return reading(title, write, stock_reason=stock_reason)
