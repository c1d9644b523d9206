"""Launches csrc/attention/attention_prefill.cu, Hopper's attention for long passes and long contexts."""

import ctypes
import math
from collections.abc import Sequence

from torch import Tensor

from .. import jit
from ..operands import CHUNK, PAGE, AttentionWeights, Pages, PrefillMetadata
from ._launching import address, describe, fields, is_aligned

_TOKENS = 2048  # of a pass, from which its blocks fill the GPU
_ROWS, _STAGES = 128, 6


class _Params(ctypes.Structure):
    _fields_ = (
        ("maps", ctypes.c_ubyte * 512),
        *fields(ctypes.c_void_p, "out gates table segments chunks"),
        *fields(ctypes.c_int64, "gate_stride table_stride"),
        ("tokens", ctypes.c_int),
        ("scale", ctypes.c_float),
    )


def takes(q: Tensor, weights: AttentionWeights, pages: Pages, segments: PrefillMetadata, pack: int) -> bool:
    """`pack` is the number of heads in a block. With one, a block would reach beyond its chunk.

    After a long context, a pass of any size takes as long as one block's walk over the pages.
    """
    fits = pages.keys.shape[3] in (64, 128, 256) and pack > 1 and not weights.window
    return (len(q) >= _TOKENS or segments.is_deep) and fits and is_aligned(q, 2) and jit.gpu_of(q.device).tma


def attend(
    out: Tensor,
    q: Tensor,
    own: Sequence[Tensor],
    weights: AttentionWeights,
    pages: Pages,
    segments: PrefillMetadata,
    pack: int,
) -> None:
    """`out` holds the finished queries, `q` the gates, and `own` the keys and values of this pass."""
    _, kv_heads, _, dim = pages.keys.shape
    heads = out.shape[1] // dim
    maps = b"".join(jit.tensor_map(each.view(-1, dim), PAGE, dim // 64) for each in (*pages[:2], *own))
    params = _Params(
        (ctypes.c_ubyte * len(maps)).from_buffer_copy(maps),
        *map(address, (out, q, pages.table, segments.table, segments.chunks)),
        q.stride(0),
        pages.table.stride(0),
        len(q),
        weights.scale * math.log2(math.e),
    )
    kernel = describe(
        "attention_prefill",
        _Params,
        threads=2 * _ROWS,
        shared_bytes=_STAGES * PAGE * dim * 2 + 128,
        arch_specific=True,
        dtype=q.dtype,
        kHeads=heads,
        kKvHeads=kv_heads,
        kDim=dim,
        kPack=pack,
        kGated=weights.gated,
        kStages=_STAGES,
    )
    jit.launch(kernel, params, (len(segments.chunks) * heads * CHUNK // _ROWS,), q.device, overlap=False)
