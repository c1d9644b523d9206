"""Several tokens of Gated DeltaNet that leave a pending update and no state, and applying some of that
pending update.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..operands import DecodeMetadata, GdnState, GdnWeights, PendingUpdate
from .gdn_prefill import run_sequence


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


def gdn_accept(states: Sequence[GdnState], pending: PendingUpdate, accepted: Tensor) -> None:
    for (recurrent, conv), steps, inputs in zip(states, *pending, strict=True):
        assert conv is not None
        for slot, first, count in (each for each in accepted.tolist() if each[2]):
            for step in steps[first : first + count]:
                k, delta, decay, _ = step.split([recurrent.shape[3], recurrent.shape[2], 1, 3], dim=1)
                recurrent[slot] = recurrent[slot] * decay[:, None] + delta[:, :, None] * k[:, None]
            conv[slot] = torch.cat([conv[slot], inputs[first : first + count].T], dim=1)[:, count:]
