"""Verify steps whose drafts are accepted later, from the CPU. A round accepts its own on the device.

Arguments are trusted, and every call must be made inside the runner's `session`.
"""

import contextlib
from collections.abc import Sequence

from torch import Tensor

from ..operands import Accepted
from .decode import DecodeStep
from .model_runner import ModelRunner
from .steps import width_for


def verify(
    runner: ModelRunner, slots: Sequence[int], drafts: Sequence[Sequence[int]], *, width: int = 2
) -> Tensor:
    """As `run`, on a step of at least this width. Earlier drafts can no longer be accepted."""
    counts = [*map(len, drafts)]
    runner.cache.reserve(dict(zip(slots, counts, strict=True)))
    runner.cache.drafted.clear()
    step = runner.prepare(len(slots), width=width_for(max(width, *counts)))
    step.load_drafts(slots, drafts)
    return run(runner, step, slots, counts)


def run(runner: ModelRunner, step: DecodeStep, slots: Sequence[int], counts: Sequence[int]) -> Tensor:
    """[slots, width, vocabulary], which lasts until the next step. `counts` are each slot's tokens."""
    runner.model.reach(max(step.positions) + 1)
    logits = step.run()
    drafts = [Accepted(slot, row * step.width, counts[row]) for row, slot in enumerate(slots)]
    runner.cache.hold_drafts(step.pending, drafts)
    runner.runs[step.rows] += 1
    return logits.unflatten(0, (-1, step.width))[: len(slots)]


def accept(runner: ModelRunner, slots: Sequence[int], counts: Sequence[int]) -> None:
    """Appends the first so many tokens of each slot's draft in the latest verify step."""
    cache, drafted = runner.cache, runner.cache.drafted
    accepted = [drafted[slot]._replace(tokens=n) for slot, n in zip(slots, counts, strict=True) if n]
    # One launch takes all of a sequence's layers; the references take one after another.
    with contextlib.nullcontext() if runner.on_gpu else cache.all_or_nothing(slots):
        cache.accept(cache.drafted_update, accepted)
    for slot in slots:
        del drafted[slot]
