"""One token of Gated DeltaNet for each row."""

from torch import Tensor

from ..operands import GdnState, GdnWeights
from .gdn_prefill import run_sequence


def gdn_decode(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    z: Tensor | None,
    weights: GdnWeights,
    state: GdnState,
    read_slots: Tensor,
    write_slots: Tensor,
    out: Tensor,
    *,
    first_slot: int = 0,
) -> None:
    slots = range(first_slot, min(len(pool) for pool in state if pool is not None))
    for row, (read, write) in enumerate(zip(read_slots.tolist(), write_slots.tolist(), strict=True)):
        one = slice(row, row + 1)
        if read in slots:
            gate = None if z is None else z[one]
            out[one] = run_sequence(
                qkv[one], a[one], b[one], gate, weights, state, read, write if write in slots else -1
            )
        else:
            out[one] = 0
