"""The stock step: packed tokens of any length go through the layers in passes of bounded size."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..cache.manager import CacheManager
from ..errors import warn
from ..kernels import ahead
from ..kernels.gdn_prefill import FEW_SEGMENTS
from ..models.model import Model
from ..models.parts import Tactics, one_sequence
from ..operands import PrefillMetadata, PrefillSize, Segment, upload, upload_to
from . import dumping, graphs
from .drafter import Drafter, run_observed
from .graphs import Graph, GraphRunner, free_dropped_pools
from .stream_guard import callers_mode

MAX_PREFILL = PrefillSize(tokens=4096, segments=128)  # bounds the memory of a pass
_TILE, _SHORT_TILE = 128, 32  # passes are padded to whole GEMM tiles, so that few sizes occur
_CAPTURED_TOKENS = 2048  # beyond this, the GPU takes longer than the host's launches do
_KEPT_GRAPHS = 64

Planned = Callable[
    [int], tuple[int, Tactics] | None
]  # for some tokens: the planned count that holds them, and its tactics

_compiled = set[object]()


class Chunk(NamedTuple):
    """Tokens that continue a slot.

    A branch leaves the slot as it is. Outputs are wanted for the last `wanted` tokens.
    """

    slot: int
    tokens: Sequence[int]
    wanted: int = 1
    branch: bool = False


@dataclass(frozen=True)
class _Captured:
    tokens: Tensor
    segments: PrefillMetadata
    graph: Graph[Tensor]


class Prefiller:
    """A size runs eagerly when it is new and as a graph from its second time on, with the same bits.

    Where the host's own modules are called, every pass is eager and has no padding: they see the real tokens,
    once. A hook or an unknown module sees each run whole and by itself, as in transformers' own forward.
    """

    def __init__(self, model: Model, cache: CacheManager, *, capturing: bool = True) -> None:
        self._model, self._cache, self._device = model, cache, cache.device
        self._capturing = capturing and not model.calls
        self._is_compiled = cache.device.type != "cuda" or bool(model.calls)  # or has no need to be
        self._start_again()

    def _start_again(self) -> None:
        self._seen: set[PrefillSize] = set()
        # By size, tactics, and whether a drafter observes it; the latest last.
        self._captured: dict[tuple[PrefillSize, frozenset[object], bool], _Captured] = {}
        self._graph_runner: GraphRunner | None = None
        self._largest = (0, 0)
        self._epoch = self._cache.epoch

    def outputs(
        self,
        runs: Sequence[Chunk],
        planned: Planned | None = None,
        drafter: Drafter | None = None,
        *,
        at_once: bool = False,
    ) -> Iterator[Tensor]:
        """The wanted rows of the residual stream after the last layer, in order, a pass at a time.

        Branches come last, and see what the other runs have appended. The slots of those must have room for
        it. With `at_once`, a planned pass is a graph from its first time on.
        """
        lengths = self._cache.lengths
        ends = {run.slot: lengths[run.slot] + len(run.tokens) for run in runs if not run.branch}
        branches = (ends.get(run.slot, lengths[run.slot]) + len(run.tokens) for run in runs if run.branch)
        self._model.reach(max([0, *ends.values(), *branches]))
        for piece in ([run] for run in runs if run.tokens) if self._model.calls.sees_batch else _pieces(runs):
            self._cache.flush(run.slot for run in piece)
            segments, tokens, rows = [], list[int](), list[int]()
            for run in piece:
                segments.append(
                    Segment(
                        len(tokens),
                        len(run.tokens),
                        lengths[run.slot],
                        run.slot,
                        -1 if run.branch else run.slot,
                    )
                )
                tokens += run.tokens
                rows += range(len(tokens) - run.wanted, len(tokens))
                lengths[run.slot] += 0 if run.branch else len(run.tokens)
            hidden = self._run(tokens, segments, planned(len(tokens)) if planned else None, drafter, at_once)
            yield hidden[upload(rows, self._device)]

    def _run(
        self,
        tokens: list[int],
        segments: list[Segment],
        planned: tuple[int, Tactics] | None,
        drafter: Drafter | None,
        at_once: bool,
    ) -> Tensor:
        if self._epoch != self._cache.epoch:
            self._start_again()
        if not self._is_compiled:
            self.compile()
        count, tactics = planned or (
            len(tokens) + -len(tokens) % (_TILE if len(tokens) > _TILE else _SHORT_TILE),
            {},
        )
        count, tactics = (len(tokens), {}) if self._model.calls else (count, tactics)
        padded = tokens + [0] * (count - len(tokens))
        size = PrefillSize.of(segments)._replace(tokens=count, segments=1 << (len(segments) - 1).bit_length())
        key = (size, frozenset(tactics.items()), bool(drafter))
        captured = self._captured.pop(key) if key in self._captured else None
        if captured is None and self._capturing and ((planned and at_once) or size in self._seen):
            try:
                captured = self._capture(size, tactics, drafter)
            except torch.OutOfMemoryError:
                self._capturing = False
                self._start_again()
                warn("prompts run without graphs from now on: there is no memory to capture one")
        if captured is None:
            if count <= _CAPTURED_TOKENS:
                self._seen.add(size)
            return self._launch(
                self._model,
                upload(padded, self._device),
                # A drafter takes as many rows as the tables have, and a tactic's kernel is for one count.
                PrefillMetadata(segments, self._device, size if tactics else None),
                tactics,
                drafter,
            )
        self._captured[key] = captured
        upload_to(captured.tokens, padded)
        captured.segments.load(segments)
        captured.graph.cuda.replay()
        return captured.graph.output

    def _capture(self, size: PrefillSize, tactics: Tactics, drafter: Drafter | None) -> _Captured | None:
        # A graph fits into the memory that larger ones have used, but never the reverse: the pool would hold
        # their sum.
        largest = (max(size.tokens, self._largest[0]), max(size.segments, self._largest[1]))
        if self._graph_runner is None or largest != self._largest:
            self._captured.clear()
            self._graph_runner = None  # so that the next takes its stream, and cuBLAS's workspace with it
            self._graph_runner, self._largest = graphs.graph_runner_for(self._device), largest
            free_dropped_pools()
        if self._graph_runner is None:
            self._capturing = False
            return None
        if len(self._captured) == _KEPT_GRAPHS:
            del self._captured[next(iter(self._captured))]
        tokens, segments = self._padding(size)
        launch = partial(self._launch, self._model, tokens, segments, tactics, drafter)
        if size not in self._seen or tactics or drafter:
            launch()  # compiles and loads, and touches no sequence
        with dumping.if_asked(
            f"{self._model.spec.family}, {size.tokens} packed tokens", stock_reason="this pass plans no other"
        ):
            return _Captured(tokens, segments, self._graph_runner.record(launch))

    def compile(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Compiles the Triton kernels side by side, once in a process for a kind of model.

        Those that `meanwhile` launches are not run either.
        """
        kind = self._model.spec, self._cache.dtype, self._device
        with ahead.compiling(self._device):
            if not self._is_compiled and kind not in _compiled:
                short = self._model.shortened(1)
                for segments in (1, FEW_SEGMENTS + 1):
                    self._launch(short, *self._padding(PrefillSize(_SHORT_TILE, segments)), {})
            meanwhile()
        _compiled.add(kind)
        self._is_compiled = True

    def _padding(self, size: PrefillSize) -> tuple[Tensor, PrefillMetadata]:
        return upload([0] * size.tokens, self._device), PrefillMetadata([], self._device, size)

    def _launch(
        self,
        model: Model,
        tokens: Tensor,
        segments: PrefillMetadata,
        tactics: Tactics,
        drafter: Drafter | None = None,
    ) -> Tensor:
        with contextlib.ExitStack() as stack:
            if model.calls:
                stack.enter_context(callers_mode())
            if model.calls.sees_batch:
                stack.enter_context(one_sequence())
            states = self._cache.views()[: len(model.layers)]
            return run_observed(model, drafter, self._cache, tokens, states, segments, tactics)


def _pieces(runs: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    """A branch has nowhere to keep its state between two passes, so it is never cut, even if it is longer
    than a piece.
    """
    piece, room = list[Chunk](), MAX_PREFILL.tokens
    for run in runs:
        start = 0
        while left := len(run.tokens) - start:
            if piece and (room < (left if run.branch else 1) or len(piece) == MAX_PREFILL.segments):
                yield piece
                piece, room = [], MAX_PREFILL.tokens
            taken = left if run.branch else min(left, room)
            wanted = min(taken, max(0, run.wanted - (left - taken)))
            piece.append(run._replace(tokens=run.tokens[start : start + taken], wanted=wanted))
            room, start = room - taken, start + taken
    if piece:
        yield piece
