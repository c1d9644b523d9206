"""Finds the plan for an entry point: the one given, the one in SPECIALIZED_DECODE_PLAN, or one measured on demand."""

import os
from collections.abc import Sequence

import torch

from .. import jit
from ..errors import InputError, PlanError, warn
from ..models.model import Model, Tactics
from ..ops.projection import compile_all, prepare
from ..plan import Plan
from ..planner.making import DEFAULT_TOKENS, Planner, distinct
from ..planner.store import check_covers, environment_of
from ..tactics import Wide

PlanArgument = Plan | str | os.PathLike[str] | None


def named_plan(plan: PlanArgument) -> Plan | None:
    if plan is None:
        plan = os.environ.get("SPECIALIZED_DECODE_PLAN") or None
    if plan is None or isinstance(plan, Plan):
        return plan
    if isinstance(plan, str | os.PathLike):
        return Plan.load(plan)
    raise InputError(f"plan must be a Plan or the path of one, not {type(plan).__name__}")


def is_current(plan: Plan, device: torch.device, *, strict: bool = False) -> bool:
    """A plan from another GPU or other versions still names the token counts, but its tactics are measured again."""
    differences = plan._environment.differences(environment_of(device))
    if any(isinstance(choice.tactic, Wide) for choice in plan._choices.values()) and (fault := jit.cutlass_fault()):
        differences.append(f"its wide tactic cannot run here: {fault}")
    if differences:
        message = f"the plan was measured elsewhere ({'; '.join(differences)})"
        if strict:
            raise PlanError(message)
        warn(f"{message}, so its token counts are planned again")
    return not differences


class NoPlanning:
    """Every step keeps the stock GEMMs."""

    def counts(self, model: Model) -> Sequence[int]:
        return ()

    def tactics(self, model: Model, tokens: int) -> Tactics:
        return {}


class OwnStepPlanning:
    """The tactics for our own step."""

    def __init__(self, plan: PlanArgument, *, strict: bool = False) -> None:
        self._plan, self._strict, self._usable = named_plan(plan), strict, False

    def counts(self, model: Model) -> Sequence[int]:
        if self._plan is None:
            return DEFAULT_TOKENS
        device = model.embedding.device
        self._usable = is_current(self._plan, device, strict=self._strict)
        shapes = dict.fromkeys(site.projection.shape for site in model.sites())
        for tokens in self._plan.tokens if self._usable else ():
            check_covers(self._plan, shapes, tokens, jit.gpu_of(device))
        return self._plan.tokens

    def tactics(self, model: Model, tokens: int) -> Tactics:
        device, projections = model.embedding.device, distinct(site.projection for site in model.sites())
        try:
            plan = self._plan if self._plan and self._usable else Planner(device).for_own_step(model, tokens, take_shipped=True)
        except torch.OutOfMemoryError:
            if self._strict:
                raise
            warn(f"steps of {tokens} tokens keep the stock GEMMs: there is no memory to plan them; a saved plan needs none")
            return {}
        uses = [(projection, tokens, plan._choices[shape, tokens].tactic) for shape, projection in projections.items()]
        compile_all(uses, jit.gpu_of(device))
        for use in uses:
            prepare(*use)
        return {projection.shape: tactic for projection, _, tactic in uses}
