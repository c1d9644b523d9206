"""What each projection tactic makes of a shape: its tiles, its shared memory, and whether it can run."""

from .. import jit
from ..tactics import MAX_SKINNY_TOKENS, Packed, Shape, Skinny, SplitK, Stream, Tactic, Wide
from ._launching import ceil_div

MAX_PARTS = 4
MAX_TOKENS = 64
PANEL_K = 64
ROW_BYTES = 2 * PANEL_K
PACKED_ROW_BYTES = 3 * PANEL_K // 2

Piped = Stream | Wide
Tiled = Skinny | SplitK | Piped


def tiles(shape: Shape, rows: int) -> int:
    """Where a tile may run on from one weight into the next."""
    return ceil_div(shape.width, rows // 2 if shape.gated else rows)


def tiles_by_part(shape: Shape, rows: int) -> list[int]:
    """Where a tile must lie within one weight."""
    return [tiles(shape, rows)] if shape.gated else [ceil_div(outputs, rows) for outputs in shape.outputs]


def busy_blocks(shape: Shape, tactic: Tiled, gpu: jit.Gpu) -> int:
    count = sum(tiles_by_part(shape, tactic.rows)) if isinstance(tactic, Piped) else tiles(shape, tactic.rows)
    return min(gpu.sms, count) if isinstance(tactic, Skinny) else count * tactic.splits


def is_large(shape: Shape, tactic: Tiled, gpu: jit.Gpu) -> bool:
    """Its part in `footprints`.

    A projection after a norm is large, unless an SM has to take several of its blocks.
    """
    return shape.norm and busy_blocks(shape, tactic, gpu) <= gpu.sms


def stage_bytes(shape: Shape, tokens: int, tactic: Piped) -> int:
    size = tactic.depth * (tactic.rows + tokens + shape.norm) * ROW_BYTES
    return ceil_div(size, 1024) * 1024 if isinstance(tactic, Wide) else size


def shared_bytes(shape: Shape, tokens: int, tactic: Tiled) -> int:
    panel = (tactic.rows + tokens + shape.norm) * ROW_BYTES
    plane = tokens * (ceil_div(tactic.rows - 3, 16) * 16 + 4) * 4
    if isinstance(tactic, Packed):
        return tactic.warps * (tactic.stages * (panel - tactic.rows * (ROW_BYTES - PACKED_ROW_BYTES)) + plane)
    if isinstance(tactic, Skinny):
        return tactic.warps * (tactic.stages * panel + plane)
    if isinstance(tactic, SplitK):
        return tactic.slices * max(tactic.stages * panel, plane)
    return (
        max(tactic.stages * stage_bytes(shape, tokens, tactic), tactic.slices * plane) + 3 * 8 * tactic.stages
    )


def shape_misfit(shape: Shape) -> str | None:
    """Why no tactic takes this shape, if none does."""
    if shape.inputs % 8:
        return f"its {shape.inputs} input features are not a multiple of 8"
    if not shape.inputs or not all(shape.outputs):
        return "its weight is empty"
    if len(shape.outputs) > MAX_PARTS:
        return f"one launch takes at most {MAX_PARTS} weights"
    return None


def _exists(shape: Shape, tactic: Tiled) -> bool:
    if tactic.stages > 32 or tactic.rows % 4:
        return False
    if isinstance(tactic, Skinny):
        return tactic.rows <= 64 and tactic.warps <= 16
    if tactic.splits > 8 or tactic.warps * tactic.slices > 16:
        return False
    if isinstance(tactic, SplitK):
        return tactic.rows % (16 * tactic.warps) == 0 and tactic.stages >= 2
    if tactic.rows > 256 or tactic.depth > 16 or tactic.slices > tactic.stages:
        return False
    if isinstance(tactic, Wide):
        return tactic.rows % (16 if shape.gated else 8) == 0
    return tactic.warps == 1 or tactic.rows % (16 * tactic.warps) == 0


def tactic_misfit(shape: Shape, tokens: int, tactic: Tactic, gpu: jit.Gpu) -> str | None:
    """Why this tactic cannot run, if it cannot. Tactics come from files too."""
    if not isinstance(tactic, Tiled):
        return None
    if not _exists(shape, tactic):
        return "the kernel has no such variant"
    if isinstance(tactic, Packed) and tactic.rows != shape.packed_rows:
        return f"there is no packed copy in tiles of {tactic.rows} rows"
    if not isinstance(tactic, Skinny) and tactic.splits > 1 and not gpu.clusters:
        return f"{gpu.name} has no clusters"
    if isinstance(tactic, Piped) and not gpu.tma:
        return f"{gpu.name} is not a Hopper GPU"
    if isinstance(tactic, Wide) and (fault := jit.cutlass_fault()):
        return fault
    if isinstance(tactic, Piped) and shape.inputs % PANEL_K:
        return f"it takes input features in multiples of {PANEL_K}"
    if tokens > (limit := MAX_SKINNY_TOKENS if isinstance(tactic, Skinny) else MAX_TOKENS):
        return f"it takes at most {limit} tokens"
    if shared_bytes(shape, tokens, tactic) > gpu.shared_per_block:
        return f"it needs more shared memory than {gpu.name} has"
    return shape_misfit(shape)
