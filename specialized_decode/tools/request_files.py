"""Reads scoring requests in the form of SGLang's /v1/score, from JSON or JSON Lines."""

import itertools
import json
import operator
from collections.abc import Iterator
from typing import Any

from .. import limits
from ..engine.scoring import Request
from ..errors import InputError
from ..integrations.token_ids import checked_tokens

_FIELDS = ("query", "items", "label_token_ids")
_OPTIONAL = ("apply_softmax", "item_first", "model")
_TEXTS = 32  # tokenized at once, unless they are long
_TEXTS_BYTES = 2**21


def entries(content: bytes, name: str) -> list[tuple[str, Any]]:
    """Where each request stands, and its value; or an `InputError`, for a line that is not JSON."""
    try:
        text = content.decode(json.detect_encoding(content), "surrogateescape")
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not text: {error.reason}") from None
    whole = _parsed(text)
    if isinstance(whole, list):
        limits.REQUESTS.check(len(whole), name)
        return [(f"request {index}", each) for index, each in enumerate(whole)]
    limits.REQUESTS.check(text.count("\n"), name)
    # Only a line feed ends a line: JSON's strings may hold Unicode's other separators as they are.
    lines = [
        (number, line.lstrip("\ufeff"))
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip("\ufeff \t\r")
    ]
    if not lines:
        return []
    if not isinstance(whole, InputError):
        return [(f"line {lines[0][0]}", whole)]
    found = [(f"line {number}", _parsed(line, one_line=True)) for number, line in lines]
    bracketed = lines[0][1].lstrip().startswith("[") and lines[-1][1].rstrip().endswith("]")
    if len(found) > 1 and (
        bracketed or not any(isinstance(value, dict) for _, value in found)
    ):  # one document after all
        raise InputError(f"{name}: {whole}")
    return found


def _byte_count(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _parsed(text: str, *, one_line: bool = False) -> Any:
    if (size := _byte_count(text)) > limits.REQUEST_JSON.most:
        return limits.REQUEST_JSON.error("the line" if one_line else "the JSON document", size)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        return InputError(
            f"it is not JSON ({error.msg}: {'' if one_line else f'line {error.lineno}, '}column "
            f"{error.colno})"
        )
    except (ValueError, RecursionError):
        return InputError("it is nested too deeply, or has too long a number")


def request_of(entry: Any, tokenizer: Any, vocabulary: int, scored: int) -> Request:
    if isinstance(entry, InputError):
        raise entry
    if not isinstance(entry, dict):
        raise InputError(f"a request must be an object with {', '.join(_FIELDS)}")
    for fault in _faults(entry):
        raise InputError(fault)
    query = entry["query"]
    items: list[Any] = [entry["items"]] if isinstance(entry["items"], str) else entry["items"]
    labels = _ids(entry["label_token_ids"], "label_token_ids", scored, limits.LABELS)
    _check_sizes(query, items, labels)

    def tokens(part: Any, name: str, *, first: bool) -> list[int]:
        ids = _encode([part], tokenizer, special=first)[0] if isinstance(part, str) else part
        return _ids(ids, name, vocabulary, limits.SEQUENCE_TOKENS if first else limits.ITEM_TOKENS)

    if isinstance(query, str) and items and all(isinstance(item, str) for item in items):
        for index, item in enumerate(items):
            if _byte_count(item) > limits.ITEM_TOKENS.most:  # the common start could hide its length
                tokens(item, f"items[{index}]", first=False)
        query, items = _split_at_common_start(query, items, tokenizer)
    query = tokens(query, "query", first=True)
    items = [tokens(item, f"items[{index}]", first=False) for index, item in enumerate(items)]
    limits.TOTAL_TOKENS.check(len(query) + sum(map(len, items)), "the request")
    if not query and [] in items:
        raise InputError(
            f"query and items[{items.index([])}] are both empty, so no token comes before a label"
        )
    return Request(query, items, labels, bool(entry.get("apply_softmax")))


def _check_sizes(query: Any, items: list[Any], labels: list[int]) -> None:
    """Checks what can be known before anything is tokenized."""
    limits.ITEMS.check(len(items), "items")
    limits.SCORES.check(len(items) * len(labels), "items times labels")
    query_bytes = _byte_count(query) if isinstance(query, str) else 0
    limits.SEQUENCE_TEXT.check(query_bytes, "query")
    sizes = {index: _byte_count(item) for index, item in enumerate(items) if isinstance(item, str)}
    for index, size in sizes.items():
        limits.ITEM_TEXT.check(size, f"items[{index}]")
    if len(sizes) == len(items):
        limits.REQUEST_TEXT.check(
            query_bytes * len(items) + sum(sizes.values()), "the text of every query + item"
        )


def _split_at_common_start(query: str, items: list[str], tokenizer: Any) -> tuple[list[int], list[list[int]]]:
    """Tokenizes a request into a query and its items.

    Each query + item is tokenized whole, since a token may span the join.

    Only what follows the common start is kept.
    """
    (first,), tails = _encode([query + items[0]], tokenizer, special=True), []
    limits.SEQUENCE_TOKENS.check(len(first), "query + items[0]")
    longest = _byte_count(query) + max(map(_byte_count, items))
    count = max(1, min(_TEXTS, _TEXTS_BYTES // (longest + 1)))
    for start in range(0, len(items), count):
        for tokens in _encode(
            [query + item for item in items[start : start + count]], tokenizer, special=True
        ):
            common = sum(itertools.takewhile(bool, map(operator.eq, first, tokens)))
            tails.append((common, tokens[common:]))
    shared = min(common for common, _ in tails)
    return first[:shared], [first[shared:common] + tail for common, tail in tails]


def _faults(entry: dict[str, Any]) -> Iterator[str]:
    yield from (f"it has an unknown field, {name!r:.40}" for name in entry if name not in _FIELDS + _OPTIONAL)
    yield from (f"it has no {name}" for name in _FIELDS if entry.get(name) is None)
    if not isinstance(entry["items"], list | str):
        yield "items must be a list"
    if not isinstance(entry.get("apply_softmax"), bool | None):
        yield "apply_softmax must be true or false"
    if entry.get("item_first"):
        yield "item_first is not supported; put each item and the query together, with an empty query"


def _ids(value: Any, name: str, vocabulary: int, limit: limits.Limit) -> list[int]:
    if not isinstance(value, list) or any(type(each) is not int for each in value):
        raise InputError(
            f"{name} must be {'' if name == 'label_token_ids' else 'text or '}a list of token ids"
        )
    return checked_tokens(value, name, vocabulary, limit)


def _encode(texts: list[str], tokenizer: Any, *, special: bool) -> list[list[int]]:
    if tokenizer is None:
        raise InputError("the model has no tokenizer, so it takes only token ids")
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise InputError("its text is not valid UTF-8") from None
    return tokenizer(texts, add_special_tokens=special)["input_ids"]
