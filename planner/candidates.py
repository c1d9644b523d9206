"""The tactics worth timing for a shape. A rough model ranks the tilings, so that few have to be compiled."""

from dataclasses import replace
from typing import TypeVar

from ..jit import Gpu
from ..kernels._launching import ceil_div
from ..kernels.projection import MAX_SKINNY_TOKENS, PANEL_K, shared_bytes, tactic_misfit, tiles
from ..tactics import Shape, Skinny, SplitK, Stock, Tactic

T = TypeVar("T", Skinny, SplitK)

_MAX_STAGES = 16


def candidates(shape: Shape, tokens: int, gpu: Gpu) -> list[Tactic]:
    """Stock comes first."""
    found: list[Tactic] = [Stock(), *_skinny(shape, tokens, gpu), *_split_k(shape, tokens, gpu)]
    return [tactic for tactic in found if not tactic_misfit(shape, tokens, tactic, gpu)]


def _cost(shape: Shape, tokens: int, rows: int, splits: int, gpu: Gpu) -> float:
    """The rows of weights that the busiest SM reads. Tokens come from L2 and count a third; each tile has an overhead."""
    return ceil_div(tiles(shape, rows) * splits, gpu.sms) * ((rows + tokens / 3) / splits + 512 / shape.inputs)


def _deepest(shape: Shape, tokens: int, tactic: T, needed: int, gpu: Gpu) -> list[T]:
    """`tactic` with as many stages as fit its share of an SM, if enough do."""
    for stages in range(max(tactic.stages, min(needed, _MAX_STAGES)), tactic.stages - 1, -1):
        if shared_bytes(shape, tokens, deeper := replace(tactic, stages=stages)) <= gpu.footprint:
            return [deeper]
    return []


def _skinny(shape: Shape, tokens: int, gpu: Gpu) -> list[Skinny]:
    if tokens > MAX_SKINNY_TOKENS:
        return []
    found: list[Skinny] = []
    for heights, teams in (((8, 12, 16), (4, 8, 16)), ((20, 24, 28, 32), (4, 8))):
        rows = min(heights, key=lambda rows: _cost(shape, tokens, rows, 1, gpu))
        for warps in teams:
            panels = ceil_div(shape.inputs, PANEL_K * warps) * ceil_div(tiles(shape, rows), gpu.sms)
            if warps == teams[0] or warps * PANEL_K <= shape.inputs:
                found += _deepest(shape, tokens, Skinny(rows, warps, min(2, panels)), panels, gpu)
    return found


def _split_k(shape: Shape, tokens: int, gpu: Gpu) -> list[SplitK]:
    tilings = [
        (rows, splits)
        for rows in range(16, 129, 16)
        for splits in ((1, 2, 3, 4, 6, 8) if gpu.clusters else (1,))
        if splits == 1 or (tiles(shape, rows) * splits <= 2 * gpu.sms and 2 * splits * PANEL_K <= shape.inputs)
    ]
    tilings.sort(key=lambda tiling: _cost(shape, tokens, tiling[0], tiling[1], gpu) + (tiling[1] > 1))
    found: list[SplitK] = []
    for rows, splits in tilings[: 2 if tokens < 4 else 6]:
        # With many tokens, a warp that takes 32 rows halves the reads of shared memory.
        for warps in {rows // 16, rows // 32 if tokens > 16 and rows % 32 == 0 else rows // 16}:
            slices = max(1, (8 if warps * 16 == rows and tokens <= 16 else 4) // warps)
            steps = ceil_div(shape.inputs, PANEL_K * slices * splits)
            found += _deepest(shape, tokens, SplitK(rows, warps, slices, splits, 2), steps, gpu)
    return found
