"""`make_plan`: a model's tactics, and those of its drafter with the times of its rounds."""

from collections.abc import Callable, Iterable

from torch import nn

from ..engine.model_runner import ModelRunner
from ..engine.round_runner import Pace, RoundRunner
from ..errors import UnsupportedError
from ..models.families import unwrapped
from ..plan import Plan
from ..planner.making import DEFAULT_TOKENS, plan_model
from ..planner.step_planning import StepPlanning
from ..tools.drafters import DraftOption, check_drafter, check_option, source_of


def make_plan(
    model: nn.Module,
    tokens: Iterable[int] = DEFAULT_TOKENS,
    step: Callable[[int], object] | None = None,
    *,
    draft: DraftOption = "auto",
    pack_weights: bool = False,
) -> Plan:
    """Measures the tactics for a model's linear layers at each token count, for `accelerate`, `Decoder` and
    `route`.

    The choices are confirmed on our own step for a known family, and on `step(count)` if one is given. That
    function is run and captured many times, so it must work on scratch state. With neither, the plan is
    unconfirmed.

    With `draft` and `pack_weights`, it also serves a model that is accelerated with those options.
    """
    check_option(draft)
    plan = plan_model(model, tokens, step, pack_weights=pack_weights)
    if (source := source_of(draft, inner := unwrapped(model))) is None:
        return plan
    planning, measured = StepPlanning(plan), list[Plan]()
    planning.measured = measured
    try:
        runner = ModelRunner(inner, planning, pack_weights=bool(pack_weights), drafts=source)
    except UnsupportedError:
        check_drafter(draft, None)
        return plan
    check_drafter(draft, runner)
    if runner.drafter is None:
        return plan
    with runner.session(check=False):
        rounds = RoundRunner(runner)
        for count in plan.tokens:
            runner.tactics.for_batch(count)
            rounds.prepare(count, Pace.QUEUED, runner.drafter.usual)
        rounds.prepare(1, Pace.AWAITED, runner.drafter.usual)
    return plan._with(measured)
