"""BF16 weights, as the host keeps them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .base import Format, Stored

if TYPE_CHECKING:
    from torch import Tensor

    from ..tactics import Shape


@dataclass(frozen=True)
class Bf16(Format):
    """One tensor for each matrix."""

    name = "bf16"
    struct = "Bf16"
    bits = 16

    def tensors(self, shape: "Shape") -> tuple[Stored, ...]:
        return tuple(
            Stored(f"weight {index}", (outputs, shape.inputs), shape.dtype)
            for index, outputs in enumerate(shape.outputs)
        )

    def dequantize(self, shape: "Shape", tensors: Sequence["Tensor"]) -> tuple["Tensor", ...]:
        return tuple(tensors)
