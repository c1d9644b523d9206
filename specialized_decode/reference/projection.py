"""A fused projection, with no rounding before the last."""

import torch
from torch import Tensor

from ..matrices import pieces_of, values_of
from ..operands import Projection
from .glue import rms_norm, silu_multiply, widen
from .lora import add_terms

_PIECE = 2**22  # weights widened at once: an LM head in FP64 would be four more copies of it


def project(x: Tensor, projection: Projection, out: Tensor, residual: Tensor | None = None) -> None:
    x = rms_norm(widen(x), projection.norm) if projection.norm else widen(x)
    parts = []
    for weight, bias in zip(projection.weights, projection.biases, strict=True):
        product = torch.cat([x @ values_of(rows).to(x.dtype).T for rows in pieces_of(weight, _PIECE)], dim=1)
        parts.append(product if bias is None else product + bias)
    add_terms(x, projection, parts)
    result = silu_multiply(*parts) if projection.gated else torch.cat(parts, dim=1)
    out.copy_(result if residual is None else result + residual)
