"""INT4 weights in groups along K, with or without zero points."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._arithmetic import ceil_div
from ..errors import UnsupportedError
from .base import DTYPE_BYTES, Stored
from .quantized import SCALE_TYPES, Quantized, Scales, nibbles, spread

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Int4(Quantized):
    """weight = (code - zero point) x scale, where the zero point is 8 without `zeros`.

    A word of codes holds eight columns, and one of zero points eight rows, the first in its lowest bits. The
    last group of a row may be short.
    """

    group: int = 128
    zeros: bool = False
    scale_dtype: str = "bfloat16"

    name = "int4"
    struct = "Int4"
    bits = 4
    input_unit = 32

    GROUPS = (32, 64, 128)

    def stored(self, outputs: int, inputs: int) -> tuple[Stored, ...]:
        groups = ceil_div(inputs, self.group)
        return (
            Stored("codes", (outputs, inputs // 8), "int32"),
            Stored("scales", (outputs, groups), self.scale_dtype),
            *[Stored("zero points", (ceil_div(outputs, 8), groups), "int32")] * self.zeros,
        )

    def rows_of(self) -> tuple[int | None, ...]:
        return (1, 1, 8) if self.zeros else (1, 1)

    def values(self, tensors: Sequence["Tensor"]) -> "Tensor":
        codes, block = nibbles(tensors[0]).float(), (1, self.group)
        zeros = spread(nibbles(tensors[2].T).T[: len(codes)], codes.shape, block) if self.zeros else 8
        return (codes - zeros) * spread(tensors[1], codes.shape, block)

    def check_inputs(self, inputs: int) -> None:
        super().check_inputs(inputs)
        if self.group not in self.GROUPS:
            raise UnsupportedError(f"its groups have {self.group} weights, not 32, 64 or 128")

    def struct_for(self, inputs: int) -> str:
        scale, unit = SCALE_TYPES[self.scale_dtype], self._scales(inputs).unit
        return f"{self.struct}<{scale}, {self.group:d}, {self.zeros:d}, {unit}>"

    def scale_bytes(self, rows: int, inputs: int, depth: int) -> int:
        zeros = Scales(4 * depth * self.panel_k // self.group, 4, served=8)
        return self._scales(inputs, depth).shared_bytes(rows) + self.zeros * zeros.shared_bytes(rows)

    def _scales(self, inputs: int, depth: int = 1) -> Scales:
        size = DTYPE_BYTES[self.scale_dtype]
        return Scales(size * depth * self.panel_k // self.group, size * ceil_div(inputs, self.group))

    def __str__(self) -> str:
        return f"int4 in groups of {self.group}" + " with zero points" * self.zeros
