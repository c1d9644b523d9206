"""A weight matrix: a plain tensor, or a quantized format with its tensors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import torch
from torch import Tensor

from ._arithmetic import ceil_div
from .formats import Quantized, check_stored


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """[outputs, inputs], for activations of `dtype`. It has as much of a tensor's interface as callers need.

    Experts lie one below another in one matrix.
    """

    format: Quantized
    tensors: tuple[Tensor, ...]  # the codes first
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, int]:
        codes = self.tensors[0]
        return len(codes), codes.shape[1] * codes.element_size() * 8 // self.format.bits

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])

    def check(self, outputs: int, inputs: int, names: Sequence[str] = ()) -> None:
        """Raises `InputError` for a tensor that does not fit, by its name among `names` if they are given."""
        expected = self.format.stored(outputs, inputs)
        named = [each._replace(name=name) for each, name in zip(expected, names, strict=False)]
        check_stored(self.format, named or expected, self.tensors)

    def dequantize(self) -> Tensor:
        """All of it in FP32, in plain torch."""
        return self.format.values(self.tensors)

    def rows(self, start: int, stop: int) -> "QuantizedMatrix":
        """A view. It must start where each of the tensors has a new row."""
        views = []
        for tensor, served in zip(self.tensors, self.format.rows_of(), strict=True):
            assert not served or start % served == 0
            views.append(tensor[start // served : ceil_div(stop, served)] if served else tensor)
        return replace(self, tensors=tuple(views))


Matrix = Tensor | QuantizedMatrix
M = TypeVar("M", bound=Matrix)


def format_of(matrix: Matrix) -> Quantized | None:
    return None if isinstance(matrix, Tensor) else matrix.format


def tensors_of(matrix: Matrix) -> tuple[Tensor, ...]:
    return (matrix,) if isinstance(matrix, Tensor) else matrix.tensors


def copy_of(matrix: Matrix) -> Matrix:
    copies = tuple(tensor.detach().clone() for tensor in tensors_of(matrix))
    return copies[0] if isinstance(matrix, Tensor) else replace(matrix, tensors=copies)


def values_of(matrix: Matrix) -> Tensor:
    """Exactly, so in FP32 if it is quantized."""
    return matrix if isinstance(matrix, Tensor) else matrix.dequantize()


def rows_of(matrix: M, start: int, stop: int) -> M:
    """Experts count as one below another."""
    view = matrix.flatten(0, -2)[start:stop] if isinstance(matrix, Tensor) else matrix.rows(start, stop)
    return cast(M, view)


def pieces_of(matrix: M, weights: int) -> Iterator[M]:
    """Its rows, in views of about so many weights."""
    unit = 1 if isinstance(matrix, Tensor) else math.lcm(16, *filter(None, matrix.format.rows_of()))
    height = max(1, weights // (matrix.shape[1] * unit)) * unit
    return (rows_of(matrix, start, start + height) for start in range(0, len(matrix), height))
