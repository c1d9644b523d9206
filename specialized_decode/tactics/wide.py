"""The tactic of csrc/gemm/wide.cu."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from .._arithmetic import ceil_div
from ..formats import PANEL_K
from .base import MAX_SKINNY_TOKENS
from .piped import Piped, tilings
from .shape import Shape

if TYPE_CHECKING:
    from ..jit import Gpu


@dataclass(frozen=True)
class Wide(Piped):
    """The pipeline with one warpgroup on wgmma, and the whole ring in flight."""

    rows: int
    splits: int
    stages: int

    kernel = "wide"
    on_wgmma = True
    warps = 4
    slices = 1
    depth = 1

    @property
    def window(self) -> int:  # type: ignore[override]  # a tactic is frozen, so nothing writes it
        return self.stages

    @classmethod
    def candidates(cls, shape: Shape, tokens: int, gpu: "Gpu") -> Iterator[Self]:
        if tokens <= MAX_SKINNY_TOKENS:
            return
        for rows, splits in tilings(shape, tokens, 16 if shape.gated else 8, gpu):
            steps = ceil_div(shape.inputs, PANEL_K * splits)
            yield from cls(rows, splits, min(2, steps))._deepest(shape, tokens, steps, gpu)

    def _stage_bytes(self, shape: Shape, tokens: int) -> int:
        return ceil_div(super()._stage_bytes(shape, tokens), 1024) * 1024

    def _exists(self, shape: Shape) -> bool:
        return super()._exists(shape) and self.rows % (16 if shape.gated else 8) == 0
