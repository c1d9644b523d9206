"""LoRA's terms of a projection."""

from collections.abc import Sequence

from torch import Tensor

from ..operands import Projection
from .glue import widen


def add_terms(x: Tensor, projection: Projection, outputs: Sequence[Tensor]) -> None:
    x = widen(x)
    for term, out in zip(projection.low_rank, outputs, strict=False):
        if term:
            out += x @ term.a.to(x.dtype).T @ term.b.to(x.dtype).T * term.scale
