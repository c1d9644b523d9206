"""Launches csrc/gemm/skinny.cu, packed.cu, split_k.cu, stream.cu and wide.cu."""

import ctypes
import itertools

from torch import Tensor

from .. import jit
from ..operands import Projection
from ..tactics import Packed, Shape, Skinny, SplitK, Tactic, Wide
from . import footprints, packing, tiling
from ._launching import address, describe, fields, is_aligned
from .tiling import MAX_PARTS, Piped, Tiled

_TensorMap = ctypes.c_ubyte * 128


class _Operands(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p * MAX_PARTS, "weight bias"),
        *fields(ctypes.c_void_p, "x norm residual out candidates"),
        *fields(ctypes.c_int64, "x_stride out_stride"),
        *fields(ctypes.c_int * MAX_PARTS, "first_column"),
        *fields(ctypes.c_int, "n k"),
        *fields(ctypes.c_float, "eps"),
        *fields(ctypes.c_int, "chained"),
    )


class _PackedParams(ctypes.Structure):
    _fields_ = (
        *fields(_Operands, "operands"),
        *fields(ctypes.c_void_p, "tiles"),
        *fields(packing.Upcoming, "upcoming"),
    )


class _PipedParams(ctypes.Structure):
    _fields_ = (
        *fields(_Operands, "operands"),
        *fields(ctypes.c_int * (MAX_PARTS + 1), "first_tile"),
        *fields(ctypes.c_int * 5, "padding"),  # maps start on multiples of 64 bytes
        *fields(_TensorMap * MAX_PARTS, "weight"),
        *fields(_TensorMap, "norm x"),
    )


def _is_head(shape: Shape) -> bool:
    return shape.norm and len(shape.outputs) == 1


def kernel_for(projection: Projection, tokens: int, tactic: Tactic, out: Tensor | None = None) -> jit.Kernel:
    assert isinstance(tactic, Tiled)
    shape = projection.shape
    params: type[ctypes.Structure] = _Operands
    if isinstance(tactic, Skinny):
        stem, warps, own = "skinny", tactic.warps, {"kWarps": tactic.warps, "kWidth": 1}
    else:
        in_fours = all(n % 4 == 0 for n in (*shape.outputs, tactic.rows // (1 + shape.gated)))
        in_fours = in_fours and all(t is None or is_aligned(t, 4) for t in (*projection.biases, out))
        stem, warps = "split_k", tactic.warps * tactic.slices
        own = {"kSlices": tactic.slices, "kSplits": tactic.splits, "kWidth": 4 if in_fours else 1}
    if isinstance(tactic, Packed):
        stem, params = "packed", _PackedParams
        own |= packing.layout(shape, tactic.rows) | {"kHeld": packing.held_outliers(shape, tactic.rows)}
    if isinstance(tactic, Piped):
        stem, params, warps = "wide" if isinstance(tactic, Wide) else "stream", _PipedParams, warps + 1
        own |= {
            "kDepth": tactic.depth,
            "kWindow": tactic.window,
            "kStageBytes": tiling.stage_bytes(shape, tokens, tactic),
            "kWidth": own["kWidth"] if tokens > 2 else 1,
            "kBlocksPerSm": 3
            if tokens <= 8
            else 2,  # a third leaves registers for a GDN kernel between two projections
        }
    return describe(
        stem,
        params,
        threads=32 * warps,
        shared_bytes=tiling.shared_bytes(shape, tokens, tactic),
        cluster=own.get("kSplits", 1),
        cutlass=isinstance(tactic, Wide),
        kTokens=tokens,
        kRows=tactic.rows,
        kStages=tactic.stages,
        kParts=len(shape.outputs),
        kBias=shape.bias,
        kNorm=shape.norm,
        kNormOffset=projection.norm is not None and projection.norm.offset,
        kGated=shape.gated,
        kResidual=shape.residual,
        kChooses=_is_head(shape),
        **own,
    )


def _piped(operands: _Operands, x: Tensor, projection: Projection, tactic: Piped) -> _PipedParams:
    def boxes(matrix: Tensor, rows: int) -> ctypes.Array[ctypes.c_ubyte]:
        return _TensorMap.from_buffer_copy(jit.tensor_map(matrix, rows, tactic.depth))

    shape = projection.shape
    counts = [*tiling.tiles_by_part(shape, tactic.rows), *[0] * MAX_PARTS][:MAX_PARTS]
    return _PipedParams(
        operands,
        tuple(itertools.accumulate(counts, initial=0)),
        weight=tuple(boxes(weight, tactic.rows // (1 + shape.gated)) for weight in projection.weights),
        norm=boxes(projection.norm.weight[None], 1) if projection.norm else (),
        x=boxes(x, len(x)),
    )


def project(
    x: Tensor,
    projection: Projection,
    out: Tensor,
    residual: Tensor | None = None,
    *,
    tactic: Tactic,
    candidates: Tensor | None = None,
    chained: bool = False,
    following: tuple[Projection, Tactic] | None = None,
) -> None:
    """Writes [tokens, width] into `out`; `residual` is laid out in the same way.

    See `tokens.partial_argmax` for `candidates`.

    A packed tactic prefetches for the `following` projection, if that has one too.
    """
    shape, norm, gpu = projection.shape, projection.norm, jit.gpu_of(x.device)
    assert isinstance(tactic, Tiled) and (candidates is None or _is_head(shape))
    operands = _Operands(
        weight=tuple(map(address, projection.weights)),
        bias=tuple(map(address, projection.biases)),
        x=address(x),
        norm=address(norm.weight) if norm else None,
        residual=address(residual),
        out=address(out),
        candidates=address(candidates),
        x_stride=x.stride(0),
        out_stride=out.stride(0),
        first_column=tuple(itertools.accumulate(shape.outputs[:-1], initial=0)),
        n=shape.width,
        k=shape.inputs,
        eps=norm.eps if norm else 0,
        chained=chained,
    )
    kernel, blocks = kernel_for(projection, len(x), tactic, out), tiling.busy_blocks(shape, tactic, gpu)
    # In a chain a stage takes its place on every SM, even where it has no tile: the next could put two blocks
    # there.
    if chained and kernel.cluster == 1 and not isinstance(tactic, SplitK):
        blocks = max(blocks, gpu.sms)
    params: ctypes.Structure = (
        _piped(operands, x, projection, tactic) if isinstance(tactic, Piped) else operands
    )
    if isinstance(tactic, Packed):
        assert projection.packed is not None and projection.packed.rows == tactic.rows
        upcoming = packing.upcoming(*following, tactic.warps, gpu) if following else packing.Upcoming()
        params = _PackedParams(operands, address(projection.packed.tiles), upcoming)
    footprint = footprints.least(gpu, large=tiling.is_large(shape, tactic, gpu)) if chained else 0
    jit.launch(kernel, params, (blocks,), x.device, footprint=footprint)
