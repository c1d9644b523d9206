"""SGLang's /v1/score."""

from typing import Any

import torch

from .. import limits
from ..errors import InputError, SamplingError
from ..text.templates import Json
from ..tools.request_files import request_of
from .protocol import ScoreBody
from .refusals import ApiError
from .served import Served


def scores(served: Served, body: ScoreBody) -> Json:
    """Every item is scored for the labels of all, and then takes its own."""
    items = [body.items] if isinstance(body.items, str) else body.items
    limits.SERVED_ITEMS.check(len(items), "items")
    lists = _label_lists(body, len(items))
    columns = {label: at for at, label in enumerate(dict.fromkeys(label for own in lists for label in own))}
    limits.SERVED_SCORES.check(len(items) * max([len(columns), *map(len, lists)]), "items times labels")
    if body.temperature != 1 and not body.apply_softmax:
        raise ApiError(400, "temperature needs apply_softmax: true", param="temperature")
    if texts := [each for each in (body.query, *items) if isinstance(each, str)]:
        served.check_text(max(texts, key=len), "query")
        limits.SERVED_TEXT.check(len(body.query) * len(items), "the query's text times the items")
    entry = {"query": body.query, "items": items, "label_token_ids": [*columns]}
    request = request_of(entry, served.tokenizer, served.scorer.vocabulary, served.scorer.scored)
    if (longest := len(request.query) + max(map(len, request.items), default=0)) > served.context:
        raise served.too_long(f"the query and an item have {longest}", "query")
    (logs,) = served.scorer.probabilities([request._replace(apply_softmax=body.apply_softmax, as_logs=True)])
    rows = []
    for row, own in zip(logs.cpu().double(), lists * len(items) if len(lists) == 1 else lists, strict=True):
        chosen = row[[columns[label] for label in own]]
        rows.append(
            ((chosen - chosen.max()) / body.temperature).softmax(0) if body.apply_softmax else chosen.exp()
        )
    if not all(map(torch.Tensor.all, map(torch.isfinite, rows))):
        raise SamplingError("the model gives scores that are not finite")
    tokens = len(request.query) + sum(map(len, request.items))
    return {
        "object": "scoring",
        "model": served.name,
        "scores": [row.tolist() for row in rows],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _label_lists(body: ScoreBody, items: int) -> list[list[int]]:
    """One for all, or one for each item."""
    given: Any = body.label_token_ids
    is_nested = bool(given) and isinstance(given[0], list)
    if is_nested and len(given) != items:
        raise InputError(f"label_token_ids has {len(given)} lists for {items} items")
    if not all(lists := given if is_nested else [given]):
        raise InputError("label_token_ids is empty")
    return lists
