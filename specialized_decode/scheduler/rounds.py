"""Decides whether a batch's next step is a round on the device, and of how many drafts."""

from ..speculative.policy import best_depth
from .backend import Backend
from .request import Request

_LOSES = "a round would cost more than it gives"


def depth_for(requests: list[Request], backend: Backend, current: int, *, is_held: bool) -> tuple[int, str]:
    """The depth, and why it is 0 if it is. With `is_held`, an open draft holds the pending updates."""
    if not any(each.wish for each in requests):
        return 0, ""
    if is_held or any(each.takes_back for each in requests):
        is_alone = not is_held and len(requests) == 1 == len(requests[0].sequences)
        return 0, _LOSES if is_alone else "the batch had a call whose own code may take a token back"
    if (costs := backend.round_costs(requests)) is None:
        return 0, "no round could take the batch"
    return best_depth(costs, [each.wish for each in requests for _ in each.running], current), _LOSES


def count_pause(requests: list[Request], why: str) -> None:
    """Before a plain step. A request's last token needs no draft."""
    for request in requests:
        if request.speculation and any(each.left > 1 for each in request.sequences):
            request.speculation.pause(why)
