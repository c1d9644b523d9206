"""What a tactic is given for a launch, and what it gives back."""

import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from .shape import MAX_PARTS

if TYPE_CHECKING:
    from torch import Tensor

    from ..jit import Gpu
    from ..operands import Projection
    from .base import Tactic


TensorMap = ctypes.c_ubyte * 128


class LowRankOperands(ctypes.Structure):
    """`LowRank` of csrc/gemm/projection.cuh."""

    _fields_ = (
        ("shrunk", ctypes.c_void_p),
        ("b", ctypes.c_void_p * MAX_PARTS),
        ("rank", ctypes.c_int * MAX_PARTS),
    )


class Operands(ctypes.Structure):
    """The parameters that all projection kernels share, as csrc/gemm/projection.cuh has them."""

    _fields_ = (
        *((name, ctypes.c_void_p * MAX_PARTS) for name in ("weight", "bias")),
        *((name, ctypes.c_void_p) for name in ("x", "norm", "residual", "out", "candidates")),
        *((name, ctypes.c_int64) for name in ("x_stride", "out_stride")),
        ("first_column", ctypes.c_int * MAX_PARTS),
        *((name, ctypes.c_int) for name in ("n", "k")),
        ("eps", ctypes.c_float),
        ("chained", ctypes.c_int),
        *((name, ctypes.c_void_p * MAX_PARTS) for name in ("scales", "extra")),
        ("low_rank", LowRankOperands),
    )


class Call(NamedTuple):
    """One call of a projection, from which a tactic makes its kernel's parameters."""

    operands: Operands
    x: "Tensor"
    projection: "Projection"
    following: "tuple[Projection, Tactic] | None"
    gpu: "Gpu"
    tensor_map: Callable[..., bytes]  # `jit.tensor_map`

    def boxes(
        self, matrix: "Tensor", rows: int, panels: int, line_bytes: int = 128
    ) -> ctypes.Array[ctypes.c_ubyte]:
        """A matrix's map, as a field of the parameters."""
        return TensorMap.from_buffer_copy(self.tensor_map(matrix, rows, panels, line_bytes))


class Variant(NamedTuple):
    """How a tactic's kernel is compiled, beside what the shape and the format say."""

    params: type[ctypes.Structure]
    warps: int
    constants: dict[str, int]
    cluster: int = 1
