"""The tactics worth timing for a shape. A rough model ranks the tilings, so that few have to be compiled."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from ..jit import Gpu
from ..kernels import footprints
from ..kernels._launching import ceil_div
from ..kernels.tiling import PANEL_K, ROW_BYTES, is_large, shared_bytes, tiles, tiles_by_part
from ..tactics import MAX_SKINNY_TOKENS, Packed, Shape, Skinny, SplitK, Stock, Stream, Tactic, Wide

T = TypeVar("T", Packed, Skinny, SplitK, Stream, Wide)

_MAX_STAGES = 16
# Warps beside the one that requests; with more, a GDN kernel finds no registers between two projections.
_WORKERS = 7
_WINDOW_BYTES = 36 * 1024  # about what one SM must have in flight to fill the bus


def candidates(shape: Shape, tokens: int, gpu: Gpu) -> list[Tactic]:
    """Stock comes first."""
    piped = gpu.tma and shape.inputs % PANEL_K == 0
    # In our own chain the piped kernels mostly beat split_k.cu, but `route` without a plan takes only that.
    tilings = 2 if tokens < 4 or (piped and (shape.norm or shape.residual)) else 4 if piped else 6
    found: list[Tactic] = [Stock(), *_skinny(shape, tokens, gpu), *_split_k(shape, tokens, tilings, gpu)]
    if piped:
        found += [*_stream(shape, tokens, gpu), *_wide(shape, tokens, gpu)]
    return list(dict.fromkeys([*found, *_packed(shape, tokens, gpu)]))


def _cost(shape: Shape, tokens: int, rows: int, splits: int, gpu: Gpu) -> float:
    """The rows of weights that the busiest SM reads.

    Tokens come from L2 and count a third; each tile has an overhead.
    """
    return ceil_div(tiles(shape, rows) * splits, gpu.sms) * (
        (rows + tokens / 3) / splits + 512 / shape.inputs
    )


def _deepest(shape: Shape, tokens: int, tactic: T, needed: int, gpu: Gpu) -> list[T]:
    """`tactic` with as many stages as fit its share of an SM, if enough do.

    One that can hold all its weights may take more.
    """
    large = is_large(shape, tactic, gpu)
    for stages in range(max(tactic.stages, min(needed, _MAX_STAGES)), tactic.stages - 1, -1):
        room = footprints.most(gpu) if large and stages == needed else footprints.room(gpu, large=large)
        if shared_bytes(shape, tokens, deeper := replace(tactic, stages=stages)) <= room:
            return [deeper]
    return []


def _skinny(shape: Shape, tokens: int, gpu: Gpu) -> Iterator[Skinny]:
    for heights in ((8, 12, 16), (20, 24, 28, 32)) if tokens <= MAX_SKINNY_TOKENS else ():
        rows = min(heights, key=lambda rows: _cost(shape, tokens, rows, 1, gpu))
        for warps in (4, 8) if shape.inputs >= 8 * PANEL_K else (4,):
            panels = ceil_div(shape.inputs, PANEL_K * warps) * ceil_div(tiles(shape, rows), gpu.sms)
            yield from _deepest(shape, tokens, Skinny(rows, warps, min(2, panels)), panels, gpu)


def _packed(shape: Shape, tokens: int, gpu: Gpu) -> list[Packed]:
    if not (rows := shape.packed_rows) or tokens > MAX_SKINNY_TOKENS:
        return []

    def with_warps(*counts: int) -> Iterator[Packed]:
        for warps in counts:
            panels = ceil_div(shape.inputs, PANEL_K * warps) * ceil_div(tiles(shape, rows), gpu.sms)
            for tactic in _deepest(shape, tokens, Packed(rows, warps, min(2, panels)), panels, gpu):
                yield tactic
                if warps == 8 and tactic.stages > 3:  # a short ring takes less from the kernel before
                    yield replace(tactic, stages=3)

    # Taller tiles and more tokens leave registers for fewer warps.
    usual = (4, 6) if tokens > 8 else (4, 8, 12) if rows <= 20 else (4, 8)
    # The copy fixes the tile's height, so on an SM of 100 KB that two stages share, fewer warps have to do.
    return [*with_warps(*usual)] or [*with_warps(3, 2)]


def _split_k(shape: Shape, tokens: int, count: int, gpu: Gpu) -> Iterator[SplitK]:
    tilings = [
        (rows, splits)
        for rows in range(16, 129, 16)
        for splits in ((1, 2, 3, 4, 6, 8) if gpu.clusters else (1,))
        if splits == 1
        or (tiles(shape, rows) * splits <= 2 * gpu.sms and 2 * splits * PANEL_K <= shape.inputs)
    ]
    tilings.sort(key=lambda tiling: _cost(shape, tokens, tiling[0], tiling[1], gpu) + (tiling[1] > 1))
    for rows, splits in tilings[:count]:
        # With many tokens, a warp that takes 32 rows halves the reads of shared memory.
        for warps in sorted({rows // 16, rows // 32 if tokens > 16 and rows % 32 == 0 else rows // 16}):
            slices = max(1, (8 if warps * 16 == rows and tokens <= 16 else 4) // warps)
            steps = ceil_div(shape.inputs, PANEL_K * slices * splits)
            yield from _deepest(shape, tokens, SplitK(rows, warps, slices, splits, 2), steps, gpu)


def _piped_tilings(shape: Shape, tokens: int, unit: int, gpu: Gpu) -> list[tuple[int, int]]:
    """Rows, in multiples of `unit`, and splits that give each SM one block; failing that, tiles for many
    waves.
    """
    found = []
    for splits in (1, 2, 4):
        usable = (
            gpu.sms if splits <= 2 else gpu.sms // 16 * 16
        )  # a cluster lies within one group of 16 or 18 SMs
        fitting = (
            rows for rows in range(unit, 209, unit) if sum(tiles_by_part(shape, rows)) * splits <= usable
        )
        if (rows := next(fitting, 0)) and (splits == 1 or 2 * splits * PANEL_K <= shape.inputs):
            found.append((rows, splits))
    # Few rows re-read the tokens too often, and a split is only worth its sum where it cures that.
    worthy = [
        (rows, splits)
        for rows, splits in found
        if rows >= tokens / 2 and (splits == 1 or rows <= 3 * tokens + 64)
    ]
    return (worthy or found[-1:])[: 2 if tokens <= 8 else 3] or [(64, 1), (128, 1)]


def _stream(shape: Shape, tokens: int, gpu: Gpu) -> Iterator[Stream]:
    tallest = 4 if tokens <= 8 else 3 if tokens <= 32 else 2  # 16-row tiles that a warp has registers for
    for least_rows, splits in _piped_tilings(shape, tokens, 8 if shape.gated else 4, gpu):
        for tall in sorted({2, tallest}):
            rows, warps = next(
                (rows, warps)
                for rows in range(least_rows, 257, 4)
                for warps in range(1, _WORKERS + 1)
                if rows <= 16 * tall * warps and (warps == 1 or rows % (16 * warps) == 0)
            )
            if tokens > 32 and rows > 192:  # its warps would spill
                continue
            panels, slices = (
                ceil_div(shape.inputs, PANEL_K * splits),
                (_WORKERS if tokens <= 32 else 4) // warps or 1,
            )
            depth = max(1, min(16, (136 if tokens <= 4 else 80) // (rows + tokens), ceil_div(panels, slices)))
            steps = ceil_div(panels, depth)
            for tactic in _deepest(
                shape, tokens, Stream(rows, warps, 1, splits, depth, min(2, steps), 1), steps, gpu
            ):
                tactic = replace(tactic, slices=min(slices, tactic.stages), window=tactic.stages)
                yield tactic
                if (
                    tactic.stages == steps
                ):  # with all its weights in the ring, it can afford to ask for them gently
                    yield replace(
                        tactic, window=min(steps, max(2, round(_WINDOW_BYTES / (depth * rows * ROW_BYTES))))
                    )


def _wide(shape: Shape, tokens: int, gpu: Gpu) -> Iterator[Wide]:
    for rows, splits in (
        _piped_tilings(shape, tokens, 16 if shape.gated else 8, gpu) if tokens > MAX_SKINNY_TOKENS else ()
    ):
        steps = ceil_div(shape.inputs, PANEL_K * splits)
        yield from _deepest(shape, tokens, Wide(rows, splits, min(2, steps)), steps, gpu)
