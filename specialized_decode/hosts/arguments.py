"""Checks the token ids and slots that users pass."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..errors import InputError

Integers = Sequence[int] | Tensor


def as_list(values: Any, name: str) -> list[Any]:
    if isinstance(values, str | bytes):
        raise InputError(f"{name} must hold integers, not text")
    try:
        return list(values.tolist() if hasattr(values, "tolist") else values)
    except TypeError:
        raise InputError(f"{name} must be a sequence, not {type(values).__name__}") from None


def integers(values: Any, name: str) -> list[int]:
    try:
        return [*map(operator.index, as_list(values, name))]
    except TypeError as error:
        raise InputError(f"{name} must be a flat sequence of integers ({error})") from None


def checked_tokens(values: Any, name: str, vocabulary: int) -> list[int]:
    tokens = integers(values, name)
    if tokens and not (min(tokens) >= 0 and max(tokens) < vocabulary):
        bad = next(token for token in tokens if not 0 <= token < vocabulary)
        raise InputError(f"{name} holds the token {bad}, outside the vocabulary of {vocabulary}")
    return tokens


def checked_token_lists(values: Any, name: str, vocabulary: int, *, may_be_empty: bool = False) -> list[list[int]]:
    lists = [checked_tokens(each, f"{name}[{index}]", vocabulary) for index, each in enumerate(as_list(values, name))]
    if not may_be_empty and [] in lists:
        raise InputError(f"{name}[{lists.index([])}] is empty")
    return lists
