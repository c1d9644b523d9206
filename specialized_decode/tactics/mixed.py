"""The tactics on csrc/gemm/mixed.cuh, for quantized weights."""

import ctypes
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from .._arithmetic import ceil_div
from ..errors import UnsupportedError, unsupported_reason
from . import footprints
from .base import MAX_SKINNY_TOKENS
from .launch import Call, Operands, TensorMap, Variant
from .shape import MAX_PARTS, Shape
from .split import Split

if TYPE_CHECKING:
    from ..jit import Gpu

_SLICES = 1, 2, 4, 8
_LEAST_WIDE_TOKENS = 9
_LATE = 3  # stages, which last about as long as the next kernel takes to start
_BARRIER_BYTES = 3 * 8  # for each stage


class _Params(ctypes.Structure):
    _fields_ = (
        ("operands", Operands),
        ("lead", ctypes.c_int),
        ("padding", ctypes.c_int * 11),  # maps start on multiples of 64 bytes
        ("weight", TensorMap * MAX_PARTS),
        ("norm", TensorMap),
        ("x", TensorMap),
    )


@dataclass(frozen=True)
class Mixed(Split):
    """A split whose stages have a panel for each slice. Further warps feed it, and prepare the tokens.

    A block takes `turns` tiles, and releases the next kernel once `lead` stages are left to request.
    """

    rows: int
    warps: int
    slices: int
    splits: int
    stages: int
    turns: int = 1
    lead: int = _LATE

    kernel = "mixed"

    @classmethod
    def candidates(cls, shape: Shape, tokens: int, gpu: "Gpu") -> Iterator[Self]:
        if not can_mix(shape, gpu):
            return
        tilings = itertools.product(cls._heights(tokens), _SLICES, (1, 2, 4, 8))
        found = [
            tactic
            for (rows, warps), slices, splits in tilings
            if 4 <= warps * slices <= 12
            for tactic in cls(rows, warps, slices, splits, 1)._fitted(shape, tokens, gpu)
        ]
        for tactic in sorted(found, key=lambda tactic: tactic._cost(shape, tokens))[: cls._count(tokens)]:
            yield tactic
            # A late release is mostly faster, but then the next stage may put two blocks on an idle SM.
            if _shares_sm(tokens) and (steps := tactic._steps(shape)) > tactic.lead + tactic.stages:
                yield replace(tactic, lead=steps)

    @classmethod
    def _count(cls, tokens: int) -> int:
        return 5 if _shares_sm(tokens) else 3

    @classmethod
    def _heights(cls, tokens: int) -> Iterator[tuple[int, int]]:
        """The rows of a tile and its warps. The tallest put a few registers aside, and often win even so."""
        tallest = 56 if tokens <= 8 else 32 if tokens <= 32 else 16
        return ((warps * rows, warps) for warps in range(1, 13) for rows in range(16, tallest + 1, 8))

    def _fitted(self, shape: Shape, tokens: int, gpu: "Gpu") -> list[Self]:
        """This tiling with one block for each SM, and as many stages as fit; or nothing."""
        tactic = replace(self, turns=ceil_div(shape.tiles(self.rows), gpu.sms) if self.splits == 1 else 1)
        tactic = replace(tactic, stages=min(3, steps := tactic._steps(shape)))
        # A cluster lies within one group of SMs, and the groups differ in size.
        usable = gpu.sms if self.splits <= 2 else gpu.sms * 7 // 8
        if tactic.busy_blocks(shape, gpu) > usable or unsupported_reason(tactic.check, shape, tokens, gpu):
            return []
        if _shares_sm(tokens):
            return tactic._deepest(shape, tokens, steps, gpu)
        stages = min(steps, 6, footprints.most(gpu) // tactic._stage_bytes(shape, tokens))
        return [replace(tactic, stages=stages)] if stages >= tactic.stages else []

    def _steps(self, shape: Shape) -> int:
        """The stages that pass through a block's ring."""
        return self.turns * ceil_div(shape.inputs, shape.format.panel_k * self.slices * self.splits)

    def _cost(self, shape: Shape, tokens: int) -> float:
        """Rough cycles of a block. It ranks tilings, so that few have to be compiled."""
        a_warp = 100 + self.rows / self.warps * (8 + tokens / 5) + 2 * tokens
        work = (ceil_div(self.warps * self.slices, 4) + 0.5) * a_warp + 6 * tokens * self.slices
        reading = self._stage_bytes(shape, tokens) / 20 + 2 * self.rows  # short lines are slower
        summing = 400 + tokens * self.rows * self.slices / 4 + 1200 * (self.splits > 1)
        return self._steps(shape) * (max(work, reading) + min(work, reading) / 2) + self.turns * summing

    def variant(self, shape: Shape, tokens: int, *, aligned: bool) -> Variant:
        split = super().variant(shape, tokens, aligned=aligned and tokens > 2)
        box, plain_box = self._boxes(shape)
        stagers = 2 if _shares_sm(tokens) or split.warps > 10 else 4  # beyond 16 warps, registers run short
        constants = {
            "kDepth": self.slices,
            "kStaged": True,
            "kStagers": stagers,
            "kStageBytes": self._stage_bytes(shape, tokens),
            "kTurns": self.turns,
            "kBox": box,
            "kPlainBox": plain_box,
            "kBlocksPerSm": 2 if _shares_sm(tokens) else 1,
        }
        return Variant(_Params, split.warps + stagers + 2, split.constants | constants, split.cluster)

    def params(self, call: Call) -> ctypes.Structure:
        projection, shape = call.projection, call.projection.shape
        (box, plain_box), quantized = self._boxes(shape), len(shape.quantized_outputs)
        weights = (
            call.boxes(codes, box, 1, self._line_bytes(shape))
            if part < quantized
            else call.boxes(codes, plain_box, 1)
            for part, codes in enumerate(projection.codes)
        )
        return _Params(
            call.operands,
            self.lead,
            weight=tuple(weights),
            norm=call.boxes(projection.norm.weight[None], 1, 2 * self.slices) if projection.norm else (),
            x=call.boxes(call.x, _token_rows(len(call.x)), 2 * self.slices),
        )

    def fills_sm(self, tokens: int) -> bool:
        return not _shares_sm(tokens)

    def busy_blocks(self, shape: Shape, gpu: "Gpu") -> int:
        return ceil_div(shape.tiles(self.rows), self.turns) * self.splits

    def shared_bytes(self, shape: Shape, tokens: int) -> int:
        ring, planes = self.stages * self._stage_bytes(shape, tokens), self.slices * self._plane_bytes(tokens)
        signals = _BARRIER_BYTES * self.stages + self.slices * 32 * ceil_div(tokens, 8)
        return (ring + planes if self.turns > 1 else max(ring, planes)) + signals

    def _stage_bytes(self, shape: Shape, tokens: int) -> int:
        assert shape.quantized
        columns = self.slices * shape.quantized.panel_k
        rest = 2 * columns * (_token_rows(tokens) + shape.norm)
        rest += shape.quantized.scale_bytes(self.rows, shape.inputs, self.slices)
        return 1024 * (ceil_div(self.rows * columns * shape.quantized.bits // 8, 1024) + ceil_div(rest, 1024))

    def _line_bytes(self, shape: Shape) -> int:
        return min(128, self.slices * shape.format.panel_k * shape.format.bits // 8)

    def _boxes(self, shape: Shape) -> tuple[int, int]:
        """The rows of a box of codes, and of one of plain weights. Each lies within a tile and a weight."""
        if shape.gated:
            return self.rows // 2, 1
        return (
            math.gcd(self.rows, *shape.quantized_outputs[:-1]),
            math.gcd(shape.plain_rows(self.rows), *shape.plain_outputs[:-1]),
        )

    def _exists(self, shape: Shape) -> bool:
        return (
            super()._exists(shape)
            and self.slices in _SLICES
            and self.rows % (8 * self.warps) == 0
            and self.turns <= (shape.tiles(self.rows) if self.splits == 1 else 1)
            and self.rows <= min(96 * self.warps, 256 * (1 + shape.gated))
        )

    def _check_needs(self, shape: Shape, gpu: "Gpu") -> None:
        super()._check_needs(shape, gpu)
        if not gpu.tma:
            raise UnsupportedError(f"{gpu.name} is not a Hopper GPU")
        if not shape.quantized:
            raise UnsupportedError("it takes only quantized weights")
        if shape.inputs % (unit := 8 * self._line_bytes(shape) // shape.quantized.bits):
            raise UnsupportedError(f"it takes input features in multiples of {unit}")


@dataclass(frozen=True)
class MixedWide(Mixed):
    """`Mixed` on wgmma. Each warp has 16 rows."""

    kernel = "mixed_wide"
    on_wgmma = True

    @classmethod
    def _count(cls, tokens: int) -> int:
        return 2 if _shares_sm(tokens) else 3

    @classmethod
    def _heights(cls, tokens: int) -> Iterator[tuple[int, int]]:
        counts = (4, 8) if _shares_sm(tokens) else (4, 8, 12)
        return ((16 * warps, warps) for warps in counts if tokens >= _LEAST_WIDE_TOKENS)

    def check(self, shape: Shape, tokens: int, gpu: "Gpu") -> None:
        super().check(shape, tokens, gpu)
        if tokens < _LEAST_WIDE_TOKENS:
            raise UnsupportedError(f"it takes at least {_LEAST_WIDE_TOKENS} tokens")

    def _exists(self, shape: Shape) -> bool:
        return super()._exists(shape) and self.warps % 4 == 0 and self.rows == 16 * self.warps


def can_mix(shape: Shape, gpu: "Gpu") -> bool:
    return gpu.tma and shape.quantized is not None and shape.inputs % shape.quantized.panel_k == 0


def _shares_sm(tokens: int) -> bool:
    """Whether a block leaves registers for one of the next kernel."""
    return tokens <= MAX_SKINNY_TOKENS


def _token_rows(tokens: int) -> int:
    return tokens if tokens <= 8 else 8 * ceil_div(tokens, 8)
