"""Launches csrc/formats/expand.cu."""

import ctypes

import torch
from torch import Tensor

from .. import jit
from .._arithmetic import ceil_div
from ..matrices import QuantizedMatrix
from ._launching import address, describe, fields
from ._matrices import UNFUSED, Pointers, pointers, struct_of

_ROWS, _WARPS = 32, 4


class _Params(ctypes.Structure):
    _fields_ = (("matrix", Pointers), ("out", ctypes.c_void_p), *fields(ctypes.c_int, "n k"))


def expand(matrix: QuantizedMatrix, dtype: torch.dtype) -> Tensor:
    """The matrix in BF16 or FP16."""
    (n, k), own = matrix.shape, matrix.format
    kernel = describe(
        "expand",
        _Params,
        threads=32 * _WARPS,
        shared_bytes=_WARPS * (own.panel_bytes(_ROWS, k) + 8 * (2 * own.panel_k + 16)),
        dtype=dtype,
        Weights=struct_of(own, k),
        kRows=_ROWS,
        kTokens=1,
        kGated=False,
        **UNFUSED,
    )
    out = torch.empty(n, k, dtype=dtype, device=matrix.device)
    blocks = ceil_div(ceil_div(n, _ROWS) * ceil_div(k, own.panel_k), _WARPS)
    jit.launch(kernel, _Params(pointers(matrix), address(out), n, k), (blocks,), out.device, overlap=False)
    return out
