"""Times work as it will run: in a CUDA graph, with nothing that it needs in L2."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from .. import jit
from .._arithmetic import ceil_div
from ..engine.graphs import GraphRunner
from ..matrices import copy_of
from ..operands import Projection

_MIN_LAUNCHES = 8  # the start of a graph must not count for much
_MAX_COPIES = 128
_NOISY = 0.1  # a spread beyond this share of the median
_ATTEMPTS = 3
_REPEATS = 7
MAX_REPLAYS = _ATTEMPTS * (_REPEATS + 1)


class Timing(NamedTuple):
    us: float
    spread_us: float  # between the quartiles

    def beats(self, other: "Timing", margin: float) -> bool:
        """Faster by more than the noise, and by more than the share `margin`."""
        return other.us - self.us > max(self.spread_us + other.spread_us, margin * other.us)


def rotation(weight_bytes: int, l2_bytes: int) -> tuple[int, int]:
    """Copies of a weight, and launches over them, so that none is still in L2 when its turn comes again.

    A tiny weight has too few copies for that, but then each is read once after the flush that precedes a
    replay.
    """
    copies = min(_MAX_COPIES, ceil_div(2 * l2_bytes, weight_bytes))
    return copies, max(copies, _MIN_LAUNCHES if weight_bytes < 8 * l2_bytes else 2)


def cloned(projection: Projection) -> Projection:
    packed = projection.packed and projection.packed.clone()
    return replace(projection, weights=tuple(map(copy_of, projection.weights)), packed=packed)


def least_bytes(projection: Projection) -> int:
    """That any tactic reads."""
    return projection.packed.nbytes if projection.packed else projection.shape.weight_bytes


def rotated(projection: Projection, l2_bytes: int) -> list[Projection]:
    copies, launches = rotation(least_bytes(projection), l2_bytes)
    distinct = [projection, *(cloned(projection) for _ in range(copies - 1))]
    return [distinct[index % copies] for index in range(launches)]


class Stopwatch:
    """`disturbed` is set once a timing stays noisy, as it does when something else uses the GPU."""

    def __init__(self, device: torch.device) -> None:
        self.disturbed = False
        self.graph_runner = GraphRunner(device)
        self._junk = torch.zeros(
            jit.gpu_of(device).l2_bytes // 2, dtype=torch.float32, device=device
        )  # twice the L2

    def time(self, body: Callable[[], object], *, per: int = 1) -> Timing:
        """Captures `body`, whose kernels must be loaded already, and gives its time divided by `per`."""
        graph = self.graph_runner.record(body)
        return self.time_replays(graph.cuda.replay, per=per)

    def time_replays(self, replay: Callable[[], object], *, per: int = 1) -> Timing:
        """Calls `replay` at most `MAX_REPLAYS` times."""
        for _ in range(_ATTEMPTS):
            timing = self._time_once(replay, per)
            if timing.spread_us <= _NOISY * timing.us + 2 / per:  # events resolve about a microsecond
                return timing
        self.disturbed = True
        return timing

    def _time_once(self, replay: Callable[[], object], per: int) -> Timing:
        marks = [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(_REPEATS + 1)]
        torch.cuda._sleep(2_000_000)  # about 1 ms, for the host to get ahead of the GPU
        for start, end in marks:
            self._junk.sum()
            start.record()
            replay()
            end.record()
        end.synchronize()
        low, median, high = statistics.quantiles(
            [start.elapsed_time(end) * 1e3 / per for start, end in marks[1:]], n=4
        )
        return Timing(round(median, 3), round(high - low, 3))
