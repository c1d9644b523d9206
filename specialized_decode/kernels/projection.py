"""Launches csrc/skinny.cu and csrc/split_k.cu, and knows what each can take."""

import ctypes
import itertools

from torch import Tensor

from .. import jit
from ..operands import Projection
from ..tactics import Shape, Skinny, SplitK, Tactic
from ._launching import address, ceil_div, describe, fields, is_aligned

MAX_PARTS = 4
MAX_SKINNY_TOKENS = 16
MAX_TOKENS = 64
PANEL_K = 64


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p * MAX_PARTS, "weight bias"),
        *fields(ctypes.c_void_p, "x norm residual out"),
        *fields(ctypes.c_int64, "x_stride out_stride"),
        *fields(ctypes.c_int * MAX_PARTS, "first_column"),
        *fields(ctypes.c_int, "n k"),
        *fields(ctypes.c_float, "eps"),
    )


def tiles(shape: Shape, rows: int) -> int:
    return ceil_div(shape.width, rows // 2 if shape.gated else rows)


def shared_bytes(shape: Shape, tokens: int, tactic: Skinny | SplitK) -> int:
    panel = (tactic.rows + tokens + shape.norm) * PANEL_K * 2
    plane = tokens * (ceil_div(tactic.rows - 3, 16) * 16 + 4) * 4
    if isinstance(tactic, Skinny):
        return tactic.warps * (tactic.stages * panel + plane)
    return tactic.slices * max(tactic.stages * panel, plane)


def shape_misfit(shape: Shape) -> str | None:
    """Why no tactic takes this shape, if none does."""
    if shape.inputs % 8:
        return f"its {shape.inputs} input features are not a multiple of 8"
    if not shape.inputs or not all(shape.outputs):
        return "its weight is empty"
    if len(shape.outputs) > MAX_PARTS:
        return f"one launch takes at most {MAX_PARTS} weights"
    return None


def tactic_misfit(shape: Shape, tokens: int, tactic: Tactic, gpu: jit.Gpu) -> str | None:
    """Why this tactic cannot run, if it cannot. Tactics come from files too."""
    if isinstance(tactic, Skinny):
        limit = MAX_SKINNY_TOKENS
        sound = tactic.rows % 4 == 0 and tactic.rows <= 64 and tactic.warps <= 16 and tactic.stages <= 32
    elif isinstance(tactic, SplitK):
        limit = MAX_TOKENS
        sound = tactic.rows % (16 * tactic.warps) == 0 and tactic.warps * tactic.slices <= 16
        sound = sound and tactic.splits <= 8 and 2 <= tactic.stages <= 32
        if tactic.splits > 1 and not gpu.clusters:
            return f"{gpu.name} has no clusters"
    else:
        return None
    if not sound:
        return "the kernel has no such variant"
    if tokens > limit:
        return f"it takes at most {limit} tokens"
    if shared_bytes(shape, tokens, tactic) > gpu.shared_per_block:
        return f"it needs more shared memory than {gpu.name} has"
    return shape_misfit(shape)


def kernel_for(projection: Projection, tokens: int, tactic: Tactic, out: Tensor | None = None) -> jit.Kernel:
    assert isinstance(tactic, Skinny | SplitK)
    shape = projection.shape
    if isinstance(tactic, Skinny):
        stem, warps, cluster, own = "skinny", tactic.warps, 1, {"kWarps": tactic.warps, "kWidth": 1}
    else:
        wide = all(n % 4 == 0 for n in shape.outputs)
        wide = wide and all(t is None or is_aligned(t, 4) for t in (*projection.biases, out))
        stem, warps, cluster = "split_k", tactic.warps * tactic.slices, tactic.splits
        own = {"kSlices": tactic.slices, "kSplits": tactic.splits, "kWidth": 4 if wide else 1}
    return describe(
        stem,
        _Params,
        threads=32 * warps,
        shared_bytes=shared_bytes(shape, tokens, tactic),
        cluster=cluster,
        kTokens=tokens,
        kRows=tactic.rows,
        kStages=tactic.stages,
        kParts=len(shape.outputs),
        kBias=shape.bias,
        kNorm=shape.norm,
        kNormOffset=projection.norm is not None and projection.norm.offset,
        kGated=shape.gated,
        kResidual=shape.residual,
        **own,
    )


def project(
    x: Tensor, projection: Projection, out: Tensor, residual: Tensor | None = None, *, tactic: Tactic, chained: bool = False
) -> None:
    """Writes [tokens, width] into `out`; `residual` is laid out in the same way."""
    assert isinstance(tactic, Skinny | SplitK)
    shape, norm, gpu = projection.shape, projection.norm, jit.gpu_of(x.device)
    params = _Params(
        weight=tuple(map(address, projection.weights)),
        bias=tuple(map(address, projection.biases)),
        x=address(x),
        norm=address(norm.weight) if norm else None,
        residual=address(residual),
        out=address(out),
        x_stride=x.stride(0),
        out_stride=out.stride(0),
        first_column=tuple(itertools.accumulate(shape.outputs[:-1], initial=0)),
        n=shape.width,
        k=shape.inputs,
        eps=norm.eps if norm else 0,
    )
    # In a chain every stage takes one half of every SM, even where it has no tile for it. Otherwise two blocks of one
    # stage can land on one SM, and the stages no longer alternate.
    if isinstance(tactic, SplitK):
        blocks = tiles(shape, tactic.rows) * tactic.splits
    else:
        blocks = gpu.sms if chained else min(gpu.sms, tiles(shape, tactic.rows))
    kernel = kernel_for(projection, len(x), tactic, out)
    jit.launch(kernel, params, (blocks,), x.device, footprint=gpu.footprint if chained else 0)
