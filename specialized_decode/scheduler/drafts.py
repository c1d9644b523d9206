"""Open drafts: verify steps that the CPU accepts, for a request that has the batch to itself.

They serve lookup, assistants, and the drafter where a request's owner may take a token back.

A draft is accepted as far as it equals what the model itself chooses. The sampling kernel's noise depends
only on the seed and the token's index, so a sampled sequence, too, is the one that plain steps would give.
"""

import torch

from ..errors import KernelError, first_line
from ..speculative.account import Account
from ..speculative.policy import best_depth, speeds
from ..speculative.speculation import Draft
from .backend import Backend
from .pipeline import deliver, deliver_logits
from .request import Request


def due(request: Request, backend: Backend) -> Account | int:
    """The account whose proposer is to draft next, or else the depth of the drafter's open draft, or 0."""
    speculation, sequence = request.speculation, request.sequences[0]
    if speculation is None or len(request.sequences) > 1 or sequence.left < 2:
        return 0
    if not speculation.account and not request.takes_back:
        return 0
    costs = backend.round_costs([request]) if speculation.wish else None
    rival = max(speeds(costs or {}, [speculation.wish]).values())
    if speculation.account and speculation.account.is_due(sequence.tokens, rival):
        return speculation.account
    return best_depth(costs, [speculation.wish], -1) if costs is not None and request.takes_back else 0


def verify(request: Request, backend: Backend, source: Account | int) -> None:
    """Drafts, verifies, and hands out the tokens. The sequence takes them in `accept`."""
    (sequence,), speculation = request.sequences, request.speculation
    assert speculation is not None
    try:
        draft = source if isinstance(source, int) else source.propose(sequence.tokens, sequence.left - 1)
        step, tokens, logits = backend.verify(request, draft)
    except (KernelError, torch.OutOfMemoryError) as error:  # the sequence is as it was
        speculation.stop(first_line(error))
        return
    speculation.draft = Draft(tokens, sequence.launched, None if isinstance(source, int) else source)
    if request.owner_chooses:
        speculation.draft.logits = logits.to(torch.float32, copy=True)
        _hand_out_logits(request, speculation.draft)
        return
    step.wait()
    first = sequence.origin + sequence.launched
    choices = step.ring.read(range(first, first + len(tokens)), [sequence.params.logprobs] * len(tokens))
    for index, choice in enumerate(choices):
        deliver(request, [sequence], [[choice]])
        request.count_launch([sequence])
        if request.error or sequence.finish_reason or tokens[index + 1 : index + 2] != [choice.token]:
            break


def go_on(request: Request, backend: Backend) -> None:
    """Once the owner has seen all that it was handed."""
    assert request.speculation is not None and request.speculation.draft is not None
    (sequence,), draft = request.sequences, request.speculation.draft
    taken = sequence.launched - draft.start
    is_right = draft.tokens[taken : taken + 1] == sequence.tokens[-1:]
    if request.owner_chooses and request.wants_steps and is_right:
        _hand_out_logits(request, draft)
    else:
        accept(request, backend, sequence.launched)


def accept(request: Request, backend: Backend, count: int) -> None:
    """Takes as much of an open draft as leaves the sequence with `count` new tokens."""
    if request.speculation is not None and (draft := request.speculation.draft) is not None:
        taken = max(0, min(count, request.launched) - draft.start)
        backend.accept(request, taken)
        request.rewind(draft.start + taken)
        request.speculation.settle(taken)


def _hand_out_logits(request: Request, draft: Draft) -> None:
    assert draft.logits is not None
    deliver_logits(request, request.sequences, draft.logits[request.launched - draft.start, None])
    request.count_launch(request.sequences)
