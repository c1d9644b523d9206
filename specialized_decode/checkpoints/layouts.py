"""How files hold one quantized matrix, and the way between that and the rows that the kernels read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from .._arithmetic import ceil_div
from ..errors import UnsupportedError
from ..formats import Fp8, Int4, Nvfp4, Quantized, Stored
from ..formats.quantized import SCALE_TYPES, nibbles
from .shards import Header

EIGHTS = -0x77777778  # a word of eight zero points of 8, which is what symmetric weights have
_ONES = 0x11111111
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of each of a word's eight rows
_PIECE = 2**24  # weights that are unpacked at once


@dataclass(frozen=True)
class Layout:
    """Tensors that lie as the kernels read them. `roles` are the ends of their names, the codes first."""

    format: Quantized
    roles: tuple[str, ...]

    def stored(self, outputs: int, inputs: int) -> tuple[Stored, ...]:
        """The tensors in a file, each named by its role."""
        own = self.format.stored(outputs, inputs)
        return tuple(each._replace(name=role) for each, role in zip(own, self.roles, strict=True))

    def with_scales(self, header: Header | None) -> "Layout":
        """The layout with the dtype that a file's scales have, where the format allows it."""
        if header and header.dtype in SCALE_TYPES and isinstance(self.format, Fp8 | Int4):
            return replace(self, format=replace(self.format, scale_dtype=header.dtype))
        return self

    def check_size(self, outputs: int, inputs: int) -> None:
        unit = {"int4": 8, "nvfp4": 16}.get(self.format.name, 1)
        if inputs % unit:
            raise UnsupportedError(f"its {inputs} input features are not a multiple of {unit}")

    def stacked(self, rows: int) -> Quantized:
        """The format of several matrices of so many rows, one below another."""
        own = self.format
        if isinstance(own, Nvfp4):
            return replace(own, global_rows=rows)
        if isinstance(own, Fp8):
            height = own.scale_rows or rows
            return replace(own, scale_rows=1 if rows % height else height)
        if isinstance(own, Int4) and own.zeros and rows % 8:
            raise UnsupportedError(f"it has zero points, and its {rows} rows are not a multiple of 8")
        return own

    def to_rows(self, tensors: Sequence[Tensor], outputs: int, inputs: int) -> tuple[Tensor, ...]:
        pairs = zip(tensors, self.format.stored(outputs, inputs), strict=True)
        return tuple(tensor.view(stored.size) for tensor, stored in pairs)

    def from_rows(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(tensors)


@dataclass(frozen=True)
class Gptq(Layout):
    """The words of `Int4`, transposed.

    Its first version stores each zero point less one. For a zero point of 0, GPTQModel borrows from the next
    in the word, and the others wrap around.
    """

    roles: tuple[str, ...] = ("qweight", "scales", "qzeros")
    less_one: Literal["no", "wrapping", "borrowing"] = "no"

    def stored(self, outputs: int, inputs: int) -> tuple[Stored, ...]:
        return tuple(each._replace(size=each.size[::-1]) for each in super().stored(outputs, inputs))

    def to_rows(self, tensors: Sequence[Tensor], outputs: int, inputs: int) -> tuple[Tensor, ...]:
        codes, scales, zeros = tensors
        return codes.T.contiguous(), scales.T.contiguous(), self._moved(zeros, 1).T.contiguous()

    def from_rows(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        codes, scales, zeros = (each.T.contiguous() for each in tensors)
        return codes, scales, self._moved(zeros, -1)

    def _moved(self, zeros: Tensor, step: int) -> Tensor:
        if self.less_one == "wrapping":
            return _words((nibbles(zeros) + step % 16) & 15)
        return zeros + step * _ONES if self.less_one == "borrowing" else zeros


@dataclass(frozen=True)
class Awq(Gptq):
    """As GPTQ, but a word of codes holds eight rows, and all words have theirs in AWQ's order."""

    def stored(self, outputs: int, inputs: int) -> tuple[Stored, ...]:
        codes, *others = super().stored(outputs, inputs)
        return codes._replace(size=(inputs, ceil_div(outputs, 8))), *others

    def check_size(self, outputs: int, inputs: int) -> None:
        super().check_size(outputs, inputs)
        if outputs % 8:
            raise UnsupportedError(f"its {outputs} output features are not a multiple of 8")

    def to_rows(self, tensors: Sequence[Tensor], outputs: int, inputs: int) -> tuple[Tensor, ...]:
        codes, scales, zeros = tensors
        rows, width = codes.new_empty(outputs, inputs // 8), ceil_div(_PIECE, 8 * inputs)
        for piece, target in zip(codes.split(width, dim=1), rows.split(8 * width), strict=True):
            target.copy_(_words(_from_awq(nibbles(piece)).T))
        return rows, scales.T.contiguous(), _words(_from_awq(nibbles(zeros))).T.contiguous()

    def from_rows(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        codes, scales, zeros = tensors
        pieces = codes.split(8 * ceil_div(_PIECE, 64 * codes.shape[1]))
        words = torch.cat([_words(_to_awq(nibbles(piece).T)) for piece in pieces], dim=1)
        return words, scales.T.contiguous(), _words(_to_awq(nibbles(zeros.T)))


@dataclass(frozen=True, eq=False)
class Origin:
    """What a file had for one matrix, beside its values, so that it can be written again."""

    layout: Layout
    sizes: Mapping[str, tuple[int, ...]]  # by role
    unused: Mapping[str, Tensor]  # by role; such as the scales of activations
    has_index: str | None = None  # the role of each column's group, which follows from the column


def _from_awq(fields: Tensor) -> Tensor:
    eights = fields.unflatten(-1, (-1, 8))
    return torch.stack([eights[..., place] for place in _AWQ_PLACES], dim=-1).flatten(-2)


def _to_awq(fields: Tensor) -> Tensor:
    eights = fields.unflatten(-1, (-1, 8))
    return torch.stack([eights[..., _AWQ_PLACES.index(place)] for place in range(8)], dim=-1).flatten(-2)


def _words(fields: Tensor) -> Tensor:
    """The inverse of `nibbles`, for int32."""
    return (
        (fields[:, 0::2] | fields[:, 1::2] << 4).contiguous().view(-1).view(torch.int32).view(len(fields), -1)
    )
