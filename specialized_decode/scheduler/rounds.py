"""Decides whether a batch's next step is a round, of how many drafts, and whose."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from ..errors import KernelError, first_line
from ..speculative.policy import Wish, best_depth
from ..speculative.proposers import Proposer
from .backend import Backend, Drafts
from .request import Request, Sequence

ROUND_FAILURES = KernelError, torch.OutOfMemoryError  # after which plain steps go on

_LOSES = "a round would cost more than it gives"


class _Offer(NamedTuple):
    request: Request
    wish: Wish
    proposer: Proposer


class Decision(NamedTuple):
    depth: int = 0
    offers: Mapping[Sequence, _Offer] | None = None  # if the drafts are to come from proposers
    why: str = ""  # the depth is 0


def decide(requests: list[Request], backend: Backend, current: int, *, may_draft: bool) -> Decision:
    """`current` is the depth of the drafter's rounds that are queued."""
    if not any(each.speculation for each in requests):
        return Decision()
    if not may_draft:
        return Decision(why="the batch had a call with code on the CPU that sees each token")
    if all(sequence.left < 2 for each in requests for sequence in each.running) and not current:
        return Decision()
    own, gain = Decision(), 1.0
    if any(each.wish for each in requests):
        costs = backend.round_costs(requests, requests[0].pace)
        if costs is None:
            return Decision(why="no round could take the batch")
        depth, gain = best_depth(costs, [each.wish for each in requests for _ in each.running], current)
        own = Decision(depth, why=_LOSES)
    if not (offers := dict(_offers(requests, has_rival=own.depth > 0))):
        return own
    if (costs := backend.round_costs(requests, requests[0].given_pace)) is None:
        return own._replace(why="no round could take the batch")
    whole = {
        each: cost + sum(offer.proposer.cost(each) for offer in offers.values())
        for each, cost in costs.items()
    }
    wishes = [
        offers[each].wish if each in offers else None for request in requests for each in request.running
    ]
    depth, given_gain = best_depth(whole, wishes, 0)
    return Decision(depth, offers) if depth and given_gain >= gain else own._replace(why=_LOSES)


def _offers(requests: list[Request], *, has_rival: bool) -> Iterator[tuple[Sequence, _Offer]]:
    for request in requests:
        if request.speculation and (wish := request.speculation.given_wish):
            for each, proposer in zip(request.sequences, request.speculation.proposers, strict=True):
                if each.wants_steps and each.left > 1 and proposer.offers(each.tokens, has_rival=has_rival):
                    yield each, _Offer(request, wish, proposer)


def drafts_of(decision: Decision) -> Drafts:
    """Asks the proposers, if it is their round. No step may be queued then."""
    if decision.offers is None:
        return Drafts(decision.depth)
    given = {}
    for each, (request, wish, proposer) in decision.offers.items():
        try:
            given[each] = proposer.propose(each.tokens, min(decision.depth, wish.most, each.left - 1))
        except ROUND_FAILURES as error:
            stop([request], error)
    return Drafts(decision.depth, given)


def count_pause(requests: list[Request], why: str) -> None:
    """Before a plain step. A request's last token needs no draft."""
    for request in requests:
        if request.speculation and any(each.left > 1 for each in request.sequences):
            request.speculation.pause(why)


def stop(requests: list[Request], error: BaseException) -> None:
    for speculation in filter(None, (each.speculation for each in requests)):
        speculation.stop(first_line(error))
