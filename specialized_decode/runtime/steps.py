"""The decode step, which on a GPU is one graph."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from ..dump.records import Stage
from ..models.model import Model, Tactics
from ..operands import CANDIDATES, Rows, Sampler, upload_to
from ..ops.stages import stage
from ..ops.tokens import embed, feed_greedy, feed_sampled
from .graphs import Recorder
from .state import Sequences

OUTBOX_DEPTH = 4


class DecodeStep:
    """One token for each of `rows` sequences, from the embedding to the greedy choice, or to the one that `sampler` asks for.

    A run leaves its choices and the next positions as the inputs of the next run, so runs can be queued back to back.
    It holds the addresses of the weights and of the pools, and is void once either moves.
    """

    def __init__(
        self,
        model: Model,
        sequences: Sequences,
        rows: int,
        tactics: Tactics,
        recorder: Recorder | None,
        *,
        sampling: bool = False,
    ) -> None:
        self.rows, self.tactics = rows, tactics
        self.sampler = Sampler(rows, model.head.projection.shape.width, sequences.device) if sampling else None
        self._model, self._sequences = model, sequences
        self._inputs = torch.empty(3, rows, dtype=torch.int32, device=sequences.device)
        self._candidates = torch.zeros(rows, CANDIDATES, dtype=torch.int64, device=sequences.device)
        self._outbox = torch.empty(OUTBOX_DEPTH, rows, dtype=torch.int32, device="cpu", pin_memory=recorder is not None)
        self._graph = None
        if recorder is not None:
            self._done = torch.cuda.Event()
            weakref.finalize(self, _outlive, self._done, self._outbox).atexit = False
            self.load([], [])
            self._launch()  # all rows are padding, so this compiles and loads without touching a sequence
            self._done.record()
            self._graph = recorder.record(self._launch)

    def load(self, slots: Sequence[int], tokens: Sequence[int]) -> None:
        padding = self.rows - len(slots)
        positions = [self._sequences.lengths[slot] for slot in slots]
        upload_to(self._inputs, [[*tokens, *[0] * padding], [*slots, *[-1] * padding], positions + [0] * padding])

    def run(self) -> Tensor:
        """The logits, which last until the next run of any step from the same recorder."""
        if self._graph is None:
            return self._launch()
        self._graph.cuda.replay()
        self._done.record(torch.cuda.current_stream(self._inputs.device))
        return self._graph.output

    def chosen(self, positions: Sequence[int]) -> list[int]:
        """The choices of a finished run whose rows stood at `positions`. They last for `OUTBOX_DEPTH` runs."""
        outbox = self._outbox.tolist()
        return [outbox[position % OUTBOX_DEPTH][row] for row, position in enumerate(positions)]

    def _launch(self) -> Tensor:
        model, (tokens, slots, positions) = self._model, self._inputs
        with stage(lambda _: Stage("embedding")):
            hidden = embed(tokens, model.embedding)
        hidden = model.run_layers(hidden, self._sequences.states()[: len(model.layers)], Rows(slots, positions), self.tactics)
        logits = model.logits(hidden, self.tactics, None if self.sampler else self._candidates)
        with stage(lambda _: Stage("sampling" if self.sampler else "greedy choice")):
            if self.sampler:
                feed_sampled(logits, self.sampler, tokens, Rows(slots, positions), self._outbox)
            else:
                feed_greedy(self._candidates, tokens, positions, self._outbox)
        return logits


def _outlive(done: torch.cuda.Event, outbox: Tensor) -> None:
    """torch does not know that a kernel writes to this pinned memory, and would hand it out again too early."""
    done.synchronize()
