"""Reads transformers' logits processors and stopping criteria as a rule that the sampling
kernel can follow.
"""

import math
from typing import Any

import torch
import transformers

from ...engine.generating import Rule
from ...operands import Settings
from .generation_code import is_transformers_own

# In the order in which the kernel applies them, each with the field of `Settings` that it sets.
_FOLLOWED = {
    "RepetitionPenaltyLogitsProcessor": "penalty",
    "MinLengthLogitsProcessor": None,
    "MinNewTokensLengthLogitsProcessor": None,
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}
_DEFAULTS = {"filter_value": -math.inf, "min_tokens_to_keep": 1}


def _is(value: object, name: str) -> bool:
    return type(value) is getattr(transformers, name, None)


def _whole(length: Any) -> int:
    """transformers only compares lengths, so it takes a float, a tensor or infinity."""
    return math.ceil(min(float(length), 2**53))


def rule_of(processors: list[Any], criteria: list[Any], do_sample: bool, size: torch.Size) -> Rule | str:
    """For ids of that size. Or else the name of the first thing that only the host can run."""
    if patched := [type(each).__name__ for each in (processors, criteria) if not is_transformers_own(each)]:
        return patched[0]
    for each in criteria:
        if not (_is(each, "MaxLengthCriteria") or _is(each, "EosTokenCriteria")) or not is_transformers_own(
            each
        ):
            return type(each).__name__
    fields, banned, until, remaining = dict[str, float](), set[int](), 0, iter(_FOLLOWED)
    ignored = [0] * size[0]
    for each in processors:
        name = next((name for name in remaining if _is(each, name)), None)
        unusual = any(getattr(each, option, usual) != usual for option, usual in _DEFAULTS.items())
        if (lengths := getattr(each, "prompt_ignore_length", None)) is not None:
            ignored = torch.as_tensor(lengths).expand(size[0]).tolist()
        if name is None or unusual or not is_transformers_own(each) or max(ignored) > size[1]:
            return type(each).__name__
        if field := _FOLLOWED[name]:
            fields[field] = float(getattr(each, field))
            continue
        if until and banned != set(each.eos_token_id.view(-1).tolist()):
            return name
        banned = set(each.eos_token_id.view(-1).tolist())
        least = (
            each.min_length
            if hasattr(each, "min_length")
            else each.prompt_length_to_skip + each.min_new_tokens
        )
        until = max(until, _whole(least))
    return Rule(
        Settings(**fields) if do_sample else Settings(0, penalty=fields.get("penalty", 1)),
        ignored,
        banned,
        until,
    )


def keep_rows_apart(processors: list[Any]) -> bool:
    """transformers' own do. A caller's may mix rows, as guidance does."""
    return all(map(is_transformers_own, [processors, *processors]))


def stop_tokens(criteria: list[Any]) -> set[int]:
    return {
        token
        for each in criteria
        if _is(each, "EosTokenCriteria")
        for token in each.eos_token_id.view(-1).tolist()
    }


def max_length(criteria: list[Any]) -> int:
    return min(_whole(each.max_length) for each in criteria if _is(each, "MaxLengthCriteria"))
