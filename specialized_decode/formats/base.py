"""What every weight format provides, and a weight as a format with its tensors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple, TypeVar

from ..errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from ..tactics import Shape

PANEL_K = 64  # columns that a kernel takes at once, of most formats

DTYPE_BYTES = {
    "uint8": 1,
    "float8_e4m3fn": 1,
    "bfloat16": 2,
    "float16": 2,
    "int32": 4,
    "float32": 4,
    "float64": 8,
}


class Stored(NamedTuple):
    """One of a format's tensors."""

    name: str
    size: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.size) * DTYPE_BYTES[self.dtype]


@dataclass(frozen=True)
class Format(ABC):
    """A way to store the matrices of a shape. A subclass's fields are its parameters."""

    name: ClassVar[str]
    struct: ClassVar[str]  # in its header
    bits: ClassVar[int]  # of a weight, without what its row or group shares
    # Whether it is one tensor of tiles, each in the order in which it is read. Otherwise it is in rows.
    in_tiles: ClassVar[bool] = False
    panel_k: ClassVar[int] = PANEL_K
    row_unit: ClassVar[int] = 2  # of which a tile has a multiple of rows, from each half if it is gated

    @classmethod
    def header(cls) -> str:
        return f"formats/{cls.name}.cuh"

    @abstractmethod
    def tensors(self, shape: "Shape") -> tuple[Stored, ...]:
        """Its tensors, in the order in which a `Weight` holds them."""

    @abstractmethod
    def dequantize(self, shape: "Shape", tensors: Sequence["Tensor"]) -> tuple["Tensor", ...]:
        """Each matrix as [outputs, inputs], in plain torch. These are the values that a kernel multiplies."""

    def struct_for(self, inputs: int) -> str:
        """Its struct, with any template arguments."""
        return self.struct

    def constants(self, shape: "Shape") -> dict[str, int]:
        """The constants that its header needs."""
        return {}

    def nbytes(self, shape: "Shape") -> int:
        return sum(stored.nbytes for stored in self.tensors(shape))

    def panel_bytes(self, rows: int, inputs: int) -> int:
        """The shared memory for a panel's weights."""
        return rows * self.panel_k * self.bits // 8

    def check(self, shape: "Shape", tensors: Sequence["Tensor"]) -> None:
        """Raises `InputError`, with its name, for a tensor that is missing or is not what a kernel reads."""
        check_stored(self, self.tensors(shape), tensors)


def check_stored(stored_as: Format, expected: Sequence[Stored], tensors: Sequence["Tensor"]) -> None:
    """A single value may have any shape, and a column may be flat."""
    if len(tensors) != len(expected):
        names = ", ".join(stored.name for stored in expected)
        raise InputError(f"a {stored_as.name} weight has the tensors {names}, but there are {len(tensors)}")
    for (name, size, dtype), tensor in zip(expected, tensors, strict=True):
        found = str(tensor.dtype).removeprefix("torch.")
        if found != dtype or (*tensor.shape, *[1] * (len(size) - tensor.dim())) != size:
            raise InputError(f"{name} must be {dtype} {list(size)}, not {found} {list(tensor.shape)}")
        if not tensor.is_contiguous():
            raise InputError(f"{name} must be contiguous")


F = TypeVar("F", bound=Format, covariant=True)


@dataclass(frozen=True, eq=False)
class Weight(Generic[F]):
    """The matrices of a projection, as a format and its tensors."""

    format: F
    tensors: tuple["Tensor", ...]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def clone(self) -> "Weight[F]":
        return Weight(self.format, tuple(tensor.detach().clone() for tensor in self.tensors))
