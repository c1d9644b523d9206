"""Attention for the rows of a decode or verify step."""

from torch import Tensor

from ..operands import AttentionWeights, DecodeMetadata, Pages
from .attention_prefill import append, run_sequence


def attention_decode(
    q: Tensor, k: Tensor, v: Tensor, weights: AttentionWeights, pages: Pages, rows: DecodeMetadata
) -> Tensor:
    out = q.new_zeros(len(q), q.shape[1] // (2 if weights.gated else 1))
    slots, positions = rows.slots.tolist(), rows.positions.tolist()
    for first in range(0, len(q), rows.width):
        live = [row for row in range(first, first + rows.width) if slots[row] >= 0]
        # Row by row where it can, since a later one may hold NaN.
        for own in [[row] for row in live] if weights.causal else filter(None, [live]):
            inputs, cos_sin = (q[own], k[own], v[own]), None if rows.cos_sin is None else rows.cos_sin[own]
            out[own] = run_sequence(*inputs, weights, pages, slots[first], positions[own[0]], cos_sin=cos_sin)
    return out


def attention_append(
    k: Tensor, v: Tensor, weights: AttentionWeights, pages: Pages, rows: DecodeMetadata
) -> None:
    live = rows.slots >= 0
    append(k[live], v[live], weights, pages, rows.slots[live], rows.positions[live])
