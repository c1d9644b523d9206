"""The decode steps that are queued on the device. The CPU reads their tokens one step behind."""

from collections import deque
from collections.abc import Hashable
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine.decode import Step
from ..errors import SamplingError
from ..jit.streams import current_stream
from ..sampler import NO_TOKEN, Choice
from .backend import Backend, Drafts
from .request import Request, Sequence

DEPTH = {"cuda": 2}  # one step runs and one is queued: the GPU never waits, and a stop token wastes one step

Batch = dict[Request, list[Sequence]]


class _Launched(NamedTuple):
    step: Step
    batch: Batch
    drafts: Drafts
    positions: list[int]
    end: torch.cuda.Event | None


def deliver(request: Request, sequences: list[Sequence], choices: list[list[Choice]]) -> None:
    """Hands the request one step's tokens, of which each sequence has its own number."""
    if request.error is not None or request.is_finished:
        return
    has_failed = False
    for each, own in zip(sequences, choices, strict=True):
        for choice in own:
            if choice.token != NO_TOKEN:
                each.append(choice)
            has_failed |= choice.token == NO_TOKEN and not each.finish_reason
    unfinished = [len(each.tokens) for each in request.sequences if not each.finish_reason]
    reached = min(unfinished) if unfinished else max(len(each.tokens) for each in request.sequences)
    if reached > request.received or not has_failed:
        request.count_result(reached - request.received)
    if has_failed:
        request.error = SamplingError.of_logits()


def deliver_logits(request: Request, sequences: list[Sequence], logits: Tensor) -> None:
    """Hands the request one step's logits, which may still be under way on the current stream."""
    own = set(sequences)
    request.logits, request.rows = logits, [row for row, each in enumerate(request.sequences) if each in own]
    request.stream = current_stream(logits.device) if logits.is_cuda else None
    request.count_result()


class Pipeline:
    """A step leaves the inputs of the next on the device, so the same batch needs no word from the CPU.

    Another batch, or another depth of drafts, is loaded only once the queue is empty. Until a round is
    received, it counts as one token for each sequence.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._queue = backend, deque[_Launched]()
        self._loaded: tuple[Step, Batch, Hashable] | None = None
        self._drafts = Drafts()  # of the latest step

    def __bool__(self) -> bool:
        return bool(self._queue)

    @property
    def requests(self) -> list[Request]:
        """Those of the latest step."""
        return [*loaded[1]] if (loaded := self._loaded) else []

    @property
    def depth(self) -> int:
        """Of the latest step, if it was a round of the drafter's."""
        return self._drafts.depth if self._drafts.given is None else 0

    @property
    def is_full(self) -> bool:
        return len(self._queue) >= DEPTH.get(self._backend.device.type, 1)

    def takes(self, batch: Batch, drafts: Drafts) -> bool:
        """Whether a step of this batch can be launched now."""
        if not self._queue:
            return True
        if self.is_full or not self._is_loaded(batch, drafts):
            return False
        may_be_idle = all(each.left <= drafts.depth for sequences in batch.values() for each in sequences)
        return not may_be_idle and self._backend.may_queue(self._queue[-1].step)

    def launch(self, batch: Batch, drafts: Drafts) -> None:
        loaded, self._loaded = self._loaded if self._is_loaded(batch, drafts) else None, None
        step = loaded[0] if loaded else self._backend.load([*batch], drafts)
        positions, logits, first = step.positions, self._backend.advance(step), 0
        for request, sequences in batch.items():
            request.count_launch(sequences)
            if request.owner_chooses:
                deliver_logits(
                    request, sequences, logits[first : first + len(sequences)].to(torch.float32, copy=True)
                )
            first += len(sequences)
        if not all(request.owner_chooses for request in batch):
            self._queue.append(_Launched(step, batch, drafts, positions, step.end))
        self._loaded, self._drafts = (step, batch, self._backend.version), drafts

    @property
    def oldest_end(self) -> torch.cuda.Event | None:
        return self._queue[0].end if self._queue else None

    def receive(self) -> None:
        """Waits for the oldest step."""
        step, batch, drafts, positions, end = self._queue[0]
        if end is not None:
            end.synchronize()
        wanted = [each.params.logprobs for sequences in batch.values() for each in sequences]
        choices = iter(step.read(positions, wanted))
        self._queue.popleft()
        for request, sequences in batch.items():
            own = [*islice(choices, len(sequences))]
            if drafts.depth:
                self._count_round(request, dict(zip(sequences, map(len, own), strict=True)), drafts)
            if not request.owner_chooses:
                deliver(request, sequences, own)

    def _count_round(self, request: Request, taken: dict[Sequence, int], drafts: Drafts) -> None:
        """A sequence that had ended on the device has taken no token."""
        self._backend.lengthen({each: count - 1 for each, count in taken.items()})
        for each, count in taken.items():
            each.launched += count - 1
            if count and not each.finish_reason and request.speculation:
                left = each.params.max_new_tokens - len(each.tokens)
                proposed = min(drafts.count_for(request, each), left - 1)
                request.speculation.count(proposed, count - 1, is_given=drafts.given is not None)

    def drain(self) -> None:
        while self._queue:
            self.receive()
        self._loaded = None

    def forget(self) -> None:
        """Drops the queued steps unread."""
        self._queue.clear()
        self._loaded, self._drafts = None, Drafts()

    def _is_loaded(self, batch: Batch, drafts: Drafts) -> bool:
        is_same = self._loaded is not None and self._loaded[1:] == (batch, self._backend.version)
        is_same = is_same and drafts == self._drafts and drafts.given is None
        return is_same and not any(request.needs_cpu for request in batch)
