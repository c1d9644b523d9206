"""The tactics of short prompts, as far as a named or a shipped plan has them.

Nothing is measured, and no plan is taken from the cache: a prompt's bits must not depend on what has run
before.
"""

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

    def __call__(self, tokens: int) -> tuple[int, Tactics] | None:
        if (count := min((each for each in self._plans if each >= tokens), default=None)) is None:
            return None
        if count not in self._ready:
            self._ready[count] = self._loaded(count)
        return (count, self._ready[count]) if self._ready[count] else None

    def _loaded(self, count: int) -> Tactics:
        plan, uses = self._plans[count], self._uses(count)
        try:
            store = Store(environment_of(self._device), self._gpu)
            if plan is self._named or passes_check(plan, self._used, count, store):
                for use in uses:
                    prepare(*use)
                return {projection.shape: tactic for projection, _, tactic in uses}
        except (KernelError, torch.OutOfMemoryError) as error:
            warn(f"prompts of up to {count} tokens keep the stock GEMMs: {first_line(error)}")
        return {}

    def _uses(self, count: int) -> list[tuple[Projection, int, Tactic]]:
        choices = self._plans[count]._choices
        return [(projection, count, choices[shape, count].tactic) for shape, projection in self._used.items()]
