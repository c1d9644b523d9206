"""Checks the token ids and slots that users pass. Each is measured before it is copied."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from .. import limits
from ..errors import InputError
from ..limits import Limit
from .padding import Row, split_mask, without_padding

Integers = Sequence[int] | Tensor
Encoded = Mapping[str, Any]  # a tokenizer's output: input_ids, and perhaps attention_mask


def _sized(values: Any, name: str, limit: Limit) -> Any:
    """`values` if they have a length within the limit. An iterator, which may never end, is read up to it."""
    if isinstance(values, str | bytes):
        raise InputError(f"{name} must hold integers, not text")
    try:
        if not hasattr(values, "__len__"):
            values = list(itertools.islice(values, limit.most + 1))
        count = len(values)
    except TypeError:
        raise InputError(f"{name} must be a sequence, not {type(values).__name__}") from None
    except OverflowError:
        raise limit.error(name) from None
    limit.check(count, name)
    return values


def _on_cpu(batch: Any, name: str) -> Any:
    """Copies a tensor from its GPU once, and not a row at a time."""
    if not isinstance(batch, Tensor):
        return batch
    limits.TOTAL_TOKENS.check(batch.numel(), name)
    return batch.cpu()


def _flat(values: Any, name: str, limit: Limit) -> list[Any]:
    values = _sized(values, name, limit)
    if getattr(values, "ndim", 1) > 1 and len(values):
        raise InputError(
            f"{name} must be a flat sequence of integers, not of the shape {tuple(values.shape)}"
        )
    return list(values.tolist() if hasattr(values, "tolist") else values)


def integers(values: Any, name: str, limit: Limit = limits.SEQUENCE_TOKENS) -> list[int]:
    try:
        return [*map(operator.index, _flat(values, name, limit))]
    except TypeError as error:
        raise InputError(f"{name} must be a flat sequence of integers ({error})") from None


def _check_vocabulary(tokens: list[int], name: str, vocabulary: int) -> None:
    if tokens and not (min(tokens) >= 0 and max(tokens) < vocabulary):
        bad = next(token for token in tokens if not 0 <= token < vocabulary)
        raise InputError(f"{name} holds the token {bad}, outside the vocabulary of {vocabulary}")


def checked_tokens(
    values: Any, name: str, vocabulary: int, limit: Limit = limits.SEQUENCE_TOKENS
) -> list[int]:
    tokens = integers(values, name, limit)
    _check_vocabulary(tokens, name, vocabulary)
    return tokens


def members(values: Any, name: str, limit: Limit) -> list[Any]:
    """What a batch holds. Each member of a tokenizer's output keeps its part of the mask."""
    ids, mask = split_mask(values, name)
    ids = _on_cpu(_sized(ids, name, limit), name)
    if mask is None:
        return list(ids)
    if len(mask := _on_cpu(_sized(mask, f"the attention_mask of {name}", limit), name)) != len(ids):
        raise InputError(f"{name} has {len(ids)} input_ids, and its attention_mask has {len(mask)}")
    return [{"input_ids": row, "attention_mask": kept} for row, kept in zip(ids, mask, strict=True)]


def is_flat(values: Any, name: str) -> bool:
    """Whether these are ids, and not sequences of them. An iterator is used up."""
    ids = _sized(split_mask(values, name)[0], name, limits.SEQUENCE_TOKENS)
    for first in ids[:1] if hasattr(ids, "ndim") else ids:
        return not getattr(first, "ndim", isinstance(first, Sequence | Mapping))
    return False


def rereadable(values: Any, name: str, limit: Limit) -> Any:
    """`values` within the limit, in a form that can be read twice."""
    ids, mask = split_mask(values, name)
    ids = _sized(ids, name, limit)
    return ids if mask is None else {"input_ids": ids, "attention_mask": mask}


def _row(name: str, ids: Any, mask: Any, vocabulary: int, length: Limit) -> Row:
    tokens = integers(ids, name, length)
    if mask is not None:
        tokens = without_padding(tokens, _flat(mask, f"the attention_mask of {name}", length), name)
    _check_vocabulary(tokens, name, vocabulary)
    return Row(name, tokens, has_mask=mask is not None, is_array=hasattr(ids, "ndim"))


def read_rows(named: Iterable[tuple[str, Any]], vocabulary: int, length: Limit) -> list[Row]:
    """Each named sequence, without what its mask leaves out. All are measured before the first is read."""
    measured, total = [], 0
    for name, values in named:
        ids, mask = split_mask(values, name)
        ids = _sized(ids, name, length)
        if (total := total + len(ids)) > limits.TOTAL_TOKENS.most:
            raise limits.TOTAL_TOKENS.error("the call")
        measured.append((name, ids, mask))
    return [_row(name, ids, mask, vocabulary, length) for name, ids, mask in measured]


def named_members(values: Any, name: str, count: Limit) -> Iterator[tuple[str, Any]]:
    return ((f"{name}[{index}]", each) for index, each in enumerate(members(values, name, count)))


def read_items(lists: Iterable[tuple[str, Any]], vocabulary: int, labels: int) -> list[list[Row]]:
    """The rows of each named list of items, which are to be scored for so many labels."""
    batches, counts, total = {}, [], 0
    for name, values in lists:
        batches[name] = rereadable(values, name, limits.ITEMS)
        counts.append(len(split_mask(batches[name], name)[0]))
        if (total := total + counts[-1]) > limits.TOTAL_ITEMS.most:
            raise limits.TOTAL_ITEMS.error("the call")
    limits.SCORES.check(total * labels, "items times labels")
    named = (item for name, batch in batches.items() for item in named_members(batch, name, limits.ITEMS))
    rows = iter(read_rows(named, vocabulary, limits.ITEM_TOKENS))
    return [list(itertools.islice(rows, count)) for count in counts]


def nonempty_tokens(rows: Sequence[Row]) -> list[list[int]]:
    for row in rows:
        if not row.tokens:
            raise InputError(f"{row.name} is empty")
    return [row.tokens for row in rows]
