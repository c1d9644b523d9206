"""Decides which requests hold memory. When it is short, new ones wait, and others are swapped out."""

import time

import torch

from ..errors import CapacityError
from .backend import Backend
from .pipeline import Pipeline
from .request import Request

_STALLED = 0.1  # seconds after which a request that waits for its owner gives its memory to others


def is_want_of_memory(error: BaseException) -> bool:
    return isinstance(error, CapacityError | torch.OutOfMemoryError)


class Admission:
    """A request fails for want of memory only if no other holds any."""

    def __init__(self, backend: Backend, pipeline: Pipeline, requests: list[Request]) -> None:
        """`requests` is the scheduler's own list, with the oldest first."""
        self._backend, self._pipeline, self._requests = backend, pipeline, requests
        self._is_full = False  # nothing is admitted until some memory is freed

    def admit(self, requests: list[Request]) -> bool:
        """Admits them in order. Gives whether none is left waiting."""
        for request in requests:
            while request.error is None and not self._backend.is_resident(request):
                if self._is_full and self._residents() and not self._preempt(self._stalled()):
                    return False
                try:
                    self._backend.admit(request)
                    self._is_full = False
                except Exception as error:
                    if self.gives_way(error):
                        continue
                    self._is_full = is_want_of_memory(error) and bool(self._residents())
                    request.error = None if self._is_full else error
        return True

    def admit_at_once(self, request: Request) -> None:
        """For a request whose owner needs its state. Others give way."""
        while not self._backend.is_resident(request):
            try:
                self._backend.admit(request)
            except Exception as error:
                if not (is_want_of_memory(error) and self._preempt(self._residents())):
                    raise

    def gives_way(self, error: BaseException) -> bool:
        """Whether the prefix cache has given memory back, after an error for want of some."""
        return isinstance(error, torch.OutOfMemoryError) and self._backend.drop_prefixes()

    def is_shared(self) -> bool:
        return len(self._residents()) > 1

    def make_room(self) -> bool:
        """Swaps out a stalled request, or else the youngest but never the oldest. Gives whether it could."""
        self._is_full = True
        younger = [each for each in self._residents()[1:] if each.wants_steps]
        return self._preempt(self._stalled()) or self._preempt(younger)

    def release(self, request: Request) -> None:
        self._is_full = False
        self._backend.release(request)

    def _residents(self) -> list[Request]:
        return [*filter(self._backend.is_resident, self._requests)]

    def _stalled(self) -> list[Request]:
        """Those whose owners are long busy elsewhere, or even wait for this thread."""
        idle = (each for each in self._residents() if each.awaits_owner or not each.wants_steps)
        return [each for each in idle if each.received_at + _STALLED < time.monotonic()]

    def _preempt(self, candidates: list[Request]) -> bool:
        """Swaps out the youngest that can be. Gives whether there was one."""
        for request in reversed(candidates):
            if not request.has_open_draft:
                self._pipeline.drain()
                self._backend.preempt(request)
                return True
        return False
