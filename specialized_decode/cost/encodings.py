"""The size of a quantized matrix, for any format that a config may describe."""

from dataclasses import dataclass
from typing import Protocol

from .._arithmetic import ceil_div
from ..errors import InputError
from .fields import Fields

WHOLE = 2**62  # a group that spans any row or column


class Encoding(Protocol):
    """A `Grouped`, or one of the formats that our kernels read."""

    def matrix_bytes(self, outputs: int, inputs: int) -> int: ...


@dataclass(frozen=True)
class Grouped:
    """Values of `bits`, and for each group of them `group_bits` of scale and zero point."""

    bits: int
    group_bits: float
    group_columns: int = WHOLE
    group_rows: int = 1
    column_bits: int = 0  # GPTQ's index of each column's group
    matrix_bits: int = 0  # NVFP4's global scale

    def matrix_bytes(self, outputs: int, inputs: int) -> int:
        groups = ceil_div(outputs, self.group_rows) * ceil_div(inputs, self.group_columns)
        beside = groups * self.group_bits + inputs * self.column_bits + self.matrix_bits
        return int(outputs * inputs * self.bits + beside) // 8


NVFP4 = Grouped(4, 8, 16, matrix_bits=32)
MXFP4 = Grouped(4, 8, 32)


def uncountable(what: str) -> InputError:
    return InputError(f"cannot count the stored size of weights with {what}")


def group_size(config: Fields, default: int) -> int:
    size = config.size("group_size", default, least=-1)
    return size if size > 0 else WHOLE


def block_size(config: Fields, key: str) -> tuple[int, int]:
    """The size of a scale's block: columns, then rows."""
    if not isinstance(block := config.get(key), list | tuple) or len(block) != 2:
        raise uncountable(f"the {key} {block!r:.40}")
    return Fields({key: block[1]}).size(key), Fields({key: block[0]}).size(key)
