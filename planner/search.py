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
        trials = Subject(projection, tokens).try_all(tactics[shape], stopwatch)
        choices[shape] = Choice(shape, tokens, winner(trials), trials)
        if not stopwatch.disturbed:
            store.put((shape, tokens), Plan(store.environment, [choices[shape]]))
        advance()
    return choices


class Subject:
    """A projection with seeded inputs, and the reference's answer to them."""

    def __init__(self, projection: Projection, tokens: int) -> None:
        shape, weight = projection.shape, projection.weights[0]
        generator = torch.Generator(weight.device).manual_seed(0)

        def draw(width: int) -> Tensor:
            return torch.randn(tokens, width, generator=generator, device=weight.device, dtype=torch.bfloat16)

        self.projection, self.x, self._residual = projection, draw(shape.inputs), None
        if shape.residual:  # small enough not to drown the product
            self._residual = draw(shape.width) * (float(weight[:64].float().std()) * shape.inputs**0.5 / 4)
        # A routed projection has one weight and nothing fused; the others only occur in our own chain.
        self._chained = shape.norm or shape.residual
        self._expected = self.x.new_empty(tokens, shape.width, dtype=torch.float32)
        reference.project(self.x, projection, self._expected, self._residual)

    def error(self, out: Tensor) -> float:
        return float((out - self._expected).norm() / self._expected.norm().clamp_min(1e-30))

    def try_all(self, tactics: Sequence[Tactic], stopwatch: Stopwatch) -> tuple[Trial, ...]:
        """`tactics` starts with stock, whose error sets the bound for the others."""
        copies = rotated(self.projection, jit.gpu_of(self.x.device).l2_bytes)

        def time(tactic: Tactic) -> Timing:
            residual = self._spare_residual()

            def chain() -> None:
                for copy in copies:
                    project(self.x, copy, tactic, residual=residual, chained=self._chained)

            return stopwatch.time(chain, per=len(copies))

        stock_error = self.error(torch.cat(project(self.x, self.projection, Stock(), residual=self._spare_residual()), dim=1))
        trials = [Trial(Stock(), *time(Stock()), stock_error if stock_error < 1 else None)]
        for tactic in tactics[1:]:
            out = self.x.new_full(self._expected.shape, torch.nan)  # fresh memory could hold the previous candidate's answer
            try:
                kernels.project(self.x, self.projection, out, self._residual, tactic=tactic, chained=self._chained)
                if (error := self.error(out)) <= _ERROR_FACTOR * max(stock_error, _ONE_ROUNDING):
                    trials.append(Trial(tactic, *time(tactic), error))
                else:
                    trials.append(Trial(tactic, rejected=f"its error is {error:.2g}, and stock's {stock_error:.2g}"))
            except KernelError as failure:
                trials.append(Trial(tactic, rejected=first_line(failure)))
        return tuple(trials)

    def _spare_residual(self) -> Tensor | None:
        return None if self._residual is None else self._residual.clone()
