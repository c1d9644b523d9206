"""The tactic of csrc/gemm/stream.cu."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from .._arithmetic import ceil_div
from ..formats import PANEL_K
from .piped import Piped, tilings
from .shape import Shape

if TYPE_CHECKING:
    from ..jit import Gpu

# Warps beside the one that requests; with more, a GDN kernel finds no registers between two projections.
_WORKERS = 7
_WINDOW_BYTES = 36 * 1024  # about what one SM must have in flight to fill the bus


@dataclass(frozen=True)
class Stream(Piped):
    """The pipeline with warp-level MMA."""

    rows: int
    warps: int
    slices: int
    splits: int
    depth: int
    stages: int
    window: int

    kernel = "stream"

    @classmethod
    def candidates(cls, shape: Shape, tokens: int, gpu: "Gpu") -> Iterator[Self]:
        tallest = 4 if tokens <= 8 else 3 if tokens <= 32 else 2  # 16-row tiles that a warp has registers for
        for least_rows, splits in tilings(shape, tokens, 8 if shape.gated else 4, gpu):
            for tall in sorted({2, tallest}):
                rows, warps = next(
                    (rows, warps)
                    for rows in range(least_rows, 257, 4)
                    for warps in range(1, _WORKERS + 1)
                    if rows <= 16 * tall * warps and (warps == 1 or rows % (16 * warps) == 0)
                )
                if tokens <= 32 or rows <= 192:  # otherwise its warps would spill
                    yield from cls._fitting(shape, tokens, rows, warps, splits, gpu)

    def _exists(self, shape: Shape) -> bool:
        return super()._exists(shape) and (self.warps == 1 or self.rows % (16 * self.warps) == 0)

    @classmethod
    def _fitting(
        cls, shape: Shape, tokens: int, rows: int, warps: int, splits: int, gpu: "Gpu"
    ) -> Iterator[Self]:
        panels = ceil_div(shape.inputs, PANEL_K * splits)
        slices = (_WORKERS if tokens <= 32 else 4) // warps or 1
        depth = max(1, min(16, (136 if tokens <= 4 else 80) // (rows + tokens), ceil_div(panels, slices)))
        steps = ceil_div(panels, depth)
        shallow = cls(rows, warps, 1, splits, depth, min(2, steps), 1)
        for deepest in shallow._deepest(shape, tokens, steps, gpu):
            yield (tactic := replace(deepest, slices=min(slices, deepest.stages), window=deepest.stages))
            if tactic.stages == steps:  # with all its weights in the ring, it can ask for them gently
                window = round(_WINDOW_BYTES / (depth * shape.format.panel_bytes(rows, shape.inputs)))
                yield replace(tactic, window=min(steps, max(2, window)))
