"""FP8 weights, E4M3, with a scale for each block, channel or tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._arithmetic import ceil_div
from .base import DTYPE_BYTES, Stored
from .quantized import SCALE_TYPES, Quantized, Scales, spread

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Fp8(Quantized):
    """weight = code x scale. A scale serves `scale_rows`, or all if None; with `by_block`, 128 columns."""

    scale_rows: int | None = 128
    by_block: bool = True
    scale_dtype: str = "float32"

    name = "fp8"
    struct = "Fp8"
    bits = 8
    input_unit = 16

    def stored(self, outputs: int, inputs: int) -> tuple[Stored, ...]:
        size = ceil_div(outputs, self.scale_rows or outputs), ceil_div(inputs, 128) if self.by_block else 1
        return Stored("codes", (outputs, inputs), "float8_e4m3fn"), Stored("scales", size, self.scale_dtype)

    def rows_of(self) -> tuple[int | None, ...]:
        return 1, self.scale_rows

    def values(self, tensors: Sequence["Tensor"]) -> "Tensor":
        codes, scales = tensors
        return codes.float() * spread(scales, codes.shape, (self.scale_rows, 128 if self.by_block else None))

    def struct_for(self, inputs: int) -> str:
        scale, unit = SCALE_TYPES[self.scale_dtype], self._scales(inputs).unit
        return f"{self.struct}<{scale}, {self.scale_rows or 0:d}, {self.by_block:d}, {unit}>"

    def scale_bytes(self, rows: int, inputs: int, depth: int) -> int:
        return self._scales(inputs, depth).shared_bytes(rows)

    def _scales(self, inputs: int, depth: int = 1) -> Scales:
        taken = DTYPE_BYTES[self.scale_dtype] * (depth if self.by_block else 1)
        return Scales(taken, self.stored(1, inputs)[1].nbytes, self.scale_rows)

    def __str__(self) -> str:
        kind = "block" if self.by_block else "channel" if self.scale_rows == 1 else "tensor"
        return f"fp8 by {kind}"
