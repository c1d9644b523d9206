"""Keeps padding from being taken for tokens: a mask removes it, and without one it is refused."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import transformers
from tokenizers import Tokenizer  # type: ignore[import-untyped]

from ..errors import InputError


class Row(NamedTuple):
    """One sequence of ids, and the form in which it came."""

    name: str
    tokens: list[int]
    has_mask: bool
    is_array: bool


class _Edge(NamedTuple):
    """The token at one end of a row, and how often it stands there."""

    token: int
    length: int


class _Side(NamedTuple):
    """One end of a batch's rows. It is uneven if they have one length but not one edge, as after padding."""

    verb: str
    rows: list[Row]
    edges: list[_Edge]
    is_uneven: bool


def _edge(tokens: Sequence[int], at_end: bool) -> _Edge:
    token, inwards = (tokens[-1], reversed(tokens)) if at_end else (tokens[0], iter(tokens))
    return _Edge(token, sum(itertools.takewhile(bool, (each == token for each in inwards))))


def _sides(batch: Sequence[Row]) -> Iterator[_Side]:
    """Both ends of the rows that have no mask. A row of one token has no room for padding."""
    is_rectangle = len({len(row.tokens) for row in batch if not row.has_mask}) == 1
    rows = [row for row in batch if not row.has_mask and len(row.tokens) > 1]
    for verb, at_end in (("ends", True), ("starts", False)):
        edges = [_edge(row.tokens, at_end) for row in rows]
        yield _Side(verb, rows, edges, is_rectangle and len(set(edges)) > 1)


def _repeats(row: Row, edge: _Edge) -> bool:
    return 1 < edge.length < len(row.tokens)


def _padding_error(row: Row, edge: _Edge, side: _Side) -> InputError:
    return InputError(
        f"{row.name} {side.verb} with what looks like padding ({edge.length} of the token {edge.token}). "
        'Pass the tokenizer\'s whole output, or {"input_ids": ..., "attention_mask": ...}; '
        "a mask of ones keeps every token"
    )


def _named_ids(configs: Sequence[Any], field: str) -> set[int]:
    values = (getattr(config, field, None) for config in configs)
    lists = (value if isinstance(value, list | tuple) else [value] for value in values)
    return {token for token in itertools.chain(*lists) if isinstance(token, int) and token >= 0}


@functools.cache
def _special_test(model_name: str) -> Callable[[int], bool] | None:
    """Whether a token is no text to the tokenizer on disk beside a model. None where there is none."""
    if not model_name:
        return None
    try:
        path = transformers.utils.cached_file(model_name, "tokenizer.json", local_files_only=True)
        tokenizer = Tokenizer.from_file(path)
    except Exception:  # the hub client and tokenizers each have errors of their own
        return None
    special = {token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special}
    size = tokenizer.get_vocab_size()
    return lambda token: token in special or token >= size


def without_padding(tokens: list[int], mask: list[Any], name: str) -> list[int]:
    if len(mask) != len(tokens) or any(each not in (0, 1) for each in mask):
        raise InputError(
            f"the attention_mask of {name} must have a 0 or a 1 for each of its {len(tokens)} ids"
        )
    return list(itertools.compress(tokens, mask))


def split_mask(values: Any, name: str) -> tuple[Any, Any]:
    """The ids and the mask of a tokenizer's output. Anything else is ids without a mask."""
    if not isinstance(values, Mapping):
        return values, None
    if "input_ids" not in values:
        raise InputError(f"{name} is a mapping, so it must have input_ids")
    return values["input_ids"], values.get("attention_mask")


class PaddingCheck:
    """Knows a model's fillers: its pad token, and its stop tokens, which often serve as one.

    A tokenizer may pad with a token that the model does not name, so any special token may be one too.
    """

    def __init__(self, model: Any) -> None:
        config = model.config
        configs = (config, config.get_text_config(), getattr(model, "generation_config", None))
        self._pads, self._stops = _named_ids(configs, "pad_token_id"), _named_ids(configs, "eos_token_id")
        self._starts, self._name = _named_ids(configs, "bos_token_id"), config.name_or_path

    def check(self, rows: Sequence[Row], *, may_stop: bool = False) -> None:
        """Refuses a batch that looks padded.

        With `may_stop` the rows are pieces of longer texts, so a single stop token at an edge proves nothing.
        """
        for side in _sides(rows):
            unknown = self._unknown_fillers(side)
            for row, edge in zip(side.rows, side.edges, strict=True):
                if edge.token in unknown or self._is_padding(row, edge, side.is_uneven, may_stop):
                    raise _padding_error(row, edge, side)

    def check_drafts(self, rows: Sequence[Row]) -> None:
        """Refuses drafts that were padded to the longest. A guess may be any token, and may repeat."""
        for side in _sides(rows):
            for row, edge in zip(side.rows, side.edges, strict=True):
                if side.is_uneven and self._is_padding(row, edge, is_uneven=True, may_stop=True):
                    raise _padding_error(row, edge, side)

    def _is_padding(self, row: Row, edge: _Edge, is_uneven: bool, may_stop: bool) -> bool:
        token, is_repeated = edge.token, _repeats(row, edge)
        if token in self._pads and token not in self._stops and token not in self._starts:
            return is_repeated or is_uneven or (row.is_array and edge.length == 1)
        if not is_repeated and (may_stop or not is_uneven):
            return False
        if token in self._pads or token in self._stops:
            return True
        if token in self._starts or (self._pads and not is_repeated):
            return False
        is_special = _special_test(self._name)
        return is_special is not None and is_special(token)

    def _unknown_fillers(self, side: _Side) -> set[int]:
        """With no tokenizer to ask: tokens that repeat at the edge of some rows, and stand nowhere else."""
        pairs = zip(side.rows, side.edges, strict=True)
        repeated = {
            edge.token for row, edge in pairs if _repeats(row, edge) and (row.is_array or not self._pads)
        }
        if not side.is_uneven or not repeated or _special_test(self._name):
            return set()
        elsewhere = Counter(itertools.chain.from_iterable(row.tokens for row in side.rows))
        for token, length in side.edges:
            elsewhere[token] -= length
        return {token for token in repeated if not elsewhere[token]}
