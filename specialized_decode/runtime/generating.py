"""Generates with the choice on the device: steps are queued ahead, and the host reads their tokens one step behind."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..errors import SamplingError, UnsupportedError
from ..operands import NO_TOKEN, Mark, Settings
from .steps import Step

STRETCH = 256  # tokens generated between two reservations of memory
_IN_FLIGHT = {"cuda": 2}  # one step runs and one is queued: the GPU never waits, and a stop token wastes one step


@dataclass(frozen=True)
class Rule:
    """How tokens are chosen, beyond plain argmax. `banned` holds until a row's history has `banned_until` tokens."""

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


def require_chosen(tokens: Collection[int]) -> None:
    if NO_TOKEN in tokens:
        raise SamplingError("cannot sample: the probability tensor contains `nan`, since the logits are NaN or infinite")


def generate(
    batch: Batch,
    rows: Sequence[Row],
    count: int,
    stops: Collection[int],
    rule: Rule | None,
    pause: Callable[[], bool] | None = None,
) -> Iterator[dict[int, int]]:
    """Yields up to `count` times the next token of each row that is still running, by its index. The histories are equally long.

    A row leaves the batch after a stop token, unless the batch is fixed. With a `rule`, the state of a row that has left is as
    it was when it chose that token; without, it may be a step further on.

    Once `pause` is true after a token, only the steps that are queued already are finished.
    """
    running = {index for index, row in enumerate(rows) if row.history[-1] not in stops}
    paused = False
    while running and count and not paused:
        taking = {index: row for index, row in enumerate(rows) if batch.fixed or index in running}
        banning = rule.bans_left(rows[min(running)].history) if rule else 0
        unlaunched, queued = min(STRETCH, count, banning or count), deque[tuple[list[int], torch.cuda.Event | None]]()
        step = batch.load(list(taking), [row.history[-1] for row in taking.values()], unlaunched, sampling=rule is not None)
        if rule and step.sampler:
            marks = {Mark.STOPS: stops, Mark.BANNED: rule.banned if banning else ()}
            seen = [row.history[rule.ignored[index] :] for index, row in taking.items()]
            step.sampler.load(rule.settings, [row.seed for row in taking.values()], seen, marks)

        while running and (queued or unlaunched):
            while unlaunched and len(queued) < (_IN_FLIGHT.get(batch.device.type, 1) if batch.may_overrun else 1):
                positions = step.positions
                try:
                    batch.advance()
                except UnsupportedError:
                    if not queued:
                        raise
                    unlaunched = 0  # the next stretch raises it, once the histories have caught up with the state
                    break
                queued.append((positions, step.end))
                unlaunched -= 1
            positions, event = queued.popleft()
            if event is not None:
                event.synchronize()
            chosen = {index: token for index, token in zip(taking, step.chosen(positions), strict=True) if index in running}
            require_chosen(chosen.values())
            for index, token in chosen.items():
                rows[index].history.append(token)
                if token in stops:
                    running.remove(index)
                    unlaunched = unlaunched if batch.fixed else 0
            count -= 1
            yield chosen
            if pause is not None and not paused and pause():
                paused, unlaunched = True, 0
