"""How a kernel is told of a weight matrix and its format."""

import ctypes
from typing import Any

from .. import jit
from ..formats import Bf16, Format
from ..matrices import Matrix, format_of, tensors_of
from ._launching import address, fields

# The options of csrc/gemm/projection.cuh, for a kernel that fuses nothing into its product.
UNFUSED: dict[str, Any] = {
    **dict.fromkeys(("kNorm", "kNormOffset", "kBias", "kResidual", "kChooses", "kStaged"), False),
    "kParts": 1,
    "kPlainParts": 0,
    "kWidth": 1,
    "kDepth": 1,
}


class Pointers(ctypes.Structure):
    """`Matrix` of csrc/gemm/projection.cuh."""

    _fields_ = fields(ctypes.c_void_p, "codes scales extra")


def pointers(matrix: Matrix | None) -> Pointers:
    return Pointers() if matrix is None else Pointers(*map(address, tensors_of(matrix)))


def stored_as(matrix: Matrix) -> Format:
    return format_of(matrix) or Bf16()


def struct_of(own: Format, inputs: int) -> jit.Struct:
    return jit.Struct(own.header(), own.struct_for(inputs))
