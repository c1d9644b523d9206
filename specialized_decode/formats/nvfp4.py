"""NVFP4 weights: E2M1, with an E4M3 scale for every 16 and an FP32 scale for the matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._arithmetic import ceil_div
from .base import Stored
from .quantized import Quantized, Scales, nibbles, spread

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Nvfp4(Quantized):
    """weight = code x scale x global scale, or over it if that `divides`.

    A global scale serves `global_rows`, or all if None. A byte's first column is in its lowest bits.
    """

    global_rows: int | None = None
    divides: bool = False

    name = "nvfp4"
    struct = "Nvfp4"
    bits = 4
    input_unit = 64

    def stored(self, outputs: int, inputs: int) -> tuple[Stored, ...]:
        return (
            Stored("codes", (outputs, inputs // 2), "uint8"),
            Stored("scales", (outputs, ceil_div(inputs, 16)), "float8_e4m3fn"),
            Stored("global scales", (ceil_div(outputs, self.global_rows or outputs), 1), "float32"),
        )

    def rows_of(self) -> tuple[int | None, ...]:
        return 1, 1, self.global_rows

    def values(self, tensors: Sequence["Tensor"]) -> "Tensor":
        import torch

        codes = nibbles(tensors[0])
        # E2M1's bits, in the places that they have in E4M3, stand for 2**-6 times their value.
        values = (codes >> 3 << 7 | (codes & 7) << 2).view(torch.float8_e4m3fn).float() * 64
        values *= spread(tensors[1], codes.shape, (1, 16))
        overall = spread(tensors[2], codes.shape, (self.global_rows, None))
        return values / overall if self.divides else values * overall

    def struct_for(self, inputs: int) -> str:
        return f"{self.struct}<{self.global_rows or 0:d}, {self.divides:d}, {self._scales(inputs).unit}>"

    def scale_bytes(self, rows: int, inputs: int, depth: int) -> int:
        overall = Scales(4, 4, self.global_rows)
        return self._scales(inputs, depth).shared_bytes(rows) + overall.shared_bytes(rows)

    def _scales(self, inputs: int, depth: int = 1) -> Scales:
        return Scales(depth * self.panel_k // 16, inputs // 16)

    def __str__(self) -> str:
        return self.name
