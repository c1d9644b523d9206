"""What `--draft` and `--draft-tokens` ask for, checked from configs before any weights are loaded."""

import os
from dataclasses import dataclass
from typing import Any

from ..checkpoints.dflash import DFlashConfig
from ..cost.drafters import check_has_mtp
from ..cost.fields import checked_count
from ..engine.model_runner import ModelRunner
from ..errors import InputError
from ..operands import MAX_WIDTH
from ..plan import Plan
from ..planner.step_planning import StepPlanning
from .drafters import HEAD_OPTIONS, Source, check_drafter, check_option, dflash_config, naming, source_of
from .random_drafters import RandomDFlash, RandomMtp

_MTP_DEPTH = 3


@dataclass(frozen=True)
class DraftChoice:
    name: str  # "mtp", or a DFlash drafter's
    dflash: Any  # the config of that
    depth: int
    random_weights: bool = False
    weight_format: str | None = None  # of the model's random weights

    def option(self, host: Any) -> str | Source[Any]:
        """For `accelerate`."""
        if not self.random_weights:
            return self.name
        return (
            RandomMtp(host.config, self.weight_format) if self.dflash is None else RandomDFlash(self.dflash)
        )

    def runner(
        self, host: Any, plan: Plan | None, batch: int, length: int, pack_weights: bool
    ) -> ModelRunner:
        """With room for `batch` sequences of `length` tokens. Raises if the drafter cannot run."""
        source = source_of(self.option(host), host)
        runner = ModelRunner(
            host, StepPlanning(plan), batch, batch * length, pack_weights=pack_weights, drafts=source
        )
        check_drafter(self.name, runner)
        return runner


def choose_draft(
    draft: str | os.PathLike[str],
    depth: int | None,
    config: Any,
    *,
    random_weights: bool = False,
    weight_format: str | None = None,
) -> DraftChoice:
    """For a caller that needs a drafter, so "auto" is "mtp". `config` is the model's.

    Without a `depth`, an MTP head makes 3 drafts, and DFlash its whole block.
    """
    check_option(draft)
    if draft in HEAD_OPTIONS:
        check_has_mtp(config.get_text_config(decoder=True).model_type)
        name, own, most, usual = "mtp", None, MAX_WIDTH - 1, _MTP_DEPTH
    else:
        with naming(name := os.fsdecode(draft)):
            own = dflash_config(name)
        most = usual = min(DFlashConfig(own).block, MAX_WIDTH) - 1
    depth = usual if depth is None else checked_count(depth, "draft_tokens", most=MAX_WIDTH - 1)
    if depth > most:
        raise InputError(f"{name} drafts at most {most} tokens a round, not {depth}")
    return DraftChoice(name, own, depth, random_weights, weight_format)
