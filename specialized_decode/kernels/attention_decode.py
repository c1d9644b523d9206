"""Launches the kernels of csrc/attention, for decode and verify steps."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from .. import jit
from .._arithmetic import ceil_div
from ..errors import UnsupportedError
from ..operands import AttentionWeights, DecodeMetadata, Pages
from ..spec import AttentionSpec
from ..tactics import footprints
from ._launching import address, describe, fields, is_aligned

_MAX_SPLITS = 72
_DEALT_SPLITS = 16  # that a long sequence may have beside others; a thread of the merge holds so many
_THREADS = 128  # of the kernels before and after
_VERIFY_WARPS, _VERIFY_RUN = 8, 4
_LEAST = 3  # stages of a verify step, for whose sake it has fewer teams


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "q k v q_norm k_norm frequencies cos_sin slots positions table"),
        *fields(ctypes.c_void_p, "shares splits keys values queries partial out"),
        *fields(ctypes.c_int64, "q_stride k_stride v_stride table_stride"),
        *fields(ctypes.c_int, "kv_heads"),
        *fields(ctypes.c_float, "eps scale rotary_scale"),
    )


def check_head_dim(head_dim: int) -> None:
    if head_dim % 16 or head_dim > 256:
        raise UnsupportedError(
            f"the attention kernel takes head dimensions in multiples of 16 up to 256, not {head_dim}"
        )


def check_pages(pages: Pages) -> None:
    """Checks a host's pools."""
    keys, values, table = pages
    if keys.shape[2] % 16:
        raise UnsupportedError(f"its cache has blocks of {keys.shape[2]} tokens, not of a multiple of 16")
    fits = keys.stride() == values.stride() and max(keys.stride()) < 2**31 // keys.shape[1]
    if not (fits and is_aligned(keys, 8) and is_aligned(values, 8)):
        raise UnsupportedError(f"its cache has the strides {keys.stride()}, which attention does not take")
    if table.dtype != torch.int32 or table.stride(1) != 1:
        raise UnsupportedError("its block table is not one of int32 rows")


def _blocks_a_split(kv_heads: int, group: int, width: int) -> int:
    return kv_heads * ceil_div(group * width, 8 if width == 1 else 8 * _VERIFY_WARPS)


def splits_to_deal(spec: AttentionSpec, sequences: int, width: int, gpu: jit.Gpu) -> tuple[int, int]:
    """As many as give each SM a block, and the most that one sequence takes of them; or else zeros."""
    wave = gpu.sms // _blocks_a_split(spec.kv_heads, spec.heads // spec.kv_heads, width)
    if sequences == 1 or wave < 2:
        return 0, 0
    return wave, min(wave, _MAX_SPLITS, max(_DEALT_SPLITS, wave // sequences))


def attention_decode(
    q: Tensor, k: Tensor, v: Tensor, weights: AttentionWeights, pages: Pages, rows: DecodeMetadata
) -> Tensor:
    """Appends each row's k and v to its pages and attends over them. Gives [rows, heads * head dim].

    For our own chain only: `rows`, the table and the old pages are read while the previous kernel may still
    run.
    """
    gpu, (_, kv_heads, _, dim) = jit.gpu_of(q.device), pages.keys.shape
    heads, sequences = q.shape[1] // (2 * dim if weights.gated else dim), len(q) // rows.width
    group, params = heads // kv_heads, _params(q, k, v, weights, pages, rows)
    blocks = _blocks_a_split(kv_heads, group, rows.width)
    even = max(1, min(_MAX_SPLITS, gpu.sms // (sequences * blocks)))  # as many as give each SM a block
    splits = rows.shares.most if rows.shares else even
    run = _VERIFY_RUN if rows.width > 1 else 4 if dim > 128 else 8
    constants = _constants(weights, pages, group, rows.width, splits, run)
    constants["kByLength"] = bool(rows.shares)
    rotary = _rotary_constants(weights, rows)

    out = q.new_empty(len(q), heads * dim)
    partial = q.new_empty(len(q), heads, splits, dim + 4, dtype=torch.float32) if splits > 1 else None
    queries = q.new_empty(out.shape) if rows.width > 1 else None
    params.queries, params.partial, params.out = map(address, (queries, partial, out))
    if rows.width > 1:
        _append(params, k, heads + kv_heads, _constants(weights, pages, group) | rotary | {"kQueries": True})
        kernel = _verify_kernel(weights, gpu, constants)
    else:
        kernel = _decode_kernel(gpu, constants | rotary)
    large = rows.starts_late and even * blocks * sequences <= gpu.sms
    footprint = footprints.least(gpu, large=large)
    grid = (blocks, len(rows.shares.blocks)) if rows.shares else (splits, blocks, sequences)
    jit.launch(kernel, params, grid, q.device, footprint=footprint)
    if splits > 1:
        # The splits of each lane, and the threads of a block. A single row has SMs to spare.
        held, threads = (4, _THREADS) if len(q) > 1 else (1, _THREADS) if dim > 128 else (2, 64)
        lanes = min(32 // held, 1 << (ceil_div(even, held) - 1).bit_length())
        merge = describe("attention_merge", _Params, threads=threads, kLanes=lanes, **constants)
        jit.launch(merge, params, (ceil_div(heads * dim // 4 * lanes, threads), len(q)), q.device)
    return out


def attention_append(
    k: Tensor, v: Tensor, weights: AttentionWeights, pages: Pages, rows: DecodeMetadata
) -> None:
    """Writes each row's k and v to its pages, and attends to nothing. `rows` may be any tokens."""
    constants = _constants(weights, pages, 1) | _rotary_constants(weights, rows) | {"kQueries": False}
    _append(_params(k, k, v, weights, pages, rows), k, pages.keys.shape[1], constants)


def _params(
    q: Tensor, k: Tensor, v: Tensor, weights: AttentionWeights, pages: Pages, rows: DecodeMetadata
) -> _Params:
    return _Params(
        *map(address, (q, k, v)),
        *(address(norm.weight) if norm else None for norm in (weights.q_norm, weights.k_norm)),
        *map(address, (weights.frequencies, rows.cos_sin, rows.slots, rows.positions, pages.table)),
        *map(address, (*(rows.shares[:2] if rows.shares else (None, None)), pages.keys, pages.values)),
        q_stride=q.stride(0),
        k_stride=k.stride(0),
        v_stride=v.stride(0),
        table_stride=pages.table.stride(0),
        kv_heads=pages.keys.shape[1],
        eps=weights.q_norm.eps if weights.q_norm else 0,
        scale=weights.scale,
        rotary_scale=weights.rotary_scale,
    )


def _constants(
    weights: AttentionWeights, pages: Pages, group: int, width: int = 1, splits: int = 1, run: int = 1
) -> dict[str, Any]:
    """Those of attention.cuh."""
    return {
        "dtype": pages.keys.dtype,
        "kDim": pages.keys.shape[3],
        "kPage": pages.keys.shape[2],
        **dict(zip(("kPagePitch", "kHeadPitch", "kTokenPitch"), pages.keys.stride(), strict=False)),
        "kGroup": group,
        "kGated": weights.gated,
        "kWindow": weights.window,
        "kFirstSeen": weights.first_seen,
        "kWidth": width,
        "kSplits": splits,
        "kByLength": False,
        "kRun": run,
    }


def _rotary_constants(weights: AttentionWeights, rows: DecodeMetadata) -> dict[str, Any]:
    norm = weights.q_norm
    return {
        "kRotary": 2 * len(weights.frequencies),
        "kGivenAngles": rows.cos_sin is not None,
        "kNorm": norm is not None,
        "kNormOffset": norm is not None and norm.offset,
    }


def _append(params: _Params, k: Tensor, warps: int, constants: dict[str, Any]) -> None:
    kernel = describe("attention_append", _Params, threads=_THREADS, **constants)
    jit.launch(kernel, params, (len(k), ceil_div(32 * warps, _THREADS)), k.device)


def _decode_kernel(gpu: jit.Gpu, constants: dict[str, Any]) -> jit.Kernel:
    pitch, warps = (constants["kDim"] + 8) * 2, constants["kRun"]
    vectors = (min(constants["kGroup"], 8) + 2) * pitch
    stages = max(2, min(6, (footprints.room(gpu, large=False) - vectors) // (warps * 16 * pitch)))
    return describe(
        "attention_decode",
        _Params,
        threads=32 * warps,
        shared_bytes=warps * stages * 16 * pitch + vectors,
        kStages=stages,
        **constants,
    )


def _verify_kernel(weights: AttentionWeights, gpu: jit.Gpu, constants: dict[str, Any]) -> jit.Kernel:
    dim, eights = constants["kDim"], ceil_div(constants["kGroup"] * constants["kWidth"], 8)
    team_warps = ceil_div(eights, ceil_div(eights, _VERIFY_WARPS))
    tile, queries = (rows * (dim + 8) * 2 for rows in (16, 8 * team_warps))
    tiles = (footprints.room(gpu, large=False) - queries) // tile
    teams = next(
        (each for each in (4, 2) if each * team_warps <= _VERIFY_WARPS and tiles >= _LEAST * each), 1
    )
    stages = max(2, min(8, tiles // teams))
    return describe(
        "attention_verify",
        _Params,
        threads=32 * teams * team_warps,
        shared_bytes=max(stages * teams * tile + queries, teams * team_warps * 8 * (dim + 4) * 4),
        kTeamWarps=team_warps,
        kStages=stages,
        kCausal=weights.causal,
        **constants,
    )
