"""Loads what the commands that generate need."""

from pathlib import Path
from typing import Any, NamedTuple


class Loaded(NamedTuple):
    host: Any
    tokenizer: Any  # None if there is none
    plan: Any
    draft: Any  # the option of `accelerate`


def load_for_text(
    model: str,
    drafter: str | None,
    draft_tokens: int | None,
    plan: Path | None,
    random_weights: bool,
    remote_code: bool,
) -> Loaded:
    """The plan and the drafter are checked before the weights are read."""
    from ..planner.step_planning import named_plan
    from ..tools import loading
    from ..tools.draft_choice import choose_draft

    given, choice = named_plan(plan), None
    if drafter and (drafter != "auto" or draft_tokens):
        config = loading.load_config(model, trust_remote_code=remote_code)
        choice = choose_draft(drafter, draft_tokens, config, random_weights=random_weights)
    host = loading.load_model(
        model, loading.default_device(), random_weights=random_weights, trust_remote_code=remote_code
    )
    tokenizer = loading.load_tokenizer(model, trust_remote_code=remote_code)
    unnamed = None if random_weights else drafter  # a checkpoint's head is of no use to random weights
    return Loaded(host, tokenizer, given, choice.option(host) if choice else unnamed)
