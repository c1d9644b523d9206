"""Launches csrc/moe/experts_grouped.cu."""

import ctypes

import torch
from torch import Tensor

from .. import jit
from .._arithmetic import ceil_div
from ..matrices import QuantizedMatrix
from ._launching import address, describe, fields
from ._matrices import UNFUSED, Pointers, pointers, struct_of

_ROWS, _WARPS, _STAGES = 128, 4, 3


class _Params(ctypes.Structure):
    _fields_ = (
        ("matrix", Pointers),
        *fields(ctypes.c_void_p, "x out order bounds experts ends"),
        *fields(ctypes.c_int, "count n k"),
    )


def multiply(x: Tensor, matrix: QuantizedMatrix, order: Tensor, bounds: Tensor, *, gated: bool) -> Tensor:
    """Expert e has the pairs `order[bounds[e] : bounds[e + 1]]`. Gives a row for each pair."""
    own, count, k, pairs = matrix.format, len(bounds) - 1, matrix.shape[1], len(order)
    n, tokens = (
        len(matrix) // count // (1 + gated),
        16 if pairs <= 12 * count else 32 if pairs <= 24 * count else 40,
    )
    stretches = min(pairs, (pairs + (tokens - 1) * count) // tokens)
    ends = ((bounds.diff() + (tokens - 1)) // tokens).cumsum(0, dtype=torch.int32)
    places = torch.arange(stretches, dtype=torch.int32, device=x.device)
    experts, out = torch.searchsorted(ends, places, right=True, out_int32=True), x.new_empty(pairs, n)
    stage = own.panel_bytes(_ROWS, k) + tokens * 2 * own.panel_k
    stages = min(_STAGES, jit.gpu_of(x.device).shared_per_block // stage)
    kernel = describe(
        "experts_grouped",
        _Params,
        threads=32 * _WARPS,
        shared_bytes=max(stages * stage, 4 * tokens * (_ROWS + 4)),
        dtype=x.dtype,
        Weights=struct_of(own, k),
        kRows=_ROWS,
        kTokens=tokens,
        kStages=stages,
        kGated=gated,
        kPairsARow=pairs // len(x),
        **UNFUSED,
    )
    params = _Params(pointers(matrix), *map(address, (x, out, order, bounds, experts, ends)), count, n, k)
    jit.launch(kernel, params, (stretches, ceil_div(n, _ROWS // (1 + gated))), x.device, overlap=False)
    return out
