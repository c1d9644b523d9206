"""`SamplingParams`: how one sequence's tokens are chosen, and when it ends."""

import math
import operator
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from . import limits
from .errors import InputError


@dataclass(frozen=True)
class SamplingParams:
    """The logits get `logit_bias`, then the three penalties, then temperature, top-k, top-p and min-p.

    The repetition penalty counts the prompt, as in transformers. The presence and frequency penalties count
    only generated tokens, as in OpenAI's API. A bias of `-math.inf` bans its token.
    """

    max_new_tokens: int = 256
    temperature: float = 1.0  # 0 is greedy
    _: KW_ONLY
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    stop_token_ids: Collection[int] | None = None  # None is the model's own
    min_new_tokens: int = 0  # the stop tokens are banned until there are so many
    seed: int | None = None  # None draws one from torch's generator
    logprobs: int | None = None  # 0 gives the chosen token's; more gives as many of the likeliest too

    def __post_init__(self) -> None:
        for name, least in (("max_new_tokens", 1), ("min_new_tokens", 0), ("top_k", 0)):
            self._set(name, count := _integer(getattr(self, name), name, least))
            limits.COUNTED.check(count, name)
        for name, most in (("temperature", math.inf), ("top_p", 1), ("min_p", 1)):
            self._set(name, _number(getattr(self, name), name, 0, most))
        for name in ("repetition_penalty", "presence_penalty", "frequency_penalty"):
            self._set(name, _number(getattr(self, name), name))
        if self.repetition_penalty <= 0:
            raise InputError(f"repetition_penalty must be above 0, not {self.repetition_penalty}")
        if self.seed is not None:
            self._set("seed", _integer(self.seed, "seed"))
        if self.logprobs is not None:
            self._set("logprobs", None if self.logprobs is False else _integer(self.logprobs, "logprobs", 0))
            limits.TOP_LOGPROBS.check(self.logprobs or 0, "logprobs")
        if self.stop_token_ids is not None:
            self._set("stop_token_ids", frozenset(_tokens(self.stop_token_ids, "stop_token_ids")))
        if self.logit_bias is not None:
            self._set("logit_bias", _biases(self.logit_bias))

    @property
    def has_penalty(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)

    @property
    def changes_logits(self) -> bool:
        """Whether any single token's logit is changed."""
        return self.has_penalty or bool(self.logit_bias or (self.min_new_tokens and self.stop_token_ids))

    @property
    def is_argmax(self) -> bool:
        """Whether the choice can be fused into the LM head."""
        return not self.temperature and not self.changes_logits and self.logprobs is None

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


def _integer(value: Any, name: str, least: float = -math.inf) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be an integer, not {type(value).__name__}") from None
    if number < least:
        raise InputError(f"{name} must be {least} or more, not {number}")
    return number


def _number(value: Any, name: str, least: float = -math.inf, most: float = math.inf) -> float:
    if not isinstance(value, Real) or not abs(value) <= 3e38:  # type: ignore[operator]
        raise InputError(f"{name} must be a finite number, not {value!r:.40}")
    if not least <= float(value) <= most:
        bounds = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be {bounds}, not {value}")
    return float(value)


def _tokens(tokens: Any, name: str) -> list[int]:
    if not isinstance(tokens, Collection) or isinstance(tokens, str) or not getattr(tokens, "ndim", 1):
        raise InputError(f"{name} must be a collection of token ids, not {type(tokens).__name__}")
    limits.VOCABULARY.check(len(tokens), name)
    return [_integer(token, f"a token of {name}", 0) for token in tokens]


def _biases(given: Any) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise InputError(f"logit_bias must map token ids to numbers, and not be a {type(given).__name__}")
    tokens = _tokens(given, "logit_bias")
    values = [
        each if each == -math.inf else _number(each, "a value of logit_bias") for each in given.values()
    ]
    limits.BIAS_VALUES.check(len(set(values)), "logit_bias")
    return dict(zip(tokens, values, strict=True))
