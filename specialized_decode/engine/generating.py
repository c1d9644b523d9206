"""Generates with the choice on the device: steps are queued ahead, and the host reads their tokens one step
behind.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..errors import SamplingError, UnsupportedError
from ..operands import NO_TOKEN, Mark, Settings
from .decode import Step

STRETCH = 256  # tokens generated between two reservations of memory
_IN_FLIGHT = {
    "cuda": 2
}  # one step runs and one is queued: the GPU never waits, and a stop token wastes one step


@dataclass(frozen=True)
class Rule:
    """How tokens are chosen, beyond plain argmax.

    `banned` holds until a row's history has `banned_until` tokens.
    """

    settings: Settings
    ignored: Sequence[int]  # of each row: the first tokens, which the repetition penalty passes over
    banned: Collection[int] = ()
    banned_until: int = 0

    def bans_left(self, history: Sequence[int]) -> int:
        """For how many more tokens the ban holds."""
        return max(0, self.banned_until - len(history))


@dataclass(frozen=True)
class Row:
    """The last token of `history` has not been fed yet. Generated tokens are appended to it."""

    history: list[int]
    seed: int = 0


class Batch(Protocol):
    """The sequences of one call, by their index in it."""

    device: torch.device
    fixed: bool  # every row must take part in every step

    @property
    def may_overrun(self) -> bool:
        """Whether a step too many would go unseen."""

    def load(self, rows: Sequence[int], tokens: Sequence[int], count: int, *, sampling: bool) -> Step:
        """Readies up to `count` steps for some of the rows."""

    def advance(self) -> Tensor:
        """Runs one of those steps, and gives its logits."""

    def take_back(self) -> None:
        """Undoes the latest step. GDN state is undone only if the batch has kept the one before."""


def require_chosen(tokens: Collection[int]) -> None:
    if NO_TOKEN in tokens:
        raise SamplingError(
            "cannot sample: the probability tensor contains `nan`, since the logits are NaN or infinite"
        )


def _never() -> bool:
    return False


def generate(
    batch: Batch,
    rows: Sequence[Row],
    count: int,
    stops: Collection[int],
    rule: Rule | None,
    *,
    pause: Callable[[], bool] = _never,
    is_void: Callable[[], bool] = _never,
) -> Generator[dict[int, int], None, None]:
    """Yields up to `count` times the next token of each row that is still running, by its index.

    The histories are equally long.

    A row leaves the batch after a stop token, unless the batch is fixed. With a `rule`, the state of a row
    that has left is as it was when it chose that token; without, it may be a step further on.

    Once `pause` is true after a token, only the step that is queued already is finished. `is_void` is asked
    while each step runs. If it is true, or if the generator is closed, that step is taken back, and no more
    follow.
    """
    running = {index for index, row in enumerate(rows) if row.history[-1] not in stops}
    paused = False
    while running and count and not paused:
        taking = {index: row for index, row in enumerate(rows) if batch.fixed or index in running}
        banning = rule.bans_left(rows[min(running)].history) if rule else 0
        with contextlib.closing(
            _Stretch(batch, taking, min(STRETCH, count, banning or count), rule, stops)
        ) as stretch:
            while running and stretch.fill(1):
                if is_void():
                    return
                stretch.fill(_IN_FLIGHT.get(batch.device.type, 1) if batch.may_overrun else 1)
                chosen = {
                    index: token
                    for index, token in zip(taking, stretch.next_tokens(), strict=True)
                    if index in running
                }
                require_chosen(chosen.values())
                for index, token in chosen.items():
                    rows[index].history.append(token)
                ended = {index for index, token in chosen.items() if token in stops}
                running, count = running - ended, count - 1
                yield chosen
                paused = paused or pause()
                if paused or (ended and not batch.fixed):
                    stretch.unlaunched = 0


class _Stretch:
    """Up to `count` steps of the same rows, which follow each other with no word from the CPU."""

    def __init__(
        self, batch: Batch, rows: dict[int, Row], count: int, rule: Rule | None, stops: Collection[int]
    ) -> None:
        self._batch, self.unlaunched = batch, count
        self._queued = deque[
            tuple[list[int], torch.cuda.Event | None]
        ]()  # each step's positions, and its end
        self._step = batch.load(
            list(rows), [row.history[-1] for row in rows.values()], count, sampling=rule is not None
        )
        if rule and self._step.sampler:
            banning = any(
                rule.bans_left(row.history) for row in rows.values() if row.history[-1] not in stops
            )
            marks = {Mark.STOPS: stops, Mark.BANNED: rule.banned if banning else ()}
            seen = [row.history[rule.ignored[index] :] for index, row in rows.items()]
            self._step.sampler.load(rule.settings, [row.seed for row in rows.values()], seen, marks)

    def fill(self, depth: int) -> bool:
        """Launches steps until so many are queued. Gives whether any is."""
        while self.unlaunched and len(self._queued) < depth:
            positions = self._step.positions
            try:
                self._batch.advance()
            except UnsupportedError:
                if not self._queued:
                    raise
                self.unlaunched = (
                    0  # the next stretch raises it, once the histories have caught up with the state
                )
            else:
                self._queued.append((positions, self._step.end))
                self.unlaunched -= 1
        return bool(self._queued)

    def next_tokens(self) -> list[int]:
        positions, end = self._queued.popleft()
        if end is not None:
            end.synchronize()
        return self._step.chosen(positions)

    def close(self) -> None:
        if self._queued:
            self._batch.take_back()
