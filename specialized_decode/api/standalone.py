"""The model runner of a `Decoder` or a `Scheduler`, which has no stock path to fall back on."""

from typing import Any

from torch import nn

from .. import limits
from ..engine.model_runner import ModelRunner
from ..engine.reasons import ON_CPU, called_message
from ..errors import InputError, warn
from ..integrations.transformers.generate import generate_of
from ..models.families import unwrapped
from ..models.proof.judge import check_torch_modes
from ..models.proof.outer import check_outer
from ..planner.step_planning import PlanArgument, StepPlanning
from ..tools.drafters import DraftOption, check_drafter, source_of


def standalone_runner(
    model: Any,
    plan: PlanArgument,
    max_sequences: int | None,
    max_tokens: int | None,
    pack_weights: bool,
    pure: bool,
    draft: DraftOption = None,
) -> ModelRunner:
    if not isinstance(inner := unwrapped(model), nn.Module):
        raise InputError(f"model must be a transformers model, not {type(inner).__name__}")
    for name, size in (("max_sequences", max_sequences), ("max_tokens", max_tokens)):
        if size is not None and (not isinstance(size, int) or size < 1):
            raise InputError(f"{name} must be a positive integer or None, not {size!r}")
    check_outer(model)
    limits.SEQUENCES.check(max_sequences or 0, "max_sequences")
    limits.TOTAL_TOKENS.check(max_tokens or 0, "max_tokens")
    generate = generate_of(inner) if draft == "auto" else None
    drafts = generate.options.drafts if generate else source_of(draft, inner)
    options = {"pack_weights": bool(pack_weights), "pure": bool(pure)}
    runner = ModelRunner(inner, StepPlanning(plan), max_sequences, max_tokens, drafts=drafts, **options)
    check_drafter(draft, runner)
    if damage := runner.drafter_damage():
        warn(damage)
    if not runner.on_gpu:
        warn(ON_CPU)
    if runner.model.calls:
        warn(called_message(runner.model.calls))
    return runner


def check_callable(model: Any) -> None:
    """Raises `UnsupportedError` if this thread's modes, or what is around the model, would be passed over."""
    check_torch_modes()
    check_outer(model)
