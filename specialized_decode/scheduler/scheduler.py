"""The decode loop: admits requests, runs their prompts in chunks between steps, and batches their steps."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from .._signals import uninterrupted
from ..engine.prefill import MAX_PREFILL
from ..engine.sampling import sample
from ..errors import SamplingError
from ..sampler import Choice
from . import drafts, rounds
from .admission import Admission, is_want_of_memory
from .backend import Backend, Drafts
from .pipeline import Pipeline, deliver, deliver_logits
from .request import Request, Sequence

# Of prompts between two steps of the running requests, for each prompt that waits. So a burst fills the batch
# in few turns, each of which empties the queue of steps.
CHUNK_TOKENS = 1024
PATIENCE = 0.01  # seconds that a batch waits for the code of its owners, who share one interpreter


class Scheduler:
    """Serves requests in the order of their arrival. It has no thread: `drivers.py` says who calls `step`.

    An error goes to the request that caused it.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend, self._pipeline = backend, Pipeline(backend)
        self._arrivals = deque[Request]()
        self._requests: list[Request] = []  # the oldest first
        self._admission = Admission(backend, self._pipeline, self._requests)
        self._turn = 0
        self._was_prefill = False

    @property
    def is_idle(self) -> bool:
        return not (self._requests or self._arrivals)

    @property
    def requests(self) -> list[Request]:
        return [*self._requests]

    def is_gathering(self) -> bool:
        """Whether the next step still waits for some owner's answer. Any thread may ask."""
        return any(
            each.is_punctual and each.awaits_owner and each.wants_steps for each in self._pipeline.requests
        )

    def submit(self, request: Request) -> None:
        """Any thread may call this at any time."""
        self._arrivals.append(request)

    def step(self) -> float:
        """Does the next piece of work that this thread may do, in one thread at a time.

        Gives 0, or else the most seconds to wait for an owner before the next call.
        """
        with self._session():
            pause, end = self._launch(), self._pipeline.oldest_end
        if pause is None:
            if end is not None:
                end.synchronize()  # with no lock held
            with self.backend.lock, self._guarded():
                if self._pipeline and self._pipeline.oldest_end is end:
                    self._pipeline.receive()
        return pause or 0

    def check(self, requests: list[Request]) -> bool:
        """Pauses those whose owners' code may have changed the model, if it has. One look serves them all."""
        unchecked = [each for each in requests if each.is_unchecked]
        is_stale = bool(unchecked) and self.backend.is_stale()
        for each in unchecked:
            if is_stale:
                each.binding = None
            each.is_unchecked = False
        return is_stale

    def finish(self, sequences: list[Sequence], reason: str) -> None:
        """Takes sequences out of the batch."""
        with self.backend.lock:
            for each in sequences:
                each.finish_reason = each.finish_reason or reason

    @contextlib.contextmanager
    def rewound(self, request: Request, count: int) -> Iterator[None]:
        """A session in which the request is resident, and stands just after choosing `count` tokens."""
        with self._session():
            self._pipeline.drain()
            self._admission.admit_at_once(request)
            drafts.accept(request, self.backend, count)
            if request.launched > count and isinstance(request.error, SamplingError):
                request.error = None
            ahead = {each: each.launched - count for each in request.sequences if each.launched > count}
            self.backend.take_back(request, ahead)
            request.rewind(count)
            yield

    def release(self, request: Request) -> None:
        """Ends a request at any stage, and frees what it holds."""
        with self._session():
            self._retire(request)

    @contextlib.contextmanager
    def _session(self) -> Iterator[None]:
        with self.backend.session():
            while self._arrivals:
                if self._arrivals[0] not in self._requests:
                    self._requests.append(self._arrivals[0])
                self._arrivals.popleft()
            with self._guarded():
                yield

    def _guarded(self) -> contextlib.AbstractContextManager[None]:
        """Ctrl-C must not tear the bookkeeping of another request. One that is alone ends with it."""
        is_alone = len(self._requests) == 1 and self._requests[0].owner == threading.get_ident()
        return contextlib.nullcontext() if is_alone else uninterrupted()

    def _retire(self, request: Request) -> None:
        if request.speculation is not None and (draft := request.speculation.draft) is not None:
            request.speculation.settle(request.launched - draft.start)
        with contextlib.suppress(ValueError):  # it has been retired before
            self._requests.remove(request)
        if not self._requests:
            self._pipeline.forget()
        self._admission.release(request)

    def _launch(self) -> float | None:
        """Gives None if a queued step must be received first."""
        for request in [*self._requests]:
            self._tend(request)
        thread, binding = threading.get_ident(), self.backend.binding
        mine = [
            each
            for each in self._requests
            if each.wants_steps
            and each.binding is binding
            and (each.owner == thread or not each.runs_owners_code)
        ]
        is_anyone_waiting = not self._admission.admit([each for each in mine if not each.awaits_owner])
        resident = [each for each in mine if each.error is None and self.backend.is_resident(each)]
        running = [each for each in resident if each.launched]
        fresh = [each for each in resident if not each.launched]
        # A chunk and a step take turns.
        if fresh and (not running or not self._was_prefill):
            self._was_prefill = True
            budget = min(CHUNK_TOKENS * len(fresh) if running else math.inf, MAX_PREFILL.tokens)
            return self._attempt(self._sharing(fresh), partial(self._prefill, budget=budget))
        self._was_prefill = False
        pause = self._decode(running)
        return pause and (0 if fresh else min(pause, PATIENCE if is_anyone_waiting else math.inf))

    def _tend(self, request: Request) -> None:
        """Takes a draft that its owner has seen, and frees a request that has ended."""
        if request.has_open_draft and request.is_seen:
            drafts.go_on(request, self.backend)
        if not request.keeps_state and request.is_finished:
            self._retire(request)

    def _sharing(self, requests: list[Request]) -> list[Request]:
        """The one that has waited longest, and those that may share its launch."""
        first = min(requests, key=lambda each: each.last_turn)
        is_alone = first.exclusive or first.is_suspect
        return [first] if is_alone else [each for each in requests if not (each.exclusive or each.is_suspect)]

    def _prefill(self, requests: list[Request], budget: float) -> float:
        if all(each.logits is None for each in requests):
            self.backend.prefill(requests, math.inf if requests[0].exclusive else budget)
        for request in requests:
            if request.logits is not None and not request.launched:
                self._choose_first(request, request.logits)
        return 0

    def _choose_first(self, request: Request, logits: Tensor) -> None:
        sequences = request.sequences
        if request.owner_chooses:
            deliver_logits(request, sequences, logits.to(torch.float32, copy=True))
        else:
            if request.needs_sampler:
                sampler, slots = self.backend.sampling(sequences)
                origins, wanted = zip(
                    *((each.origin, each.params.logprobs) for each in sequences), strict=True
                )
                choices = sample(logits, sampler, slots, origins, wanted)
            else:
                choices = [*map(Choice, logits.argmax(-1).tolist())]
            request.logits = None
            deliver(request, sequences, [[each] for each in choices])
        request.count_launch(sequences)

    def _decode(self, running: list[Request]) -> float | None:
        ready = [each for each in running if not each.awaits_owner]
        # Leaving a batch and joining it again would each empty the queue, so it waits a little for an owner.
        waiting = {*running}.difference(ready)
        late = [each for each in self._pipeline.requests if each in waiting]
        if not ready or late:
            if self._pipeline and (not ready or any(each.received == each.acknowledged for each in late)):
                return None
            now = time.monotonic()
            waits = [each.received_at + PATIENCE - now for each in late if each.is_punctual]
            if not ready or max(waits, default=0) > 0:
                return max(waits) if ready else math.inf
        if self.check(ready):
            return 0
        # Only one draft can be open, and only that of a sequence that is alone.
        requests, is_alone = self._sharing(ready), len(running) == 1 == len(running[0].sequences)
        may_open = is_alone and not any(each.has_open_draft for each in self._requests)
        may_draft = may_open or not any(each.takes_back for each in requests)
        return self._attempt(requests, partial(self._launch_step, may_draft=may_draft))

    def _launch_step(self, requests: list[Request], may_draft: bool) -> float | None:
        self.backend.reserve(requests)
        decision = rounds.decide(requests, self.backend, self._pipeline.depth, may_draft=may_draft)
        if not decision.depth:
            return self._queue(requests, Drafts(), decision.why)
        is_open = requests[0].takes_back
        if (is_open or decision.offers) and self._pipeline:
            return None
        if is_open and not requests[0].is_seen:
            return math.inf
        try:
            if not is_open:
                return self._queue(requests, rounds.drafts_of(decision))
            self._pipeline.drain()
            drafts.verify(requests[0], self.backend, rounds.drafts_of(decision))
        except rounds.ROUND_FAILURES as error:  # the sequences are as they were
            rounds.stop(requests, error)
        return 0

    def _queue(self, requests: list[Request], own: Drafts, why_plain: str = "") -> float | None:
        if not self._pipeline.takes(batch := {each: each.running for each in requests}, own):
            return None
        if not own.depth:
            rounds.count_pause(requests, why_plain)
        self._pipeline.launch(batch, own)
        return None if self._pipeline.is_full else 0

    def _attempt(
        self, requests: list[Request], launch: Callable[[list[Request]], float | None]
    ) -> float | None:
        """A launch leaves its sequences as they were if it fails."""
        before = requests[0].launched
        try:
            pause = launch(requests)
        except Exception as error:
            self._pipeline.drain()
            if self._admission.gives_way(error):
                return 0
            if is_want_of_memory(error) and self._admission.is_shared():
                return 0 if self._admission.make_room() else PATIENCE
            for each in requests:
                each.is_suspect = True
            if len(requests) == 1:
                requests[0].error = error
            return 0
        if pause is not None or requests[0].launched > before:
            self._turn += 1
            for each in requests:
                each.last_turn, each.is_suspect = self._turn, False
        return pause
