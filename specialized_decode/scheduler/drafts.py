"""The verify steps of a request that has the batch to itself.

A draft is accepted as far as it equals what the model itself chooses. The sampling kernel's noise depends
only on the seed and the token's index, so a sampled sequence, too, is the one that plain steps would give.
"""

import torch

from ..errors import KernelError, first_line
from ..speculative.policy import Draft
from .pipeline import deliver, deliver_logits
from .request import Request
from .slots import SlotBackend


def is_due(request: Request) -> bool:
    sequence, speculation = request.sequences[0], request.speculation
    if speculation is None or sequence.params.max_new_tokens - sequence.launched < 2:
        return False
    return speculation.is_due(sequence.tokens)


def verify(request: Request, backend: SlotBackend) -> None:
    """Drafts, verifies, and hands out the tokens. The sequence takes them in `accept`."""
    (sequence,), speculation, runner = request.sequences, request.speculation, backend.runner
    assert speculation is not None
    slots, left = backend.settled(request), sequence.params.max_new_tokens - sequence.launched
    try:
        tokens = [sequence.tokens[-1], *speculation.propose(sequence.tokens, left - 1)]
        if request.needs_sampler:
            backend.sampling([sequence])
        step = runner.prepare_verify(slots, [tokens], sampling=request.needs_sampler)
        positions, logits = step.positions[: len(tokens)], runner.run_verify(step, slots, [tokens])[0]
    except (KernelError, torch.OutOfMemoryError) as error:  # the sequence is as it was
        speculation.stop(first_line(error))
        return
    speculation.draft = Draft(tokens, sequence.launched)
    if request.owner_chooses:
        speculation.draft.logits = logits.to(torch.float32, copy=True)
        _hand_out_logits(request, speculation.draft)
        return
    step.wait()
    for index, choice in enumerate(step.ring.read(positions, [sequence.params.logprobs] * len(tokens))):
        deliver(request, [sequence], [choice])
        sequence.launched = request.launched = request.launched + 1
        if request.error or sequence.finish_reason or tokens[index + 1 : index + 2] != [choice.token]:
            break


def go_on(request: Request, backend: SlotBackend) -> None:
    """Once the owner has seen all that it was handed."""
    assert request.speculation is not None and request.speculation.draft is not None
    (sequence,), draft = request.sequences, request.speculation.draft
    taken = sequence.launched - draft.start
    if (
        request.owner_chooses
        and request.wants_steps
        and draft.tokens[taken : taken + 1] == sequence.tokens[-1:]
    ):
        _hand_out_logits(request, draft)
    else:
        accept(request, backend, sequence.launched)


def accept(request: Request, backend: SlotBackend, count: int) -> None:
    """Takes as much of an open draft as leaves the sequence with `count` new tokens."""
    if request.speculation is not None and (draft := request.speculation.draft) is not None:
        (sequence,) = request.sequences
        taken = max(0, min(count, sequence.launched) - draft.start)
        backend.runner.accept(backend.settled(request), [taken])
        backend.forget_counts(sequence)
        sequence.launched = request.launched = draft.start + taken
        request.speculation.settle(taken)


def _hand_out_logits(request: Request, draft: Draft) -> None:
    assert draft.logits is not None
    (sequence,) = request.sequences
    deliver_logits(request, [sequence], draft.logits[sequence.launched - draft.start, None])
    sequence.launched = request.launched = request.launched + 1
