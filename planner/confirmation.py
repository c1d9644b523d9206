"""Tries the choices on a whole step. A projection that wins alone can still slow its neighbours down."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from ..cache.manager import CacheManager
from ..engine import routing
from ..engine.blame import blame
from ..engine.decode import DecodeStep
from ..errors import PlanError
from ..models.model import Model
from ..models.parts import Tactics
from ..plan import Choice, Confirmation
from ..tactics import Shape, Stock
from .search import ranked, timing_of
from .timing import MAX_REPLAYS, Stopwatch, Timing

TimeStep = Callable[[Tactics], Timing]

_CONTEXT = 512
_MARGIN = 0.002
_RIVALS = (8, 2)  # for each shape, in each sweep
_RIVAL_WITHIN = 1.5  # of the best time alone
_SHORT_LAYERS, _SHORT_BYTES = 8, 1e9  # at least; the gains of a shorter chain drown in its noise


def confirm(
    choices: Mapping[Shape, Choice],
    tokens: int,
    time_step: TimeStep,
    advance: Callable[[], None],
    time_part: TimeStep | None = None,
) -> tuple[list[Choice], Confirmation]:
    """Sweeps over the shapes, giving each close rival a turn in the step; then times the result against all
    stock.

    `time_part` is a shorter chain of the same layers, for the sweeps.
    """
    tactics, rivals = {shape: choice.tactic for shape, choice in choices.items()}, {}
    for shape, choice in choices.items():
        trials = ranked(choice.trials)
        rivals[shape] = [
            trial.tactic for trial in trials if timing_of(trial).us <= _RIVAL_WITHIN * timing_of(trials[0]).us
        ]
    time_part = time_part or time_step
    best = time_part(tactics)
    for sweep, count in enumerate(_RIVALS):
        before = dict(tactics)
        for shape in choices:
            timings = {tactics[shape]: best}
            for rival in [tactic for tactic in rivals[shape] if tactic != tactics[shape]][:count]:
                timings[rival] = time_part(tactics | {shape: rival})
            rivals[shape] = sorted(timings, key=timings.__getitem__)
            # Rivals are so close that a wrong pick costs nothing, so their spread is not held against them.
            if timings[fastest := rivals[shape][0]].us < (1 - _MARGIN) * best.us:
                tactics[shape], best = fastest, timings[fastest]
            if not sweep:
                advance()
        if tactics == before:
            break
    best, stock = best if time_part is time_step else time_step(tactics), time_step({})
    if not best.beats(stock, _MARGIN):
        tactics, best = dict.fromkeys(tactics, Stock()), stock
    return [replace(choice, tactic=tactics[shape]) for shape, choice in choices.items()], Confirmation(
        tokens, best.us, stock.us
    )


def own_step(model: Model, tokens: int, stopwatch: Stopwatch) -> tuple[TimeStep, TimeStep]:
    """Our planned step on scratch sequences: all of it, and its first layers."""
    sequences = CacheManager(model.spec, model.embedding, tokens, tokens * (_CONTEXT + MAX_REPLAYS))
    slots = sequences.open(tokens)
    sequences.reserve(dict.fromkeys(slots, _CONTEXT + MAX_REPLAYS))
    sequences.lengths.update(dict.fromkeys(slots, _CONTEXT))

    def time_step(model: Model, tactics: Tactics) -> Timing:
        step = DecodeStep(model, sequences, tokens, tactics, stopwatch.graph_runner)
        step.load(slots, [slot % model.spec.vocabulary for slot in slots])
        return stopwatch.time_replays(step.run)

    layer_bytes = max(
        1, replace(model, layers=model.layers[:1]).step_bytes() - replace(model, layers=()).step_bytes()
    )
    short = model.shortened(max(_SHORT_LAYERS, int(_SHORT_BYTES / layer_bytes)))
    return partial(time_step, model), partial(time_step, short)


def host_step(
    modules: Collection[nn.Module], step: Callable[[int], object], tokens: int, stopwatch: Stopwatch
) -> TimeStep:
    """The host's own step, with its modules routed for as long as it is being captured."""
    step(tokens)  # lets the host compile and allocate

    def time_step(tactics: Tactics) -> Timing:
        with routing.lent(modules, tokens, tactics):
            try:
                return stopwatch.time(lambda: step(tokens))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise PlanError(f"step({tokens}) cannot be captured; it failed {blame(error)}") from error

    return time_step
