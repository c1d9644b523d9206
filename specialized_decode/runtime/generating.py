"""Generates with the choice on the device: steps are queued ahead, and the host reads their tokens one step behind."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch

from ..operands import Mark, Settings
from .engine import Engine

_STRETCH = 256  # tokens generated between two reservations of pages
_IN_FLIGHT = {"cuda": 2}  # one step runs and one is queued: the GPU never waits, and a stop token wastes one step


@dataclass(frozen=True)
class Rule:
    """How tokens are chosen, beyond plain argmax. `banned` holds until a row's history has `banned_until` tokens."""

    settings: Settings
    ignored: Sequence[int]  # of each row: the first tokens, which the repetition penalty passes over
    banned: Collection[int] = ()
    banned_until: int = 0


@dataclass(frozen=True)
class Row:
    """The last token of `history` has not been fed yet. Generated tokens are appended to it."""

    slot: int
    history: list[int]
    seed: int = 0


def generate(
    engine: Engine, rows: Sequence[Row], count: int, stops: Collection[int], rule: Rule | None
) -> Iterator[dict[int, int]]:
    """Yields up to `count` times the next token of each row that is still running, by its index. The histories are equally long.

    A row leaves the batch after a stop token. With a `rule`, its state is then as it was when it chose that token; without, and
    whatever `engine.sequences.lengths` says, it may be a step further on.
    """
    running = {index: row for index, row in enumerate(rows) if row.history[-1] not in stops}
    while running and count:
        batch, queued = dict(running), deque[tuple[list[int], torch.cuda.Event | None]]()
        slots, histories = [row.slot for row in batch.values()], [row.history for row in batch.values()]
        banning = max(0, rule.banned_until - len(histories[0])) if rule else 0
        unlaunched = min(_STRETCH, count, banning or count)
        engine.sequences.reserve(dict.fromkeys(slots, unlaunched))
        step = engine.prepare(engine.shrunk(len(rows), len(slots)), sampling=rule is not None)
        step.load(slots, [history[-1] for history in histories])
        if rule and step.sampler:
            marks = {Mark.STOPS: stops, Mark.BANNED: rule.banned if banning else ()}
            seen = [row.history[rule.ignored[index] :] for index, row in batch.items()]
            step.sampler.load(rule.settings, [row.seed for row in batch.values()], seen, marks)

        while running and (queued or unlaunched):
            while unlaunched and len(queued) < _IN_FLIGHT.get(engine.sequences.device.type, 1):
                positions = [engine.sequences.lengths[slot] for slot in slots]
                engine.advance(step, slots)
                queued.append((positions, torch.cuda.current_stream().record_event() if engine.on_gpu else None))
                unlaunched -= 1
            positions, event = queued.popleft()
            if event is not None:
                event.synchronize()
            chosen = {index: token for index, token in zip(batch, step.chosen(positions), strict=True) if index in running}
            for index, token in chosen.items():
                rows[index].history.append(token)
                if token in stops:
                    del running[index]
                    unlaunched = 0
            count -= 1
            yield chosen
