"""What the quantized formats share. Each lies in rows, as compressed-tensors has it, and is read in place."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from .._arithmetic import ceil_div
from ..errors import UnsupportedError
from .base import Format, Stored

if TYPE_CHECKING:
    from torch import Tensor

    from ..tactics import Shape

SCALE_TYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "float"}  # with their names in csrc


@dataclass(frozen=True)
class Quantized(Format):
    """A matrix is its codes, its scales, and in some formats one more tensor.

    A projection may end with matrices that are not quantized.
    """

    panel_k = 128
    row_unit = 8
    input_unit: ClassVar[int]  # of which the kernels take any multiple of inputs

    @abstractmethod
    def stored(self, outputs: int, inputs: int) -> tuple[Stored, ...]:
        """The tensors of one matrix."""

    @abstractmethod
    def rows_of(self) -> tuple[int | None, ...]:
        """For each tensor, the rows of the matrix that one of its rows serves; None for all."""

    @abstractmethod
    def values(self, tensors: Sequence["Tensor"]) -> "Tensor":
        """One matrix in FP32, in plain torch. These are the values that a kernel multiplies."""

    @abstractmethod
    def scale_bytes(self, rows: int, inputs: int, depth: int) -> int:
        """The shared memory for what a stage of `depth` panels has beside its codes."""

    def check_inputs(self, inputs: int) -> None:
        """Raises `UnsupportedError` if the kernels cannot read such a matrix."""
        if inputs % self.input_unit:
            raise UnsupportedError(
                f"its {inputs} input features are not a multiple of {self.input_unit}, as {self.name} needs"
            )

    def matrix_bytes(self, outputs: int, inputs: int) -> int:
        return sum(each.nbytes for each in self.stored(outputs, inputs))

    def tensors(self, shape: "Shape") -> tuple[Stored, ...]:
        quantized = (
            each for outputs in shape.quantized_outputs for each in self.stored(outputs, shape.inputs)
        )
        plain = (Stored("weight", (outputs, shape.inputs), shape.dtype) for outputs in shape.plain_outputs)
        return *quantized, *plain

    def dequantize(self, shape: "Shape", tensors: Sequence["Tensor"]) -> tuple["Tensor", ...]:
        each, end = len(self.rows_of()), len(tensors) - len(shape.plain_outputs)
        return *(self.values(tensors[at : at + each]) for at in range(0, end, each)), *tensors[end:]

    def constants(self, shape: "Shape") -> dict[str, int]:
        return {"kPlainParts": len(shape.plain_outputs), "kDepth": 1, "kStaged": False}

    def panel_bytes(self, rows: int, inputs: int) -> int:
        return super().panel_bytes(rows, inputs) + 16 * ceil_div(self.scale_bytes(rows, inputs, 1), 16)


class Scales(NamedTuple):
    """`Scales` of csrc/formats/scales.cuh. A stage has `taken` bytes of each row of `pitch` bytes."""

    taken: int
    pitch: int
    served: int | None = 1  # the rows of weights that a row of them serves; None for all

    @property
    def unit(self) -> int:
        """The widest copy that every row allows."""
        return math.gcd(self.pitch, 16)

    def shared_bytes(self, rows: int) -> int:
        words = ceil_div(self.taken, 4) if self.unit >= 4 else ceil_div(self.taken + 2, 4) + 1
        return 4 * words * (rows if (self.served or 0) % 8 else rows // 8)


def spread(scales: "Tensor", size: Sequence[int], block: Sequence[int | None]) -> "Tensor":
    """FP32 scales that broadcast against a matrix of `size`, where each serves a `block`. None is all."""
    scales = scales.float().reshape(-1, ceil_div(size[1], block[1] or size[1]))
    for axis, (length, step) in enumerate(zip(size, block, strict=True)):
        if step and step > 1:
            scales = scales.repeat_interleave(step, axis).narrow(axis, 0, length)
    return scales


def nibbles(words: "Tensor") -> "Tensor":
    """The 4-bit fields of each element, the lowest first, along the last axis."""
    import torch

    data = words.unsqueeze(-1).view(torch.uint8).flatten(-2)
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)
