"""Scores items as branches of a slot: each reads the slot's state and pages, and writes none of them."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..models.parts import FusedLinear, ModuleFallback
from ..operands import upload
from ..ops.projection import project_unrounded
from .model_runner import ModelRunner
from .prefill import Chunk

_ROWS = 128  # whose logits exist at once
_FEW_LABELS = 1024  # up to here, their rows of the head are copied out and the rest is not read


class Request(NamedTuple):
    """`query` is appended to a slot first, and may be empty unless its last token's logits are needed."""

    query: Sequence[int]
    items: Sequence[Sequence[int]]
    labels: Sequence[int] = ()
    apply_softmax: bool = False
    as_logs: bool = False  # its labels' probabilities


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def label_probabilities(
    runner: ModelRunner,
    slots: Sequence[int],
    requests: Sequence[Request],
    advance: Callable[[int], None] = lambda items: None,
) -> list[Tensor]:
    """[items, labels] for each request."""
    device, head = runner.cache.device, runner.model.head
    runs, last_rows, fresh = _queries(slots, requests, [not all(each.items) for each in requests])
    rows = [
        [next(fresh) if item else last for item in each.items]
        for each, last in zip(requests, last_rows, strict=True)
    ]
    runs += [
        Chunk(slot, item, branch=True)
        for slot, each in zip(slots, requests, strict=True)
        for item in each.items
    ]

    columns = {
        label: index for index, label in enumerate({label: 0 for each in requests for label in each.labels})
    }
    labels = upload(list(columns), device)
    # Over the labels alone, the rest of the vocabulary cancels.
    if (
        isinstance(head, FusedLinear)
        and not head.projection.shape.quantized
        and 0 < len(labels) <= _FEW_LABELS
        and all(each.apply_softmax for each in requests)
    ):
        head, labels = _cut(head, labels), torch.arange(len(labels), device=device)
    blocks = [torch.empty(0, len(labels), device=device, dtype=wide(runner.cache.dtype))]
    for block in _log_probabilities(runner, runs, head):
        blocks.append(block[:, labels])
        advance(len(block))
    table = torch.cat(blocks)

    found = (
        table[upload(own, device)][:, upload([columns[label] for label in each.labels], device)]
        for own, each in zip(rows, requests, strict=True)
    )
    return [*map(as_asked, found, requests)]


def as_asked(logs: Tensor, request: Request) -> Tensor:
    """From the log-probabilities of its labels."""
    if request.as_logs:
        return logs.log_softmax(-1) if request.apply_softmax else logs
    return logs.softmax(-1) if request.apply_softmax else logs.exp()


def token_scores(runner: ModelRunner, slots: Sequence[int], requests: Sequence[Request]) -> list[Tensor]:
    """[its items' tokens, 2] for each request, as `scores_of` gives them.

    An item's first token is scored by the query's last row, and its last token is not run.
    """
    device = runner.cache.device
    runs, last_rows, fresh = _queries(slots, requests, [any(each.items) for each in requests])
    items = [(index, item) for index, each in enumerate(requests) for item in each.items]
    runs += [Chunk(slots[index], item[:-1], len(item) - 1, branch=True) for index, item in items if item]
    # Each term is a row of the outputs, a token, and that token's place among all.
    places = itertools.count()
    terms = sorted(
        (next(fresh) if position else last_rows[index], token, next(places))
        for index, item in items
        for position, token in enumerate(item)
    )

    found, first = torch.zeros(len(terms), 2, device=device, dtype=wide(runner.cache.dtype)), 0
    for block in _log_probabilities(runner, runs, runner.model.head):
        if inside := terms[bisect.bisect(terms, (first,)) : bisect.bisect(terms, (first + len(block),))]:
            rows, tokens, own = upload(inside, device).T
            found[own] = scores_of(block, rows - first, tokens)
        first += len(block)
    return list(found.split([sum(map(len, each.items)) for each in requests]))


def scores_of(logs: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
    """Each token's log-probability in its row, and 1 if it is the greedy choice there."""
    return torch.stack([logs[rows, tokens], logs.argmax(1)[rows] == tokens], dim=1)


def _queries(
    slots: Sequence[int], requests: Sequence[Request], wanted: list[bool]
) -> tuple[list[Chunk], list[int], Iterator[int]]:
    """Their runs; the row of the outputs for each one's last token, where that is wanted; and the rows after
    those.
    """
    runs = [*map(Chunk, slots, (each.query for each in requests), wanted)]
    return runs, [count - 1 for count in itertools.accumulate(wanted)], itertools.count(sum(wanted))


def _cut(head: FusedLinear, labels: Tensor) -> FusedLinear:
    (weight,), (bias,) = head.projection.tensors, head.projection.biases
    cut = replace(
        head.projection, weights=(weight[labels],), biases=(None if bias is None else bias[labels],)
    )
    return replace(head, projection=cut)


def _log_probabilities(
    runner: ModelRunner, runs: Sequence[Chunk], head: FusedLinear | ModuleFallback
) -> Iterator[Tensor]:
    runner.cache.reserve({run.slot: len(run.tokens) for run in runs if not run.branch})
    for hidden in runner.prefiller.outputs(runs, runner.tactics.for_scoring, at_once=True):
        for rows in hidden.split(_ROWS) if len(hidden) else ():
            logits = (
                project_unrounded(rows, head.projection)
                if isinstance(head, FusedLinear)
                else head(rows, {})[0].to(wide(rows.dtype))
            )
            # On a CPU, log_softmax sums in few lanes, which biases each term by up to 2e-5.
            yield logits.log_softmax(1) if logits.is_cuda else logits - logits.logsumexp(1, keepdim=True)
