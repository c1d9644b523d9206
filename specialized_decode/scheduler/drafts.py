"""Open drafts: verify steps that the CPU accepts, for a request whose owner may take a token back.

A draft is accepted as far as it equals what the model itself chooses. The sampling kernel's noise depends
only on the seed and the token's index, so a sampled sequence, too, is the one that plain steps would give.
"""

import torch

from ..speculative.speculation import Draft
from .backend import Backend, Drafts
from .pipeline import deliver, deliver_logits
from .request import Request


def verify(request: Request, backend: Backend, drafts: Drafts) -> None:
    """Verifies, and hands out the tokens. The sequence takes them in `accept`."""
    (sequence,), speculation = request.sequences, request.speculation
    assert speculation is not None
    step, tokens, logits = backend.verify(request, drafts)
    speculation.draft = Draft(tokens, sequence.launched, drafts.given is not None)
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
