"""Finds the plan for an entry point: the one given, the one in SPECIALIZED_DECODE_PLAN, or one measured on
demand.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import nn

from .. import jit
from ..engine.graphs import free_dropped_pools
from ..engine.routing import projection_of
from ..engine.tactic_table import ScratchRuns
from ..errors import InputError, PlanError, warn
from ..models.model import Model
from ..models.parts import Tactics
from ..operands import Projection
from ..ops.projection import compile_all, prepare
from ..plan import Plan, RoundTime
from ..tactics import Shape
from .making import DEFAULT_TOKENS, Planner, distinct, projections_of
from .prompts import PlannedPrompts
from .store import check_covers, environment_of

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
    """A plan from another GPU or other versions still names the token counts, but its tactics are measured
    again.
    """
    differences = plan._differences(environment_of(device))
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

    def for_prompts(self, model: Model) -> None:
        return None

    def alone(self, projections: Iterable[Projection], tokens: int) -> Tactics:
        return {}

    def round_times(
        self, subject: object, sequences: int, depths: Sequence[int], runs: ScratchRuns, device: torch.device
    ) -> Sequence[RoundTime]:
        return ()


class StepPlanning:
    """The tactics for the steps that we capture."""

    measured: list[Plan] | None = None  # collects what the given plan lacked, if it is set

    def __init__(self, plan: PlanArgument, *, strict: bool = False, from_environment: bool = True) -> None:
        self._plan, self._strict, self._usable = named_plan(plan) if from_environment else None, strict, False

    def accept_plan(self, device: torch.device) -> None:
        """Takes the plan that was named into use, if it was made for this GPU and these versions."""
        self._usable = self._plan is not None and is_current(self._plan, device, strict=self._strict)

    def counts(self, model: Model) -> Sequence[int]:
        if self._plan is None:
            return DEFAULT_TOKENS
        self.accept_plan(device := model.embedding.device)
        # The plan may be older than an adapter or a hook. What it lacks for those is measured when it is
        # needed.
        for tokens in self._plan.tokens if self._usable and not model.calls else ():
            check_covers(self._plan, projections_of(model), tokens, jit.gpu_of(device))
        return self._plan.tokens

    def tactics(self, model: Model, tokens: int) -> Tactics:
        device = model.embedding.device
        return self._prepared(
            projections_of(model),
            tokens,
            lambda: Planner(device).for_own_step(model, tokens, take_shipped=True),
        )

    def for_prompts(self, model: Model) -> PlannedPrompts | None:
        return PlannedPrompts(model, self._plan) if self._plan is None or self._usable else None

    def alone(self, projections: Iterable[Projection], tokens: int) -> Tactics:
        def measure() -> Plan:
            planner = Planner(next(iter(own.values())).weights[0].device)
            return Plan(planner.store.environment, planner.choose(own.values(), tokens).values())

        return self._prepared(own := distinct(projections), tokens, measure)

    def round_times(
        self, subject: object, sequences: int, depths: Sequence[int], runs: ScratchRuns, device: torch.device
    ) -> Sequence[RoundTime]:
        digest = hashlib.sha256(repr(subject).encode()).hexdigest()[:16]

        def found_in(plan: Plan) -> list[RoundTime]:
            own = (each for each in plan._rounds if (each.subject, each.sequences) == (digest, sequences))
            return [
                *{
                    each.drafts: each for each in own if each.drafts in depths and each.us and each.plain_us
                }.values()
            ]

        if self._plan and self._usable and len(saved := found_in(self._plan)) == len(depths):
            return saved
        return found_in(self._measured(lambda: Planner(device).for_rounds(digest, sequences, depths, runs)))

    def _measured(self, measure: Callable[[], Plan]) -> Plan:
        plan = measure()
        free_dropped_pools()  # or the prefill's memory would come on top of planning's
        if self.measured is not None:
            self.measured.append(plan)
        return plan

    def routed_tactics(
        self, modules: list[nn.Module], tokens: int, step: Callable[[int], object], key: object
    ) -> Tactics:
        """For a host's own `step`, which `key` tells from others.

        A count beyond the plan keeps the stock GEMMs.
        """
        if not modules or tokens > max(self._plan.tokens if self._plan else DEFAULT_TOKENS, default=0):
            return {}
        projections = distinct(map(projection_of, modules))
        self.accept_plan(device := projection_of(modules[0]).weights[0].device)
        return self._prepared(
            projections, tokens, lambda: Planner(device).for_host_step(modules, tokens, step, key)
        )

    def _prepared(
        self, projections: Mapping[Shape, Projection], tokens: int, measure: Callable[[], Plan]
    ) -> Tactics:
        if not projections:
            return {}
        gpu, plan = jit.gpu_of(next(iter(projections.values())).weights[0].device), self._plan
        try:
            if (
                plan is None
                or not self._usable
                or any((shape, tokens) not in plan._choices for shape in projections)
            ):
                plan = self._measured(measure)
        except torch.OutOfMemoryError:
            if self._strict:
                raise
            warn(
                f"steps of {tokens} tokens keep the stock GEMMs: there is no memory to plan them; a "
                "saved plan needs none"
            )
            return {}
        check_covers(plan, projections, tokens, gpu)
        uses = [
            (projection, tokens, plan._choices[shape, tokens].tactic)
            for shape, projection in projections.items()
        ]
        compile_all(uses, gpu)
        for use in uses:
            prepare(*use)
        return {projection.shape: tactic for projection, _, tactic in uses}
