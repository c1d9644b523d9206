"""The stock step: packed tokens of any length go through the layers in passes of bounded size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..dump.records import Stage
from ..kernels import ahead
from ..models.model import Model
from ..operands import PassSize, Segment, Segments, upload, upload_to
from ..ops.stages import stage
from ..ops.tokens import embed
from . import dumping
from .graphs import Graph, Recorder
from .state import Sequences

PIECE = PassSize(tokens=4096, segments=128)  # bounds the memory of a pass
_TILE, _SHORT_TILE = 128, 32  # passes are padded to whole GEMM tiles, so that few sizes occur
_CAPTURED_TOKENS = 2048  # beyond this, the GPU takes longer than the host's launches do
_KEPT_GRAPHS = 32


@dataclass(frozen=True)
class _Captured:
    tokens: Tensor
    segments: Segments
    graph: Graph[Tensor]


class Passes:
    """A size runs eagerly when it is new, and as a graph from its second time on."""

    def __init__(self, model: Model, sequences: Sequences) -> None:
        self._model, self._sequences, self._device = model, sequences, sequences.device
        self._compiled = self._device.type != "cuda"
        self._start_again()

    def _start_again(self) -> None:
        self._epoch = self._sequences.epoch
        self._seen: set[PassSize] = set()
        self._captured: dict[PassSize, _Captured] = {}
        self._recorder: Recorder | None = None
        self._largest = PassSize(0, 0)

    def prefill(self, slots: Sequence[int], prompts: Sequence[Sequence[int]]) -> Tensor:
        """Appends tokens to slots that have room for them. Gives the residual stream at each one's last."""
        lengths, last = self._sequences.lengths, []
        for piece in _pieces(prompts):
            segments, tokens, ends = [], list[int](), []
            for index, start, stop in piece:
                slot = slots[index]
                segments.append(Segment(len(tokens), stop - start, lengths[slot], slot, slot))
                tokens += prompts[index][start:stop]
                lengths[slot] += stop - start
                if stop == len(prompts[index]):
                    ends.append(len(tokens) - 1)
            last.append(self.run(tokens, segments)[upload(ends, self._device)])
        return torch.cat(last)

    def run(self, tokens: Sequence[int], segments: Sequence[Segment]) -> Tensor:
        """The residual stream after the last layer, with padding behind it. It lasts until the next pass."""
        if self._epoch != self._sequences.epoch:
            self._start_again()
        if not self._compiled:
            self._compile()
        padded = [*tokens, *[0] * (-len(tokens) % (_TILE if len(tokens) > _TILE else _SHORT_TILE))]
        size = PassSize(len(padded), 1 << (len(segments) - 1).bit_length())
        if size not in self._seen:
            hidden = self._launch(self._model, upload(padded, self._device), Segments(segments, self._device))
            if self._device.type == "cuda" and size.tokens <= _CAPTURED_TOKENS:
                self._seen.add(size)
            return hidden
        captured = self._captured.pop(size) if size in self._captured else self._capture(size)
        self._captured[size] = captured  # the latest comes last
        upload_to(captured.tokens, padded)
        captured.segments.load(segments)
        captured.graph.cuda.replay()
        return captured.graph.output

    def _capture(self, size: PassSize) -> _Captured:
        # A graph fits into the memory that larger ones have used, but never the reverse: the pool would hold their sum.
        largest = PassSize(*map(max, size, self._largest))
        if self._recorder is None or largest != self._largest:
            self._captured.clear()
            self._recorder, self._largest = Recorder(self._device), largest
        if len(self._captured) == _KEPT_GRAPHS:
            del self._captured[next(iter(self._captured))]
        tokens, segments = upload([0] * size.tokens, self._device), Segments([], self._device, size)
        with dumping.if_asked(f"{self._model.spec.family}, {size.tokens} packed tokens", why_stock="it is no decode step"):
            return _Captured(tokens, segments, self._recorder.record(lambda: self._launch(self._model, tokens, segments)))

    def _launch(self, model: Model, tokens: Tensor, segments: Segments) -> Tensor:
        with stage(lambda _: Stage("embedding")):
            hidden = embed(tokens, model.embedding)
        return model.run_layers(hidden, self._sequences.states()[: len(model.layers)], segments, {})

    def _compile(self) -> None:
        size = PassSize(_SHORT_TILE, 1)
        with ahead.compiling(self._device):
            self._launch(self._model.shortened(1), upload([0] * size.tokens, self._device), Segments([], self._device, size))
        self._compiled = True


def _pieces(prompts: Sequence[Sequence[int]]) -> Iterator[list[tuple[int, int, int]]]:
    """Each pass as (prompt, start, stop)."""
    piece, room = [], PIECE.tokens
    for index, prompt in enumerate(prompts):
        start = 0
        while start < len(prompt):
            stop = min(len(prompt), start + room)
            piece.append((index, start, stop))
            room, start = room - (stop - start), stop
            if not room or len(piece) == PIECE.segments:
                yield piece
                piece, room = [], PIECE.tokens
    if piece:
        yield piece
