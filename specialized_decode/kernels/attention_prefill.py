"""Causal attention for packed sequences over their pages, in Triton.

The new keys and values go to the pages first, so old and new context are read in one way. No size that varies with the
prompt is a compile-time constant.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..operands import CHUNK, PAGE, AttentionWeights, Pages, Segments
from ._packed import chunk_of, output_for, segment_of


@triton.jit
def _turn(
    heads: tl.tensor, mask: tl.tensor, weight: tl.tensor, columns: tl.tensor, partners: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, eps: float, D: tl.constexpr, OFFSET: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Norm and rotary for the heads that start at `heads`."""
    x, other = tl.load(heads + columns, mask, 0.0).to(tl.float32), tl.load(heads + partners, mask, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None]
        x *= scale * (tl.load(weight + columns, columns < D, 0.0).to(tl.float32) + OFFSET)
        other *= scale * (tl.load(weight + partners, columns < D, 0.0).to(tl.float32) + OFFSET)
    return x * cos + other * sin


@triton.jit(do_not_specialize=["table_stride"])
def _append(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, frequencies: tl.tensor,
    slots: tl.tensor, positions: tl.tensor, table: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor,
    q_stride: int, k_stride: int, v_stride: int, table_stride: int, eps: float, rotary_scale: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, Q_PITCH: tl.constexpr, HALF: tl.constexpr, OFFSET: tl.constexpr,
    PAGE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_KV: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    position, turned = tl.load(positions + token), columns < 2 * HALF
    angle = position.to(tl.float32) * tl.load(frequencies + columns % HALF)
    cos = tl.where(turned, tl.cos(angle) * rotary_scale, 1.0)
    sin = tl.where(turned, tl.sin(angle) * tl.where(columns < HALF, -rotary_scale, rotary_scale), 0.0)
    partners = tl.where(turned, (columns + HALF) % (2 * HALF), columns)

    heads = tl.arange(0, BLOCK_H)[:, None]
    mask = (heads < HEADS) & (columns < D)
    query = _turn(q + token * q_stride + heads * Q_PITCH, mask, q_norm, columns, partners, cos, sin, eps, D, OFFSET)
    tl.store(out + (token * HEADS + heads) * D + columns, query, mask)

    kv_heads = tl.arange(0, BLOCK_KV)[:, None]
    kv_mask = (kv_heads < KV_HEADS) & (columns < D)
    page = tl.load(table + tl.load(slots + token).to(tl.int64) * table_stride + position // PAGE).to(tl.int64)
    at = ((page * KV_HEADS + kv_heads) * PAGE + position % PAGE) * D + columns
    key = _turn(k + token * k_stride + kv_heads * D, kv_mask, k_norm, columns, partners, cos, sin, eps, D, OFFSET)
    tl.store(keys + at, key, kv_mask)
    tl.store(values + at, tl.load(v + token * v_stride + kv_heads * D + columns, kv_mask), kv_mask)


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    out: tl.tensor, gates: tl.tensor, keys: tl.tensor, values: tl.tensor, table: tl.tensor,
    segments: tl.tensor, chunks: tl.tensor, gate_stride: int, table_stride: int, scale: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(1)
    index, offset = chunk_of(chunks, tl.num_programs(0) - 1 - tl.program_id(0))  # the longest first
    start, length, position, slot, _, _ = segment_of(segments, index)
    rows, columns = offset + tl.arange(0, CHUNK)[:, None], tl.arange(0, BLOCK_D)[None, :]
    mask = (rows < length) & (columns < D)
    out += ((start + rows) * HEADS + head) * D + columns
    q = tl.load(out, mask, 0.0)

    peak, total = tl.full((CHUNK,), -float("inf"), tl.float32), tl.zeros((CHUNK,), tl.float32)
    result = tl.zeros((CHUNK, BLOCK_D), tl.float32)
    end = position + tl.minimum(offset + CHUNK, length)
    for first in range(0, end, BLOCK_N):
        page, seen = tl.load(table + slot * table_stride + first // PAGE).to(tl.int64), first + tl.arange(0, BLOCK_N)
        at = ((page * KV_HEADS + head // (HEADS // KV_HEADS)) * PAGE + seen[:, None] % PAGE) * D + columns
        written = (seen[:, None] < end) & (columns < D)  # the rest of a page may hold anything
        scores = tl.dot(q, tl.trans(tl.load(keys + at, written, 0.0))) * (scale * 1.4426950408889634)
        scores = tl.where(seen[None, :] <= position + rows, scores, -float("inf"))
        top = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - top[:, None]), tl.exp2(peak - top)
        result = tl.dot(weights.to(q.dtype), tl.load(values + at, written, 0.0), result * shrink[:, None])
        peak, total = top, total * shrink + tl.sum(weights, 1)

    result /= total[:, None]
    if gates is not None:
        gate = tl.load(gates + (start + rows) * gate_stride + (2 * head + 1) * D + columns, mask, 0.0)
        result *= tl.sigmoid(gate.to(tl.float32))
    tl.store(out, result, mask)


def attention_prefill(q: Tensor, k: Tensor, v: Tensor, weights: AttentionWeights, pages: Pages, segments: Segments) -> Tensor:
    """Appends the segments' k and v to their pages and attends over them. Gives [tokens, heads * head dim]."""
    _, kv_heads, _, dim = pages.keys.shape
    pitch, norm, pow2 = 2 * dim if weights.gated else dim, weights.q_norm, triton.next_power_of_2
    heads = q.shape[1] // pitch
    out = output_for(q, heads * dim, segments)  # holds the finished queries in between
    _append[(len(segments.tokens.slots),)](
        q, k, v, *(each.weight if each else None for each in (weights.q_norm, weights.k_norm)), weights.frequencies,
        *segments.tokens, pages.table, pages.keys, pages.values, out,
        q.stride(0), k.stride(0), v.stride(0), pages.table.stride(0), norm.eps if norm else 0.0, weights.rotary_scale,
        heads, kv_heads, dim, pitch, len(weights.frequencies), int(norm is not None and norm.offset),
        PAGE, pow2(heads), pow2(kv_heads), pow2(dim),
    )  # fmt: skip
    _attend[(len(segments.chunks), heads)](
        out, q if weights.gated else None, pages.keys, pages.values, pages.table, segments.table, segments.chunks,
        q.stride(0), pages.table.stride(0), weights.scale,
        heads, kv_heads, dim, PAGE, CHUNK, 32 if dim > 128 else 64, pow2(dim), num_stages=2,
    )  # fmt: skip
    return out
