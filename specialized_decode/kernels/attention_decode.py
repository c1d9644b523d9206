"""Launches csrc/attention/attention_decode.cu and, where the context is split,
csrc/attention/attention_merge.cu.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor

from .. import jit
from .._arithmetic import ceil_div
from ..errors import UnsupportedError
from ..operands import PAGE, AttentionWeights, DecodeMetadata, Pages
from ..tactics import footprints
from ._launching import address, describe, fields

_MAX_SPLITS = 72
_MERGE_THREADS = 128


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(
            ctypes.c_void_p, "q k v q_norm k_norm frequencies slots positions table keys values partial out"
        ),
        *fields(ctypes.c_int64, "q_stride k_stride v_stride table_stride"),
        *fields(ctypes.c_int, "kv_heads"),
        *fields(ctypes.c_float, "eps scale rotary_scale"),
    )


def check_head_dim(head_dim: int) -> None:
    if head_dim % 16 or head_dim > 256:
        raise UnsupportedError(
            f"the attention kernel takes head dimensions in multiples of 16 up to 256, not {head_dim}"
        )


def _splits(blocks: int, gpu: jit.Gpu) -> int:
    """Splits of the context, given the blocks that one split takes: as many as give each SM one."""
    return max(1, min(_MAX_SPLITS, gpu.sms // blocks))


def _merge_lanes(splits: int) -> int:
    return next((lanes for lanes in (1, 2, 4) if splits <= 4 * lanes), 8)


def kernels_for(
    group: int, dim: int, splits: int, width: int, weights: AttentionWeights, dtype: torch.dtype, gpu: jit.Gpu
) -> tuple[jit.Kernel, jit.Kernel]:
    pitch, warps = (dim + 8) * 2, 4 if dim > 128 else 8
    vectors = (min(group, 8) + 2 * width) * pitch
    stages = max(2, min(6, (footprints.room(gpu, large=False) - vectors) // (warps * 16 * pitch)))
    common: dict[str, Any] = {
        "dtype": dtype,
        "kDim": dim,
        "kGroup": group,
        "kGated": weights.gated,
        "kWarps": warps,
        "kSplits": splits,
    }
    common |= {"kWindow": weights.window, "kWidth": width}
    decode = describe(
        "attention_decode",
        _Params,
        threads=32 * warps,
        shared_bytes=warps * stages * 16 * pitch + vectors,
        kStages=stages,
        kPage=PAGE,
        kRotary=2 * len(weights.frequencies),
        kNorm=weights.q_norm is not None,
        kNormOffset=weights.q_norm is not None and weights.q_norm.offset,
        **common,
    )
    return decode, describe(
        "attention_merge", _Params, threads=_MERGE_THREADS, kLanes=_merge_lanes(splits), **common
    )


def attention_decode(
    q: Tensor, k: Tensor, v: Tensor, weights: AttentionWeights, pages: Pages, rows: DecodeMetadata
) -> Tensor:
    """Appends each row's k and v to its pages and attends over them. Gives [rows, heads * head dim].

    For our own chain only: `rows`, the table and the old pages are read while the previous kernel may still
    run.
    """
    gpu, (_, kv_heads, _, dim) = jit.gpu_of(q.device), pages.keys.shape
    heads = q.shape[1] // (2 * dim if weights.gated else dim)
    head_tiles = kv_heads * ceil_div(heads // kv_heads, 8)
    splits = _splits(len(q) * head_tiles, gpu)
    decode, merge = kernels_for(heads // kv_heads, dim, splits, rows.width, weights, q.dtype, gpu)
    out = q.new_empty(len(q), heads * dim)
    partial = q.new_empty(len(q), heads, splits, dim + 4, dtype=torch.float32) if splits > 1 else None
    params = _Params(
        *map(address, (q, k, v)),
        *(address(norm.weight) if norm else None for norm in (weights.q_norm, weights.k_norm)),
        *map(
            address,
            (
                weights.frequencies,
                rows.slots,
                rows.positions,
                pages.table,
                pages.keys,
                pages.values,
                partial,
                out,
            ),
        ),
        *(tensor.stride(0) for tensor in (q, k, v, pages.table)),
        kv_heads=kv_heads,
        eps=weights.q_norm.eps if weights.q_norm else 0,
        scale=weights.scale,
        rotary_scale=weights.rotary_scale,
    )
    large = rows.starts_late and splits * head_tiles * len(q) <= gpu.sms
    jit.launch(
        decode, params, (splits, head_tiles, len(q)), q.device, footprint=footprints.least(gpu, large=large)
    )
    if splits > 1:
        jit.launch(
            merge,
            params,
            (ceil_div(heads * dim // 4 * _merge_lanes(splits), _MERGE_THREADS), len(q)),
            q.device,
        )
    return out
