"""Launches the kernels of csrc/lora."""

import ctypes
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import jit
from .._arithmetic import ceil_div
from ..operands import LowRank, Norm, Projection
from ..tactics.launch import LowRankOperands
from ..tactics.shape import MAX_PARTS
from ._launching import address, describe, fields, is_aligned
from ._matrices import UNFUSED

MAX_RANK = 128
_SHRINK_WARPS, _CLUSTER = 4, 8  # a block is small enough to lie between two projections on an SM
_ADD_WARPS = 8


class _ShrinkParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p * MAX_PARTS, "a b"),
        *fields(ctypes.c_void_p, "x norm shrunk"),
        *fields(ctypes.c_int64, "x_stride"),
        *fields(ctypes.c_int * MAX_PARTS, "rank b_bytes"),
        *fields(ctypes.c_float * MAX_PARTS, "scale"),
        *fields(ctypes.c_int, "tokens"),
        *fields(ctypes.c_float, "eps"),
        *fields(ctypes.c_int, "chained"),
    )


class _AddParams(ctypes.Structure):
    _fields_ = (
        *fields(LowRankOperands, "low_rank"),
        *fields(ctypes.c_void_p * MAX_PARTS, "out"),
        *fields(ctypes.c_int64 * MAX_PARTS, "out_stride"),
        *fields(ctypes.c_int * MAX_PARTS, "outputs"),
        *fields(ctypes.c_int, "tokens"),
    )


def _ranks(terms: Sequence[LowRank | None]) -> tuple[int, ...]:
    return tuple(len(term.a) if term else 0 for term in terms)


def _constants(terms: Sequence[LowRank | None]) -> dict[str, Any]:
    return {"Factor": next(filter(None, terms)).a.dtype, "kRank": 16 * ceil_div(max(_ranks(terms)), 16)}


def expansion_constants(terms: Sequence[LowRank | None]) -> dict[str, Any]:
    return _constants(terms) | {"kRankInFours": not any(rank % 4 for rank in _ranks(terms))}


def expansion_operands(shrunk: Tensor, terms: Sequence[LowRank | None]) -> LowRankOperands:
    return LowRankOperands(address(shrunk), tuple(term and address(term.b) for term in terms), _ranks(terms))


def shrink_kernel(projection: Projection, norm: Norm | None, tokens: int, gpu: jit.Gpu) -> jit.Kernel:
    constants, parts = _constants(projection.low_rank), len(projection.weights)
    splits = _CLUSTER if gpu.clusters else 1
    blocks = splits * parts * constants["kRank"] // 16
    tiles = next((each for each in (1, 2, 4) if blocks * ceil_div(tokens, 8 * each) <= gpu.sms), 8)
    tiles = min(tiles, 1 << (ceil_div(tokens, 8) - 1).bit_length())
    return describe(
        "shrink",
        _ShrinkParams,
        threads=32 * _SHRINK_WARPS,
        shared_bytes=8 * tiles * _SHRINK_WARPS * 17 * 4 + 8,
        cluster=splits,
        dtype=projection.weights[0].dtype,
        kK=projection.shape.inputs,
        kParts=parts,
        kSplits=splits,
        kTiles=tiles,
        kNorm=norm is not None,
        kNormOffset=norm is not None and norm.offset,
        **constants,
    )


def shrink(x: Tensor, projection: Projection, norm: Norm | None, *, chained: bool = False) -> Tensor:
    """Each part's scale norm(x) A^T, as [tokens, parts, padded rank]."""
    terms, kernel = projection.low_rank, shrink_kernel(projection, norm, len(x), jit.gpu_of(x.device))
    constants: dict[str, Any] = dict(kernel.constants)
    shrunk = x.new_empty(len(x), len(terms), constants["kRank"])
    params = _ShrinkParams(
        a=tuple(term and address(term.a) for term in terms),
        b=tuple(term and address(term.b) for term in terms),
        x=address(x),
        norm=address(norm.weight) if norm else None,
        shrunk=address(shrunk),
        x_stride=x.stride(0),
        rank=_ranks(terms),
        b_bytes=tuple(term.b.nbytes if term else 0 for term in terms),
        scale=tuple(term.scale if term else 0 for term in terms),
        tokens=len(x),
        eps=norm.eps if norm else 0,
        chained=chained,
    )
    grid = kernel.cluster * shrunk[0].numel() // 16, ceil_div(len(x), 8 * constants["kTiles"])
    jit.launch(kernel, params, grid, x.device)
    return shrunk


def add_terms(x: Tensor, projection: Projection, outputs: Sequence[Tensor]) -> None:
    """Adds each part's low-rank term to its outputs. `x` has had its norm."""
    terms, widths = projection.low_rank, projection.shape.outputs
    shrunk, tiles = shrink(x, projection, None), 1 if len(x) <= 64 else 4
    in_fours = all(is_aligned(each, 4) and each.shape[1] % 4 == 0 for each in outputs)
    own: dict[str, Any] = {"kParts": len(terms), "kWidth": 4 if in_fours else 1}
    kernel = describe(
        "add_term",
        _AddParams,
        threads=32 * _ADD_WARPS,
        dtype=x.dtype,
        **UNFUSED | expansion_constants(terms) | own,
        kTiles=tiles,
        kTokens=16 * tiles,
        kRows=16 * _ADD_WARPS,
        kGated=False,
    )
    strides = tuple(each.stride(0) for each in outputs)
    params = _AddParams(
        expansion_operands(shrunk, terms), tuple(map(address, outputs)), strides, widths, len(x)
    )
    grid = ceil_div(max(widths), 16 * _ADD_WARPS), ceil_div(len(x), 16 * tiles), len(terms)
    jit.launch(kernel, params, grid, x.device)
