"""Several tokens of Gated DeltaNet that leave a pending update and no state, and applying some of that
pending update.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..operands import FIRST_HOST_SLOT, DecodeMetadata, GdnState, GdnWeights, HostGdnState, PendingUpdate
from .gdn_prefill import run_sequence
from .glue import widen


def gdn_verify(
    inputs: Sequence[Tensor],
    weights: GdnWeights,
    state: GdnState,
    pending: PendingUpdate,
    rows: DecodeMetadata,
    out: Tensor,
) -> None:
    qkv, a, b, z = inputs
    pending.inputs.copy_(qkv)
    for first, slot in list(enumerate(rows.slots.tolist()))[:: rows.width]:
        own = slice(first, first + rows.width)
        out[own] = (
            run_sequence(qkv[own], a[own], b[own], z[own], weights, state, slot, -1, pending.steps[own])
            if slot >= 0
            else 0
        )


def gdn_snapshots(
    inputs: Sequence[Tensor], weights: GdnWeights, held: HostGdnState, width: int, out: Tensor
) -> None:
    (qkv, a, b, z), (recurrent, conv) = inputs, held.state
    assert conv is not None and weights.conv_weight is not None and held.accepted is not None
    history = weights.conv_weight.shape[1] - 1
    out.zero_()
    for first, slots, accepted in zip(
        range(0, len(out), width), held.slots.tolist(), held.accepted.tolist(), strict=False
    ):
        if min(slots[0], slots[accepted - 1]) < FIRST_HOST_SLOT:
            continue
        old = conv[slots[0], :, accepted - 1 : accepted - 1 + history].clone()
        own = GdnState(widen(recurrent[slots[accepted - 1]])[None].clone(), old[None].clone())
        for row, slot in zip(range(first, first + width), slots, strict=False):
            one = slice(row, row + 1)
            out[one] = run_sequence(qkv[one], a[one], b[one], z[one], weights, own, 0, 0)
            if slot >= FIRST_HOST_SLOT:
                recurrent[slot] = own.recurrent[0]
        conv[slots[0], :, : history - 1 + width] = torch.cat([old[:, 1:], qkv[first : first + width].T], 1)


def gdn_accept(states: Sequence[GdnState], pending: PendingUpdate, accepted: Tensor) -> None:
    for (recurrent, conv), steps, inputs in zip(states, *pending, strict=True):
        assert conv is not None
        for slot, first, count in (each for each in accepted.tolist() if each[2]):
            for step in steps[first : first + count]:
                k, delta, decay, _ = step.split([recurrent.shape[3], recurrent.shape[2], 1, 3], dim=1)
                recurrent[slot] = recurrent[slot] * decay[:, None] + delta[:, :, None] * k[:, None]
            conv[slot] = torch.cat([conv[slot], inputs[first : first + count].T], dim=1)[:, count:]
