"""The glue of the drafters, and the two ends of a round's verify step."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..operands import DecodeMetadata, MtpNorms, RoundMetadata
from ..sampler import NO_TOKEN, NOT_TAKEN, Mark, OutputRing, Sampler
from .glue import rms_norm, widen


def mtp_input(
    tokens: Tensor | None,
    table: Tensor,
    states: Tensor | None,
    recent: Tensor | None,
    rows: DecodeMetadata,
    norms: MtpNorms,
) -> Tensor:
    slots, positions = rows.slots, rows.positions
    if recent is not None:
        before = recent[slots.clamp_min(0), (positions - 1) % recent.shape[1]]
        if states is not None:
            follows = (slots[1:] == slots[:-1]) & (positions[1:] == positions[:-1] + 1)
            before[1:] = torch.where(follows[:, None], states[:-1], before[1:])
        states = before
    assert states is not None
    embedded = rms_norm(widen(table if tokens is None else table[tokens]), norms.embedding)
    states = rms_norm(widen(states), norms.final) if norms.final else widen(states)
    joined = torch.cat([embedded, rms_norm(states, norms.state)], dim=1)
    return joined.masked_fill(slots[:, None] < 0, 0).to(table.dtype)


def remember(states: Tensor, recent: Tensor, rows: DecodeMetadata) -> None:
    for state, slot, position in zip(states, rows.slots.tolist(), rows.positions.tolist(), strict=True):
        if slot >= 0:
            recent[slot, position % recent.shape[1]] = state


def tap(hidden: Tensor, out: Tensor) -> None:
    out.copy_(hidden)


def block_conv(x: Tensor, base: Tensor, dynamic: Tensor, width: int, residual: Tensor | None) -> Tensor:
    taps, features = base.shape
    weights = widen(base) + dynamic.repeat_interleave(features // dynamic.shape[2], dim=2)
    padded = F.pad(widen(x).unflatten(0, (-1, width)), (0, 0, taps - 1, 0))
    earlier = padded.unfold(1, taps, 1).flip(3).flatten(0, 1).mT
    return ((weights * earlier).sum(1) + (0 if residual is None else residual)).to(x.dtype)


def spread(own: RoundMetadata, drafts: Tensor) -> None:
    rows = own.rows.unflatten(1, (-1, own.width))
    rows[0], rows[1], rows[2] = 0, -1, 0
    for sequence, (token, slot, position, _) in enumerate(own.sequences.T.tolist()):
        end, most = own.limits[sequence, :2].tolist()
        taken = [token, *drafts[:most, sequence].clamp_min(0).tolist()][: end - position]
        for index, each in enumerate(taken if slot >= 0 else ()):
            rows[:, sequence, index] = rows.new_tensor([each, slot, position + index])


def accept(
    own: RoundMetadata, drafts: Tensor, choices: OutputRing, sampler: Sampler | None, ring: OutputRing
) -> Tensor:
    accepted = []
    for sequence, (token, slot, position, turn) in enumerate(own.sequences.T.tolist()):
        (end, _, floats, *stops), first = own.limits[sequence].tolist(), sequence * own.width
        live = int((own.rows[1, first : first + own.width] >= 0).sum())
        ring.tokens[turn, first : first + own.width], count, ends = NOT_TAKEN, 0, slot < 0
        for row, choice in enumerate(choices.tokens[0, first : first + live].tolist(), first):
            ring.tokens[turn, row], ring.logprobs[turn, row, :floats] = (
                choice,
                choices.logprobs[0, row, :floats],
            )
            if sampler and sampler.marked[slot] and choice != NO_TOKEN:
                sampler.marks[slot, choice] += Mark.COUNTED
            count += 1
            ends = choice in (NO_TOKEN, *stops) or position + count == end
            if ends or count == live or choice != drafts[count - 1, sequence]:
                break
        advanced = *((token, -1) if ends else (choice, slot)), position + count, (turn + 1) % len(ring.tokens)
        own.sequences[:, sequence] = own.sequences.new_tensor(advanced)
        accepted.append([slot, first, count])
    return drafts.new_tensor(accepted)
