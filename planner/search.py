"""Checks and times the candidates of single projections."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from .. import jit
from ..errors import KernelError, first_line
from ..kernels import projection as kernels
from ..operands import Projection
from ..ops.projection import project
from ..plan import Choice, Plan, Trial
from ..reference import projection as reference
from ..tactics import Shape, Stock, Tactic
from .candidates import candidates
from .store import Store
from .timing import Stopwatch, Timing, rotated

_MARGIN = 0.02
_ERROR_FACTOR = 1.5
_ONE_ROUNDING = 2**-9


def timing_of(trial: Trial) -> Timing:
    assert trial.us is not None and trial.spread_us is not None
    return Timing(trial.us, trial.spread_us)


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """Those that passed their check, the fastest first."""
    return sorted((trial for trial in trials if trial.us is not None and trial.spread_us is not None), key=timing_of)


def winner(trials: Sequence[Trial]) -> Tactic:
    """Stock, the first trial, keeps its place unless it is clearly beaten."""
    best = ranked(trials)[0]
    return best.tactic if timing_of(best).beats(timing_of(trials[0]), _MARGIN) else Stock()


def recall(shapes: Iterable[Shape], tokens: int, store: Store) -> dict[Shape, Choice]:
    """The choices that have been measured before, among the same candidates."""
    found = {}
    for shape in shapes:
        if (stored := store.get((shape, tokens), [shape], tokens)) is not None:
            choice = stored._choices[shape, tokens]
            if [trial.tactic for trial in choice.trials] == candidates(shape, tokens, store.gpu):
                found[shape] = choice
    return found


def search(
    projections: Sequence[Projection], tokens: int, store: Store, stopwatch: Stopwatch, advance: Callable[[], None]
) -> dict[Shape, Choice]:
    """Measures a choice for each projection, and stores it."""
    tactics = {each.shape: candidates(each.shape, tokens, store.gpu) for each in projections}
    jit.compile_all(
        (kernels.kernel_for(each, tokens, tactic) for each in projections for tactic in tactics[each.shape][1:]), store.gpu.arch
    )
    choices = {}
    for projection in projections:
        shape = projection.shape
        trials = try_all(projection, tokens, tactics[shape], stopwatch)
        choices[shape] = Choice(shape, tokens, winner(trials), trials)
        if not stopwatch.disturbed:
            store.put((shape, tokens), Plan(store.environment, [choices[shape]]))
        advance()
    return choices


def try_all(projection: Projection, tokens: int, tactics: Sequence[Tactic], stopwatch: Stopwatch) -> tuple[Trial, ...]:
    """`tactics` starts with stock, whose error sets the bound for the others."""
    shape, device = projection.shape, projection.weights[0].device
    generator = torch.Generator(device).manual_seed(0)

    def draw(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=device, dtype=torch.bfloat16)

    # A routed projection has one weight and nothing fused; the others only occur in our own chain.
    chained, x, residual = shape.norm or shape.residual, draw(tokens, shape.inputs), None
    if shape.residual:  # small enough not to drown the product
        residual = draw(tokens, shape.width) * (float(projection.weights[0][:64].float().std()) * shape.inputs**0.5 / 4)
    expected = x.new_empty(tokens, shape.width, dtype=torch.float32)
    reference.project(x, projection, expected, residual)
    copies = rotated(projection, jit.gpu_of(device).l2_bytes)

    def error_of(tactic: Tactic) -> float:
        if isinstance(tactic, Stock):
            out = torch.cat(project(x, projection, tactic, residual=None if residual is None else residual.clone()), dim=1)
        else:  # fresh memory could still hold the previous candidate's answer
            out = x.new_full(expected.shape, torch.nan)
            kernels.project(x, projection, out, residual, tactic=tactic, chained=chained)
        return float((out - expected).norm() / expected.norm().clamp_min(1e-30))

    def time(tactic: Tactic) -> Timing:
        spare = None if residual is None else residual.clone()

        def chain() -> None:
            for copy in copies:
                project(x, copy, tactic, residual=spare, chained=chained)

        return stopwatch.time(chain, per=len(copies))

    stock_error = error_of(tactics[0])
    trials = [Trial(tactics[0], *time(tactics[0]), stock_error if stock_error < 1 else None)]
    for tactic in tactics[1:]:
        try:
            if (error := error_of(tactic)) <= _ERROR_FACTOR * max(stock_error, _ONE_ROUNDING):
                trials.append(Trial(tactic, *time(tactic), error))
            else:
                trials.append(Trial(tactic, rejected=f"its error is {error:.2g}, and stock's {stock_error:.2g}"))
        except KernelError as failure:
            trials.append(Trial(tactic, rejected=first_line(failure)))
    return tuple(trials)
