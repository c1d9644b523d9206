"""Some of an engine's slots as the batch that `generating` runs."""

from collections.abc import Sequence

from torch import Tensor

from .engine import Engine
from .steps import DecodeStep


class SlotBatch:
    fixed = False

    def __init__(self, engine: Engine, slots: Sequence[int] = ()) -> None:
        self.engine, self.slots, self.device = engine, slots, engine.sequences.device
        self.step: DecodeStep | None = None

    @property
    def may_overrun(self) -> bool:
        return not self.engine.model.calls or (self.step is not None and self.step.captured)

    def load(self, rows: Sequence[int], tokens: Sequence[int], count: int, *, sampling: bool) -> DecodeStep:
        engine, self._running = self.engine, [self.slots[row] for row in rows]
        engine.sequences.reserve(dict.fromkeys(self._running, count))
        self.step = engine.prepare(engine.shrunk(len(self.slots), len(rows)), sampling=sampling)
        self.step.load(self._running, tokens)
        return self.step

    def advance(self) -> Tensor:
        assert self.step is not None
        return self.engine.advance(self.step, self._running)
