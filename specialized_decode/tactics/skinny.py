"""The tactics of csrc/gemm/skinny.cu."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from .._arithmetic import ceil_div
from ..errors import UnsupportedError
from ..formats import PANEL_K, Format, Packed12
from .base import MAX_SKINNY_TOKENS, Tiled, rough_cost, row_unit
from .launch import Call, Operands, Variant
from .mixed import can_mix
from .shape import Shape

if TYPE_CHECKING:
    from torch import Tensor

    from ..jit import Gpu
    from ..operands import Projection

# For each SM. Twice as much, or the same sooner, holds up the next kernel's start and gains little.
_UPCOMING_BYTES = 24 * 1024


class _Upcoming(ctypes.Structure):
    _fields_ = (
        ("start", ctypes.c_void_p),
        *((name, ctypes.c_int) for name in ("stride", "blocks", "warp_bytes")),
    )


class _TileParams(ctypes.Structure):
    _fields_ = (("operands", Operands), ("tiles", ctypes.c_void_p), ("upcoming", _Upcoming))


@dataclass(frozen=True)
class Skinny(Tiled):
    """Tiles of `rows`, `warps` across K, each `stages` panels ahead."""

    rows: int
    warps: int
    stages: int

    kernel = "skinny"
    max_tokens = MAX_SKINNY_TOKENS

    @classmethod
    def candidates(cls, shape: Shape, tokens: int, gpu: "Gpu") -> Iterator[Self]:
        if tokens > cls.max_tokens:
            return
        if shape.quantized:
            yield from cls._quantized_candidates(shape, tokens, gpu)
            return
        for heights in ((8, 12, 16), (20, 24, 28, 32)):
            rows = min(heights, key=lambda rows: rough_cost(shape, tokens, rows, 1, gpu))
            for warps in (4, 8) if shape.inputs >= 8 * PANEL_K else (4,):
                yield from cls._fitting(shape, tokens, rows, warps, gpu)

    @classmethod
    def _quantized_candidates(cls, shape: Shape, tokens: int, gpu: "Gpu") -> Iterator[Self]:
        """Expanding takes many instructions, and a row has few panels, which the warps must share evenly."""
        panels, unit = ceil_div(shape.inputs, shape.format.panel_k), row_unit(shape)
        heights = sorted(range(unit, 49, unit), key=lambda rows: rough_cost(shape, tokens, rows, 1, gpu))
        for rows in heights[: 2 if can_mix(shape, gpu) else 3]:
            # Taller tiles and more tokens leave registers for fewer warps.
            is_tall = rows > (40 if shape.plain_parts else 48) and tokens > 2
            is_heavy = rows > (24 if shape.format.bits == 8 else 32)
            most = 6 if tokens > 8 or is_tall else 8 if is_heavy else 10 if rows > 16 else 12
            for counts in filter(None, (range(3, 7), range(7, most + 1))):
                warps = min(counts, key=lambda warps: (ceil_div(panels, warps) * warps, warps % 4, -warps))
                if warps <= max(panels, 3):
                    yield from cls._fitting(shape, tokens, rows, warps, gpu)

    def variant(self, shape: Shape, tokens: int, *, aligned: bool) -> Variant:
        params = _TileParams if self.format_for(shape).in_tiles else Operands
        return Variant(params, self.warps, {"kWarps": self.warps, "kWidth": 1})

    def params(self, call: Call) -> ctypes.Structure:
        """On a format in tiles, it also prefetches for the projection that follows."""
        if not (stored_as := self.format_for(call.projection.shape)).in_tiles:
            return call.operands
        (tiles,), upcoming = call.projection.weight_in(stored_as).tensors, _Upcoming()
        if call.following:
            projection, tactic = call.following
            if (rest := tactic.upcoming(projection, call.gpu)) is not None:
                warp_bytes = rest.shape[1] // self.warps // 16 * 16
                upcoming = _Upcoming(rest.data_ptr(), rest.stride(0), len(rest), warp_bytes)
        return _TileParams(call.operands, tiles.data_ptr(), upcoming)

    def upcoming(self, projection: "Projection", gpu: "Gpu") -> "Tensor | None":
        if not (stored_as := self.format_for(projection.shape)).in_tiles:
            return None
        (tiles,), panel = (
            projection.weight_in(stored_as).tensors,
            stored_as.panel_bytes(self.rows, projection.shape.inputs),
        )
        body = ceil_div(projection.shape.inputs, PANEL_K) * panel
        wave, spent = divmod(self.warps * self.stages * panel, body)
        if spent and body - spent < _UPCOMING_BYTES // 2:
            wave, spent = wave + 1, 0
        rest = tiles[wave * gpu.sms : (wave + 1) * gpu.sms, spent - body :]
        return rest[:, :_UPCOMING_BYTES] if len(rest) else None

    def busy_blocks(self, shape: Shape, gpu: "Gpu") -> int:
        return min(gpu.sms, shape.tiles(self.rows))

    def shared_bytes(self, shape: Shape, tokens: int) -> int:
        return self.warps * (self.stages * self._panel_bytes(shape, tokens) + self._plane_bytes(tokens))

    def _exists(self, shape: Shape) -> bool:
        return self.rows <= 64 and self.warps <= 16

    @classmethod
    def _fitting(cls, shape: Shape, tokens: int, rows: int, warps: int, gpu: "Gpu") -> list[Self]:
        panels = ceil_div(shape.inputs, shape.format.panel_k * warps) * ceil_div(shape.tiles(rows), gpu.sms)
        return cls(rows, warps, min(2, panels))._deepest(shape, tokens, panels, gpu)


@dataclass(frozen=True)
class Packed(Skinny):
    """`Skinny` on the packed copy, which fixes the tiles' height."""

    @classmethod
    def candidates(cls, shape: Shape, tokens: int, gpu: "Gpu") -> Iterator[Self]:
        if not (rows := shape.packed_rows) or tokens > cls.max_tokens:
            return

        # Taller tiles and more tokens leave registers for fewer warps.
        usual = (4, 6) if tokens > 8 else (4, 8, 12) if rows <= 20 else (4, 8)
        # On an SM of 100 KB that two stages share, still fewer may have to do.
        for counts in (usual, (3, 2)):
            if found := [each for warps in counts for each in cls._fitting(shape, tokens, rows, warps, gpu)]:
                break
        for tactic in found:
            yield tactic
            if tactic.warps == 8 and tactic.stages > 3:  # a short ring takes less from the kernel before
                yield replace(tactic, stages=3)

    def format_for(self, shape: Shape) -> Format:
        return Packed12(self.rows)

    def _check_needs(self, shape: Shape, gpu: "Gpu") -> None:
        if self.rows != shape.packed_rows:
            raise UnsupportedError(f"there is no packed copy in tiles of {self.rows} rows")
