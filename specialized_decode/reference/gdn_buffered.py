"""One token of Gated DeltaNet that buffers its update to the state, and flushing such updates."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..operands import BufferedState, GdnState, GdnWeights, UpdateBuffer
from .gdn_prefill import run_sequence


def _updated(recurrent: Tensor, updates: Tensor) -> Tensor:
    """Of one slot. `updates` are [key heads, count, floats]."""
    heads, value_dim, key_dim = recurrent.shape
    group = heads // len(updates)
    for update in updates.unbind(1):
        k, delta, decay = update.tensor_split([key_dim, key_dim + group * value_dim], dim=1)
        k, decay = k.repeat_interleave(group, dim=0), decay[:, :group].reshape(heads, 1, 1)
        recurrent = recurrent * decay + delta.reshape(heads, value_dim, 1) * k[:, None]
    return recurrent


def gdn_buffered(
    inputs: Sequence[Tensor], weights: GdnWeights, held: BufferedState, slots: Tensor, out: Tensor
) -> None:
    (qkv, a, b, z), (recurrent, conv), (updates, counts) = inputs, *held
    assert conv is not None
    (_, heads, value_dim, key_dim), (_, key_heads, room, _) = recurrent.shape, updates.shape
    out.zero_()
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        one, count = slice(row, row + 1), int(counts[slot, 0])
        own = GdnState(_updated(recurrent[slot], updates[slot, :, :count])[None].clone(), conv[slot][None])
        steps = recurrent.new_empty(1, heads, key_dim + value_dim + 4)
        out[one] = run_sequence(qkv[one], a[one], b[one], z[one], weights, own, 0, 0, steps)
        if count == room:
            recurrent[slot] = own.recurrent[0]
        else:
            k, delta, decay, _ = steps[0].unflatten(0, (key_heads, -1)).split([key_dim, value_dim, 1, 3], 2)
            update = torch.cat([k[:, 0], delta.flatten(1), decay.flatten(1)], dim=1)
            updates[slot, :, count, : update.shape[1]] = update
        counts[slot] = (count + 1) % (room + 1)


def gdn_flush(states: Sequence[GdnState], buffer: UpdateBuffer, slots: Tensor) -> None:
    for (recurrent, _), updates, counts in zip(states, *buffer, strict=True):
        for slot in slots.tolist():
            recurrent[slot] = _updated(recurrent[slot], updates[slot, :, : int(counts[slot, 0])])
            counts[slot] = 0
