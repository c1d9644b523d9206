"""The tactics of short prompts, as far as a named or a shipped plan has them.

Nothing is measured, and no plan is taken from the cache: a prompt's bits must not depend on what has run
before.
"""

import contextlib
from collections.abc import Iterator

import torch

from .. import jit
from ..errors import KernelError, first_line, warn
from ..models.model import Model
from ..models.parts import Tactics
from ..operands import Projection
from ..ops.projection import compile_all, prepare
from ..plan import Plan
from ..tactics import Tactic
from .making import distinct, projections_of
from .shipped import passes_check, unchecked_plans
from .store import Store, environment_of

_TOKENS = (16, 32, 64)  # fewer take as long as 16, and each count costs kernels of its own


class PlannedPrompts:
    def __init__(self, model: Model, named: Plan | None) -> None:
        self._device, self._named = model.embedding.device, named
        self._gpu = jit.gpu_of(self._device)
        self._used = distinct(site.projection for layer in model.layers for site in layer.linears())
        if named is None:
            self._plans = unchecked_plans(projections_of(model), _TOKENS, self._gpu)
        else:
            self._plans = {
                n: named for n in _TOKENS if all((each, n) in named._choices for each in self._used)
            }
        self._ready: dict[int, Tactics] = {}

    def compile(self) -> None:
        """Every count, so that no later prompt waits for a compiler."""
        compile_all((use for count in self._plans for use in self._uses(count)), self._gpu)

    def check(self) -> None:
        """Every count of a shipped plan, for the same reason. One that fails keeps the stock GEMMs."""
        store = Store(environment_of(self._device), self._gpu)
        for count, plan in self._plans.items() if self._named is None else ():
            with self._or_stock(count):
                if not passes_check(plan, self._used, count, store):
                    self._ready[count] = {}

    def __call__(self, tokens: int) -> tuple[int, Tactics] | None:
        if (count := min((each for each in self._plans if each >= tokens), default=None)) is None:
            return None
        if count not in self._ready:
            with self._or_stock(count):
                for use in (uses := self._uses(count)):
                    prepare(*use)
                self._ready[count] = {projection.shape: tactic for projection, _, tactic in uses}
        return (count, self._ready[count]) if self._ready[count] else None

    @contextlib.contextmanager
    def _or_stock(self, count: int) -> Iterator[None]:
        try:
            yield
        except (KernelError, torch.OutOfMemoryError) as error:
            self._ready[count] = {}
            warn(f"prompts of up to {count} tokens keep the stock GEMMs: {first_line(error)}")

    def _uses(self, count: int) -> list[tuple[Projection, int, Tactic]]:
        choices = self._plans[count]._choices
        return [(projection, count, choices[shape, count].tactic) for shape, projection in self._used.items()]
