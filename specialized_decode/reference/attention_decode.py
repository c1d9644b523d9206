"""One token of attention for each row."""

from torch import Tensor

from ..operands import AttentionWeights, DecodeMetadata, Pages
from .attention_prefill import run_sequence


def attention_decode(
    q: Tensor, k: Tensor, v: Tensor, weights: AttentionWeights, pages: Pages, rows: DecodeMetadata
) -> Tensor:
    out = q.new_zeros(len(q), q.shape[1] // (2 if weights.gated else 1))
    for row, (slot, position) in enumerate(zip(rows.slots.tolist(), rows.positions.tolist(), strict=True)):
        if slot >= 0:
            one = slice(row, row + 1)
            out[one] = run_sequence(q[one], k[one], v[one], weights, pages, slot, position)
    return out
