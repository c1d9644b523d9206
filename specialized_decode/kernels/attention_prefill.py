"""Causal attention for packed sequences over their pages, in Triton.

A segment reads its old context from the pages, and its own keys and values from a scratch tensor with the
same row pitch, so one loop serves both, and nothing depends on whether it writes. No size that varies with
the prompt is a compile-time constant. On Hopper, `attention_long` attends in a long pass.
"""

import math

from torch import Tensor

from ..operands import CHUNK, PAGE, AttentionWeights, Pages, PrefillMetadata
from . import attention_long
from ._triton import tl, triton
from ._variable_length import chunk_of, segment_of
from .ahead import launch


@triton.jit
def _turn(
    heads: tl.tensor, mask: tl.tensor, weight: tl.tensor, columns: tl.tensor, partners: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, eps: float, D: tl.constexpr, OFFSET: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Norm and rotary for the heads that start at `heads`."""
    x, other = (
        tl.load(heads + columns, mask, 0.0).to(tl.float32),
        tl.load(heads + partners, mask, 0.0).to(tl.float32),
    )
    if weight is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None]
        x *= scale * (tl.load(weight + columns, columns < D, 0.0).to(tl.float32) + OFFSET)
        other *= scale * (tl.load(weight + partners, columns < D, 0.0).to(tl.float32) + OFFSET)
    return x * cos + other * sin


@triton.jit(do_not_specialize=["table_stride"])
def _append(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, frequencies: tl.tensor,
    slots: tl.tensor, positions: tl.tensor, used: tl.tensor, table: tl.tensor, keys: tl.tensor,
    values: tl.tensor,
    new_keys: tl.tensor, new_values: tl.tensor, out: tl.tensor,
    q_stride: int, k_stride: int, v_stride: int, table_stride: int, eps: float, rotary_scale: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, Q_PITCH: tl.constexpr, HALF: tl.constexpr,
    OFFSET: tl.constexpr,
    PAGE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_KV: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    heads = tl.arange(0, BLOCK_H)[:, None]
    out += (token * HEADS + heads) * D + columns
    mask = (heads < HEADS) & (columns < D)
    if token >= tl.load(used):
        tl.store(out, 0.0, mask)
        return

    position, turned = tl.load(positions + token), columns < 2 * HALF
    angle = position.to(tl.float32) * tl.load(frequencies + columns % HALF)
    cos = tl.where(turned, tl.cos(angle) * rotary_scale, 1.0)
    sin = tl.where(turned, tl.sin(angle) * tl.where(columns < HALF, -rotary_scale, rotary_scale), 0.0)
    partners = tl.where(turned, (columns + HALF) % (2 * HALF), columns)
    tl.store(
        out,
        _turn(
            q + token * q_stride + heads * Q_PITCH, mask, q_norm, columns, partners, cos, sin, eps, D, OFFSET
        ),
        mask,
    )

    kv_heads, slot = tl.arange(0, BLOCK_KV)[:, None], tl.load(slots + token).to(tl.int64)
    kv_mask = (kv_heads < KV_HEADS) & (columns < D)
    key = _turn(
        k + token * k_stride + kv_heads * D, kv_mask, k_norm, columns, partners, cos, sin, eps, D, OFFSET
    )
    value = tl.load(v + token * v_stride + kv_heads * D + columns, kv_mask)
    at = (kv_heads.to(tl.int64) * tl.num_programs(0) + token) * D + columns
    tl.store(new_keys + at, key, kv_mask)
    tl.store(new_values + at, value, kv_mask)
    page = tl.load(table + slot * table_stride + position // PAGE, slot >= 0, 0).to(tl.int64)
    at = ((page * KV_HEADS + kv_heads) * PAGE + position % PAGE) * D + columns
    tl.store(keys + at, key, kv_mask & (slot >= 0))
    tl.store(values + at, value, kv_mask & (slot >= 0))


@triton.jit(do_not_specialize=["table_stride", "tokens"])
def _attend(
    out: tl.tensor, gates: tl.tensor, keys: tl.tensor, values: tl.tensor, new_keys: tl.tensor,
    new_values: tl.tensor,
    table: tl.tensor, segments: tl.tensor, chunks: tl.tensor, gate_stride: int, table_stride: int,
    tokens: int, scale: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    CHUNK: tl.constexpr, PACK: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    # A block's CHUNK rows are TOKENS tokens of PACK heads that share their keys, so a short segment leaves
    # fewer of them idle.
    TOKENS: tl.constexpr = CHUNK // PACK
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest first
    index, offset = chunk_of(chunks, block // HEADS)
    start, length, position, slot, _, _ = segment_of(segments, index)
    head, offset = block % (HEADS // PACK) * PACK, offset + block % HEADS // (HEADS // PACK) * TOKENS
    if offset >= length:
        return
    # Only a tile's start is 64-bit: whole tiles of such offsets would spill.
    rows, heads = tl.arange(0, CHUNK)[:, None] // PACK, head + tl.arange(0, CHUNK)[:, None] % PACK
    columns = tl.arange(0, BLOCK_D)[None, :]
    mask = (offset + rows < length) & (columns < D)
    out += (start + offset) * HEADS * D
    q = tl.load(out + ((rows * HEADS + heads) * D + columns), mask, 0.0)

    # The peak starts finite, since a row's window may miss a whole tile.
    peak, total = tl.full((CHUNK,), -1e30, tl.float32), tl.zeros((CHUNK,), tl.float32)
    result = tl.zeros((CHUNK, BLOCK_D), tl.float32)
    kv_head, within = (head // (HEADS // KV_HEADS)).to(tl.int64), tl.arange(0, BLOCK_N)
    end = tl.minimum(offset + TOKENS, length)
    # The tiles of the old context come first, and then the segment's own. Each kind counts from its start.
    old_span, old_from, new_from = tl.cdiv(position, BLOCK_N) * BLOCK_N, 0, 0
    if WINDOW:
        seen = tl.maximum(position + offset - WINDOW + 1, 0)
        old_from = tl.where(seen < position, seen // BLOCK_N * BLOCK_N, old_span)
        new_from = tl.maximum(seen - position, 0) // BLOCK_N * BLOCK_N
    for tile in range(old_from, old_span + end - new_from, BLOCK_N):
        old = tile < old_span
        first = tl.where(old, tile, tile - old_span + new_from)
        page = tl.load(table + slot * table_stride + first // PAGE, old, 0).to(tl.int64)
        in_pool = (page * KV_HEADS + kv_head) * PAGE + first % PAGE
        at = tl.where(old, in_pool, kv_head * tokens + start + first) * D
        inside = within[:, None] * D + columns
        # The rest of a page may hold anything.
        written = (columns < D) & (first + within[:, None] < tl.where(old, position, end))
        if WINDOW:
            positions = tl.where(old, first, position + first) + within
            written &= positions[:, None] >= seen
        seen_keys = tl.load(tl.where(old, keys, new_keys) + at + inside, written, 0.0)
        scores = tl.dot(q, tl.trans(seen_keys)) * (scale * 1.4426950408889634)
        last = tl.where(old, position - 1, offset + rows)
        scores = tl.where(first + within[None, :] <= last, scores, -float("inf"))
        if WINDOW:
            scores = tl.where(positions[None, :] > position + offset + rows - WINDOW, scores, -float("inf"))
        top = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - top[:, None]), tl.exp2(peak - top)
        seen_values = tl.load(tl.where(old, values, new_values) + at + inside, written, 0.0)
        result = tl.dot(weights.to(q.dtype), seen_values, result * shrink[:, None])
        peak, total = top, total * shrink + tl.sum(weights, 1)

    result /= total[:, None]
    if gates is not None:
        gate = tl.load(
            gates + (start + offset) * gate_stride + (rows * gate_stride + (2 * heads + 1) * D + columns),
            mask,
            0.0,
        )
        result *= tl.sigmoid(gate.to(tl.float32))
    tl.store(out + ((rows * HEADS + heads) * D + columns), result, mask)


def attention_prefill(
    q: Tensor, k: Tensor, v: Tensor, weights: AttentionWeights, pages: Pages, segments: PrefillMetadata
) -> Tensor:
    """Attends over each segment and the pages before it, and appends k and v if it writes.

    Gives [tokens, heads * head dim].
    """
    _, kv_heads, _, dim = pages.keys.shape
    pitch, norm, pow2 = 2 * dim if weights.gated else dim, weights.q_norm, triton.next_power_of_2
    heads = q.shape[1] // pitch
    out = q.new_empty(len(q), heads * dim)  # holds the finished queries in between
    pools = (pages.keys, pages.values, *(k.new_empty(kv_heads, len(k), dim) for _ in "kv"))
    launch(
        _append, (len(q),), q, k, v,
        *(each.weight if each else None for each in (weights.q_norm, weights.k_norm)),
        weights.frequencies, *segments.tokens[:2], segments.used, pages.table, *pools, out,
        q.stride(0), k.stride(0), v.stride(0), pages.table.stride(0), norm.eps if norm else 0.0,
        weights.rotary_scale,
        heads, kv_heads, dim, pitch, len(weights.frequencies), int(norm is not None and norm.offset),
        PAGE, pow2(heads), pow2(kv_heads), pow2(dim),
    )  # fmt: skip
    pack = math.gcd(heads // kv_heads, 16)
    if attention_long.takes(q, weights, pages, segments, pack):
        attention_long.attend(out, q, pools[2:], weights, pages, segments, pack)
        return out
    launch(
        _attend, (len(segments.chunks) * heads,), out, q if weights.gated else None,
        *pools, pages.table, segments.table,
        segments.chunks, q.stride(0), pages.table.stride(0), len(q), weights.scale,
        heads, kv_heads, dim, PAGE, weights.window,
        CHUNK, pack, 32 if dim > 128 else 64, pow2(dim), num_stages=2, num_warps=4,
    )  # fmt: skip
    return out
