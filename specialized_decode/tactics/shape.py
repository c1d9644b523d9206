"""The shape of a projection."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._arithmetic import ceil_div
from ..errors import UnsupportedError
from ..formats import Bf16, Format, Quantized

if TYPE_CHECKING:
    from .base import Tactic

MAX_PARTS = 4


@dataclass(frozen=True)
class Shape:
    """A projection with what is fused into it.

    `outputs` has one entry for each weight that shares the input.
    """

    outputs: tuple[int, ...]
    inputs: int
    bias: bool = False
    norm: bool = False
    gated: bool = False
    residual: bool = False
    dtype: str = "bfloat16"
    packed_rows: int | None = None  # of a tile, where there is a packed copy of the weights as well
    quantized: Quantized | None = None
    plain_parts: int | None = None  # the last so many weights of a quantized projection are not quantized

    @property
    def width(self) -> int:
        """Outputs a token. A gated projection gives SiLU(first) * second."""
        return self.outputs[0] if self.gated else sum(self.outputs)

    @property
    def format(self) -> Format:
        """The format of the weights themselves, as against a copy."""
        return self.quantized or Bf16()

    @property
    def quantized_outputs(self) -> tuple[int, ...]:
        return self.outputs[: len(self.outputs) - (self.plain_parts or 0)] if self.quantized else ()

    @property
    def plain_outputs(self) -> tuple[int, ...]:
        return self.outputs[len(self.quantized_outputs) :]

    @property
    def weight_bytes(self) -> int:
        return self.format.nbytes(self)

    def bytes_read(self, tactic: "Tactic") -> int:
        if self.quantized:
            return self.weight_bytes
        return sum(self.outputs) * self.inputs * tactic.format_for(self).bits // 8

    def plain_rows(self, rows: int) -> int:
        """Beside quantized weights, a tile of plain ones has as many bytes, and so fewer rows."""
        return rows * self.format.bits // 16

    def tiles(self, rows: int) -> int:
        """The number of tiles, where one may run on from one weight into the next of the same format."""
        if self.quantized and self.plain_parts:
            plain = ceil_div(sum(self.plain_outputs), self.plain_rows(rows))
            return ceil_div(sum(self.quantized_outputs), rows) + plain
        return ceil_div(self.width, rows // 2 if self.gated else rows)

    def tiles_by_part(self, rows: int) -> list[int]:
        """The number of tiles in each weight, where one must lie within a weight."""
        return [self.tiles(rows)] if self.gated else [ceil_div(outputs, rows) for outputs in self.outputs]

    def check(self) -> None:
        """Raises `UnsupportedError` if none of our kernels takes this shape."""
        if self.inputs % 8:
            raise UnsupportedError(f"its {self.inputs} input features are not a multiple of 8")
        if not self.inputs or not all(self.outputs):
            raise UnsupportedError("its weight is empty")
        if len(self.outputs) > MAX_PARTS:
            raise UnsupportedError(f"one launch takes at most {MAX_PARTS} weights")
        if self.quantized:
            self.quantized.check_inputs(self.inputs)
            if self.gated and self.plain_parts:
                raise UnsupportedError("its gate projection is quantized, and its up projection is not")
            if not self.gated and any(outputs % 8 for outputs in self.quantized_outputs[:-1]):
                raise UnsupportedError("it is quantized, and its width is not a multiple of 8")

    def __str__(self) -> str:
        fused = [name for name in ("norm", "bias", "gated", "residual") if getattr(self, name)]
        fused += ["packed"] if self.packed_rows else []
        fused += [self.dtype] if self.dtype == "float16" else []
        fused += (
            [f"{self.quantized}" + f", {self.plain_parts} plain" * bool(self.plain_parts)]
            if self.quantized
            else []
        )
        return " ".join([f"{'+'.join(map(str, self.outputs))} x {self.inputs}", *fused])
