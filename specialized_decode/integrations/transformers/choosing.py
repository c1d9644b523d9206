"""Reads transformers' logits processors and stopping criteria as parameters of the sampling kernel."""

import contextlib
import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import transformers

from ...errors import InputError, UnsupportedError
from ...sampling_params import SamplingParams
from .generation_code import is_transformers_own
from .penalties import GeneratedTokenPenalty

# In the order in which the kernel applies them, each with its attribute, which `SamplingParams` has too.
_FILTERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}
_ORDER = ("SequenceBiasLogitsProcessor", "RepetitionPenaltyLogitsProcessor", GeneratedTokenPenalty.__name__)
_DEFAULTS = {"filter_value": -math.inf, "min_tokens_to_keep": 1}


@dataclass(frozen=True)
class Choosing:
    """How the work of a call's processors and criteria is divided."""

    params: SamplingParams
    processors: list[Any] | None = None  # that must run in Python, before the kernel; None if none must
    reason: str | None = None  # why some must
    criteria: list[Any] = field(default_factory=list)  # that `params` does not stand for
    ignored: list[int] | None = None  # each row's first tokens, which the repetition penalty passes over


def _is(value: object, name: str) -> bool:
    return type(value) is getattr(transformers, name, None)


def _whole(length: Any) -> int:
    """transformers only compares lengths, so it takes a float, a tensor or infinity."""
    return math.ceil(min(float(length), 2**53))


def _is_followed(criterion: Any) -> bool:
    is_known = _is(criterion, "MaxLengthCriteria") or _is(criterion, "EosTokenCriteria")
    return is_known and is_transformers_own(criterion)


def choosing_of(
    processors: Any, criteria: Any, do_sample: bool, size: torch.Size, vocabulary: int, in_python: str | None
) -> Choosing:
    """For ids of that size.

    `in_python` is a reason why every processor must run in Python, if there is one.
    """
    count = min(max(1, max_length(criteria) - size[1]), 2**31 - 1)
    params_with = partial(SamplingParams, count, float(do_sample))
    if patched := [type(each).__name__ for each in (processors, criteria) if not is_transformers_own(each)]:
        return Choosing(params_with(stop_token_ids=()), processors, patched[0], [criteria])
    followed = [*filter(_is_followed, criteria)]
    others = [each for each in criteria if not any(each is other for other in followed)]
    if any(_is(each, "MaxLengthCriteria") or _is(each, "EosTokenCriteria") for each in others):
        return Choosing(params_with(stop_token_ids=()), processors, "a patched criterion", [criteria])
    stops = stop_tokens(followed)
    params = params_with(stop_token_ids=[each for each in stops if each >= 0])
    if in_python:
        return Choosing(params, processors, in_python, others)
    first, params = _with_filters(processors, params)
    try:
        reader = _Reader(size, vocabulary, stops)
        for each in first:
            reader.read(each)
        return Choosing(replace(params, **reader.fields), criteria=others, ignored=reader.ignored)
    except (InputError, UnsupportedError) as error:
        return Choosing(params, type(processors)(first), str(error), others)


def _with_filters(processors: list[Any], params: SamplingParams) -> tuple[list[Any], SamplingParams]:
    """Takes the filters that the kernel knows off the end of the list."""
    first = [*processors]
    for name, option in reversed(_FILTERS.items()) if params.temperature else ():
        if not first or not _is(last := first[-1], name):
            continue
        is_usual = all(getattr(last, each, usual) == usual for each, usual in _DEFAULTS.items())
        if is_usual and is_transformers_own(last):
            with contextlib.suppress(InputError):
                params = replace(params, **{option: min(getattr(last, option), 2**31 - 1)})
                first.pop()
    return first, params


class _Reader:
    """Raises `UnsupportedError` with the name of a processor that the kernel cannot stand in for."""

    def __init__(self, size: torch.Size, vocabulary: int, stops: set[int]) -> None:
        self._size, self._vocabulary, self._stops, self._order = size, vocabulary, stops, iter(_ORDER)
        self._bias: dict[int, float] = {}
        self.fields: dict[str, Any] = {"logit_bias": self._bias}
        self.ignored: list[int] | None = None

    def read(self, processor: Any) -> None:
        name = type(processor).__name__
        is_ours = type(processor) is GeneratedTokenPenalty
        is_known = is_ours or (_is(processor, name) and is_transformers_own(processor))
        if not is_known or (name in _ORDER and name not in self._order) or not self._take(name, processor):
            raise UnsupportedError(name)

    def _take(self, name: str, processor: Any) -> bool:
        match name:
            case "SequenceBiasLogitsProcessor" | "NoBadWordsLogitsProcessor":
                biases = processor.sequence_bias
                if not all(len(each) == 1 and each[0] < self._vocabulary for each in biases):
                    return False
                for (token,), value in biases.items():
                    self._bias[token] = self._bias.get(token, 0) + float(value)
            case "SuppressTokensLogitsProcessor":
                tokens = processor.suppress_tokens.view(-1).tolist()
                self._bias.update(dict.fromkeys((each for each in tokens if each >= 0), -math.inf))
            case "RepetitionPenaltyLogitsProcessor":
                self.fields["repetition_penalty"] = processor.penalty
                if (lengths := getattr(processor, "prompt_ignore_length", None)) is not None:
                    self.ignored = torch.as_tensor(lengths).expand(self._size[0]).tolist()
                    return max(self.ignored) <= self._size[1]
            case "GeneratedTokenPenalty":
                self.fields |= {
                    "presence_penalty": processor.presence,
                    "frequency_penalty": processor.frequency,
                }
            case "MinLengthLogitsProcessor" | "MinNewTokensLengthLogitsProcessor":
                least = getattr(processor, "min_length", None)
                least = processor.prompt_length_to_skip + processor.min_new_tokens if least is None else least
                self.fields["min_new_tokens"] = max(
                    self.fields.get("min_new_tokens", 0), _whole(least) - self._size[1]
                )
                return set(processor.eos_token_id.view(-1).tolist()) == self._stops
            case _:
                return False
        return True


def keep_rows_apart(processors: list[Any]) -> bool:
    """transformers' own do. A caller's may mix rows, as guidance does."""
    return all(map(is_transformers_own, [processors, *processors]))


def stop_tokens(criteria: Any) -> set[int]:
    ends = (each.eos_token_id for each in criteria if _is(each, "EosTokenCriteria"))
    return {token for each in ends for token in each.view(-1).tolist()}


def max_length(criteria: list[Any]) -> int:
    return min(_whole(each.max_length) for each in criteria if _is(each, "MaxLengthCriteria"))
