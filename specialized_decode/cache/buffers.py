"""The updates to GDN state that large decode steps have buffered.

Half of such a step is spent in moving that state. So it is written only at every fourth token, and the
rank-one updates since are applied again as it is read. Anything else that touches a slot flushes it first.
"""

from collections.abc import Iterable, Sequence

import torch

from .._signals import uninterrupted
from ..operands import BufferedState, GdnState, UpdateBuffer, upload
from ..ops.mixers import flushing
from ..spec import GdnSpec


class UpdateBuffers:
    """For all GDN layers, for as long as their pools stay where they are."""

    def __init__(self, states: Sequence[GdnState], spec: GdnSpec) -> None:
        self._all = UpdateBuffer.empty(len(states), spec, states[0].recurrent)
        self._flush = flushing(states, self._all)
        self.states = [*map(BufferedState, states, map(UpdateBuffer, *self._all))]
        self.slots = set[int]()  # no other has an update
        self._flush(self._uploaded([0]))  # compiles now, and not in the middle of a batch

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._all)

    def flush(self, slots: Iterable[int]) -> None:
        if self.slots and (own := self.slots.intersection(slots)):
            with uninterrupted():
                self._flush(self._uploaded(own))
                self.slots -= own

    def discard(self, slots: Iterable[int]) -> None:
        """For slots whose state is about to be replaced."""
        if self.slots and (own := self.slots.intersection(slots)):
            self._all.counts.index_fill_(1, self._uploaded(own).long(), 0)
            self.slots -= own

    def close(self) -> None:
        """Flushes all slots, before the memory goes."""
        self.flush(self.slots)
        for each in self._all if self._all.counts.is_cuda else ():  # it may be another stream's
            each.record_stream(torch.cuda.current_stream(each.device))

    def _uploaded(self, slots: Iterable[int]) -> torch.Tensor:
        return upload([*slots], self._all.counts.device)
