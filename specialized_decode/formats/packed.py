"""Packed weights: BF16 in 12 bits, with nothing lost. csrc/formats/packing.cuh has the layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._arithmetic import ceil_div
from .base import PANEL_K, Format, Stored

if TYPE_CHECKING:
    from torch import Tensor

    from ..tactics import Shape

_BASES_BYTES = 128
_NO_OUTLIER = 2**32 - 1
_TALLEST = 48


@dataclass(frozen=True)
class Packed12(Format):
    """One tensor for all the matrices, in tiles of `rows`."""

    rows: int

    name = "packed"
    struct = "Packed"
    bits = 12  # bases and outliers add about a thousandth
    in_tiles = True

    MAX_INPUTS = 2**16  # a tile's outliers are sorted in shared memory
    WEIGHTS_AN_OUTLIER = 256  # that a tile has room for; SmolLM2's fullest tile has one in 1,400

    @classmethod
    def for_shape(cls, shape: "Shape", sms: int) -> "Packed12":
        """Chooses the tiles' height. One copy serves every token count, so it is not planned.

        Of the heights that share the rows out evenly, tall ones measure best, provided that a block has two
        tiles or better three.
        """
        each = {rows: ceil_div(shape.tiles(rows), sms) for rows in range(8, _TALLEST + 1, 4)}
        least = min(count * rows for rows, count in each.items())
        even = [rows for rows in each if each[rows] * rows <= 1.04 * least]
        return cls(max(even, key=lambda rows: (rows >= 16, min(each[rows], 3 if rows >= 32 else 2), rows)))

    def capacity(self, shape: "Shape") -> int:
        """The length of a tile's list of outliers."""
        return 128 * (1 + self.rows * shape.inputs // (128 * self.WEIGHTS_AN_OUTLIER))

    def tensors(self, shape: "Shape") -> tuple[Stored, ...]:
        return (Stored("tiles", (shape.tiles(self.rows), sum(self._sections(shape))), "uint8"),)

    def constants(self, shape: "Shape") -> dict[str, int]:
        # A warp's registers hold twice as many outliers as a tile of trained weights has: about one in 7,000.
        held = next((held for held in (1, 2) if 32 * held * 3500 >= self.rows * shape.inputs), 4)
        return {
            "kInputs": shape.inputs,
            "kCapacity": self.capacity(shape),
            "kTileBytes": sum(self._sections(shape)),
            "kHeld": held,
        }

    def dequantize(self, shape: "Shape", tensors: Sequence["Tensor"]) -> tuple["Tensor", ...]:
        import torch

        (tiles,), rows = tensors, self.rows
        shifts = torch.arange(0, 32, 8, device=tiles.device)
        bases, listed, panels = tiles.long().split(self._sections(shape), dim=1)
        lows, codes = panels.unflatten(1, (-1, self.panel_bytes(rows, shape.inputs))).split(
            [rows * 64, rows * 32], dim=2
        )

        # The axes are tile, panel, row, lane, word and byte.
        joined = (codes.unflatten(2, (rows, 4, 2, 4)) << shifts).sum(-1)
        words = torch.stack([joined, joined << 4 | joined >> 28], -1).flatten(-2)
        base = bases[:, [row % 8 * 8 + row // 8 for row in range(rows)]]
        highs = (words[..., None] >> shifts & 0x87) + base[:, None, :, None, None, None]

        entries = (listed.unflatten(1, (-1, 4)) << shifts).sum(-1)
        tile, index = (entries != _NO_OUTLIER).nonzero(as_tuple=True)
        entry = entries[tile, index]
        row = (entry >> 17 & 7) * 8 + (entry >> 12 & 7)
        highs[tile, entry >> 20, row, entry >> 10 & 3, entry >> 15 & 3, entry >> 8 & 3] ^= entry & 0xFF

        bits = (highs << 8 | lows.reshape(highs.shape)).unflatten(-1, (2, 2)).permute(0, 2, 1, 4, 5, 3, 6)
        values = bits.flatten(2)[..., : shape.inputs].to(torch.int16).view(torch.bfloat16)
        halves = [half.flatten(0, 1)[: shape.width] for half in values.chunk(1 + shape.gated, dim=1)]
        return tuple(torch.cat(halves).split(list(shape.outputs)))

    def _sections(self, shape: "Shape") -> list[int]:
        """The bytes of a tile's bases, outliers and panels."""
        panels = ceil_div(shape.inputs, PANEL_K) * self.panel_bytes(self.rows, shape.inputs)
        return [_BASES_BYTES, 4 * self.capacity(shape), panels]
