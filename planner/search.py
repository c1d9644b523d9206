"""Checks and times the candidates of single projections."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from .. import jit
from ..engine.graphs import free_dropped_pools
from ..errors import KernelError, first_line, unsupported_reason
from ..kernels import projection as kernels
from ..matrices import rows_of, values_of
from ..operands import Projection
from ..ops.projection import compile_all, project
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
    return sorted(
        (trial for trial in trials if trial.us is not None and trial.spread_us is not None), key=timing_of
    )


def winner(trials: Sequence[Trial]) -> Tactic:
    """Stock, the first trial, keeps its place unless it is clearly beaten."""
    best = ranked(trials)[0]
    return best.tactic if timing_of(best).beats(timing_of(trials[0]), _MARGIN) else Stock()


def recall(shapes: Iterable[Shape], tokens: int, store: Store, *, apart: bool = False) -> dict[Shape, Choice]:
    """The choices that have been measured before, among the same candidates."""
    found = {}
    for shape in shapes:
        if (stored := store.get((shape, tokens, apart), [shape], tokens)) is not None:
            choice = stored._choices[shape, tokens]
            if [trial.tactic for trial in choice.trials] == candidates(shape, tokens, store.gpu):
                found[shape] = choice
    return found


def compile_candidates(projections: Iterable[Projection], counts: Iterable[int], gpu: jit.Gpu) -> None:
    by_shape = {projection.shape: projection.without_terms() for projection in projections}
    compile_all(
        ((by_shape[s], n, tactic) for n in counts for s in by_shape for tactic in candidates(s, n, gpu)), gpu
    )


def search(
    projections: Sequence[Projection],
    tokens: int,
    store: Store,
    stopwatch: Stopwatch,
    advance: Callable[[], None],
    *,
    apart: bool = False,
) -> dict[Shape, Choice]:
    """Measures a choice for each projection, and stores it."""
    compile_candidates(projections, [tokens], store.gpu)
    choices = {}
    for projection in projections:
        shape = projection.shape
        trials = Subject(projection, tokens).try_all(
            candidates(shape, tokens, store.gpu), stopwatch, apart=apart
        )
        choices[shape] = Choice(shape, tokens, winner(trials), trials)
        if not stopwatch.disturbed:
            store.put((shape, tokens, apart), Plan(store.environment, [choices[shape]]))
        free_dropped_pools()  # the next projection's copies would not fit this one's blocks
        advance()
    return choices


class Subject:
    """A projection with seeded inputs, and the reference's answer to them."""

    def __init__(self, projection: Projection, tokens: int) -> None:
        shape, weight = projection.shape, projection.weights[0]
        generator = torch.Generator(weight.device).manual_seed(0)

        def draw(width: int) -> Tensor:
            return torch.randn(tokens, width, generator=generator, device=weight.device, dtype=weight.dtype)

        self.projection, self.x, self._residual = projection, draw(shape.inputs), None
        if shape.residual:  # small enough not to drown the product
            size = float(values_of(rows_of(weight, 0, 64)).float().std())
            self._residual = draw(shape.width) * (size * shape.inputs**0.5 / 4)
        # A routed projection has one weight and nothing fused; the others only occur in our own chain.
        self._chained = shape.norm or shape.residual
        self._expected = self.x.new_empty(tokens, shape.width, dtype=torch.float32)
        reference.project(self.x, projection, self._expected, self._residual)
        self._stock_error = self.error(
            torch.cat(project(self.x, projection, Stock(), residual=self._spare_residual()), dim=1)
        )

    def error(self, out: Tensor) -> float:
        return float((out - self._expected).norm() / self._expected.norm().clamp_min(1e-30))

    def try_all(
        self, tactics: Sequence[Tactic], stopwatch: Stopwatch, *, apart: bool = False
    ) -> tuple[Trial, ...]:
        """With `apart`, a small kernel without PDL comes before each launch, as in an engine's graph, and
        counts in its time.
        """
        copies = rotated(self.projection, jit.gpu_of(self.x.device).l2_bytes)

        def time(tactic: Tactic) -> Timing:
            residual = self._spare_residual()

            def chain() -> None:
                for copy in copies:
                    if apart:
                        self.x.mul_(1)
                    project(self.x, copy, tactic, residual=residual, chained=self._chained)

            return stopwatch.time(chain, per=len(copies))

        trials = [self.check(tactic) for tactic in tactics]
        return tuple(
            trial if trial.rejected else Trial(trial.tactic, *time(trial.tactic), trial.error)
            for trial in trials
        )

    def check(self, tactic: Tactic) -> Trial:
        """Without a time. Stock's error sets the bound for the others."""
        if tactic == Stock():
            return Trial(tactic, error=self._stock_error if self._stock_error < 1 else None)
        shape, gpu = self.projection.shape, jit.gpu_of(self.x.device)
        if reason := unsupported_reason(tactic.check, shape, len(self.x), gpu):
            return Trial(tactic, rejected=reason)
        out = self.x.new_full(
            self._expected.shape, torch.nan
        )  # fresh memory could hold the previous candidate's answer
        try:
            kernels.project(
                self.x, self.projection, out, self._residual, tactic=tactic, chained=self._chained
            )
        except KernelError as failure:
            return Trial(tactic, rejected=first_line(failure))
        if (error := self.error(out)) <= _ERROR_FACTOR * max(self._stock_error, _ONE_ROUNDING):
            return Trial(tactic, error=error)
        return Trial(tactic, rejected=f"its error is {error:.2g}, and stock's {self._stock_error:.2g}")

    def _spare_residual(self) -> Tensor | None:
        return None if self._residual is None else self._residual.clone()
