"""Some of an engine's slots as the batch that `generating` runs."""

from collections.abc import Sequence

from torch import Tensor

from .decode import DecodeStep
from .model_runner import ModelRunner


class SlotBatch:
    """With `spares`, a second slot for each row, steps alternate between the two, so that one can be taken
    back.
    """

    fixed = False

    def __init__(self, engine: ModelRunner, slots: Sequence[int] = ()) -> None:
        self.engine, self.slots, self.device = engine, slots, engine.sequences.device
        self.spares: Sequence[int] = ()
        self.step: DecodeStep | None = None
        self.runs_ahead = True
        self._settled_at: dict[int, int] = {}  # by row: a length at which its GDN state lay in its own slot

    @property
    def may_overrun(self) -> bool:
        return self.runs_ahead and (
            not self.engine.model.calls or (self.step is not None and self.step.captured)
        )

    def load(self, rows: Sequence[int], tokens: Sequence[int], count: int, *, sampling: bool) -> DecodeStep:
        engine, self._running = self.engine, [self.slots[row] for row in rows]
        engine.sequences.reserve(dict.fromkeys(self._running, count))
        self.step = engine.prepare(
            engine.shrunk(len(self.slots), len(rows)), sampling=sampling, alternating=bool(self.spares)
        )
        self.step.load(self._running, tokens, [*map(self._state_slots, rows)] if self.spares else ())
        return self.step

    def advance(self) -> Tensor:
        assert self.step is not None
        return self.engine.advance(self.step, self._running)

    def take_back(self) -> None:
        for slot in self._running:
            self.engine.sequences.lengths[slot] -= 1

    def settle(self) -> None:
        """Puts each row's GDN state in its own slot, where all but an alternating step look for it."""
        for row in self._settled_at:
            if (held := self._state_slots(row)[0]) != self.slots[row]:
                self.engine.sequences.copy_gdn_state(held, self.slots[row])
        self._settled_at.clear()

    def _state_slots(self, row: int) -> tuple[int, int]:
        """The one that holds the row's GDN state, and the other."""
        slot, spare, length = (
            self.slots[row],
            self.spares[row],
            self.engine.sequences.lengths[self.slots[row]],
        )
        return (spare, slot) if (length - self._settled_at.setdefault(row, length)) % 2 else (slot, spare)
