"""The tactic of csrc/gemm/split_k.cu."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from .._arithmetic import ceil_div
from .base import rough_cost
from .mixed import can_mix
from .piped import can_pipe
from .shape import Shape
from .split import Split

if TYPE_CHECKING:
    from ..jit import Gpu


@dataclass(frozen=True)
class SplitK(Split):
    """A split whose warps request their own panels, `stages` ahead."""

    rows: int
    warps: int
    slices: int
    splits: int
    stages: int

    kernel = "split_k"
    takes_spare_blocks = False

    @classmethod
    def candidates(cls, shape: Shape, tokens: int, gpu: "Gpu") -> Iterator[Self]:
        panel_k = shape.format.panel_k
        tilings = [
            (rows, splits)
            for rows in range(16, 129, 16)
            for splits in ((1, 2, 3, 4, 6, 8) if gpu.clusters else (1,))
            if splits == 1
            or (shape.tiles(rows) * splits <= 2 * gpu.sms and 2 * splits * panel_k <= shape.inputs)
        ]
        tilings.sort(key=lambda each: rough_cost(shape, tokens, each[0], each[1], gpu) + (each[1] > 1))
        # In our own chain the piped kernels mostly beat this one, but `route` without a plan takes only this.
        piped = can_pipe(shape, gpu)
        count = 2 if tokens < 4 or (piped and (shape.norm or shape.residual)) else 4 if piped else 6
        each = ([*cls._with_tiling(shape, tokens, *tiling, gpu)] for tiling in tilings)
        if shape.quantized:  # they may have no other tactic for many tokens, so misfits are passed over
            each, count = (found for found in each if found), 1 if can_mix(shape, gpu) else 5
        for found in itertools.islice(each, count):
            yield from found

    @classmethod
    def _with_tiling(cls, shape: Shape, tokens: int, rows: int, splits: int, gpu: "Gpu") -> Iterator[Self]:
        # A warp that takes 32 rows halves the reads of the tokens, and the work on them. On quantized weights
        # it has twice the sums, and no registers for those of so many tokens.
        is_worth_it = rows % 32 == 0 and (tokens <= 32 if shape.quantized else tokens > 16)
        for warps in sorted({rows // 16, rows // 32 if is_worth_it else rows // 16}):
            has_many = tokens <= 16 and (warps * 16 == rows or shape.quantized)
            slices = max(1, (8 if has_many else 4) // warps)
            steps = ceil_div(shape.inputs, shape.format.panel_k * slices * splits)
            found = cls(rows, warps, slices, splits, 2)._deepest(shape, tokens, steps, gpu)
            if not found and shape.quantized and slices > 1:
                found = cls(rows, warps, slices // 2, splits, 2)._deepest(shape, tokens, 2 * steps, gpu)
            yield from found

    def busy_blocks(self, shape: Shape, gpu: "Gpu") -> int:
        return shape.tiles(self.rows) * self.splits

    def shared_bytes(self, shape: Shape, tokens: int) -> int:
        return self.slices * max(self.stages * self._panel_bytes(shape, tokens), self._plane_bytes(tokens))

    def _exists(self, shape: Shape) -> bool:
        return (
            super()._exists(shape)
            and self.rows % (16 * self.warps) == 0
            and self.stages >= 2
            and self.rows <= 64 * self.warps
        )
