"""Gated DeltaNet over packed sequences, a chunk of 64 tokens at a time, in Triton.

Let G be the running sum of the log-decays in a chunk, S the state before it, and U = V - exp(G) K S. The
chunk's deltas are T beta U, where T inverts I + A, and A[i, j] = beta_i exp(G_i - G_j) k_i . k_j below the
diagonal. `_solve` finds T for all chunks at once, and multiplies it into the two matrices that take U to the
outputs and to the next state. That leaves `_scan` four products a chunk, only two of them in series, with S
in FP32 registers throughout.

Where keys repeat, the deltas cancel and their rounding errors would not. So they are never formed: the
cancelling happens inside those two matrices, before they are rounded. q and k stay as the conv left them, and
their L2 norms are FP32 factors of rows and columns, which spares another rounding. No size that varies with
the prompt is a compile-time constant.
"""

import torch
from torch import Tensor

from .. import jit
from ..operands import CHUNK, GdnState, GdnWeights, PrefillMetadata
from ._triton import tl, triton
from ._variable_length import chunk_of, segment_of
from .ahead import launch

FEW_SEGMENTS = 2
_DEEP_SCAN_BYTES = 160 * 1024  # of shared memory, for a third stage


def _phases(segments: PrefillMetadata) -> tuple[int, ...]:
    """For each launch, the segments that sit it out: 1 those that do not write, 0 those that do, -1 none."""
    return (1, 0) if segments.phases == 2 else (-1,)


@triton.jit(do_not_specialize=["idle"])
def _convolve(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, history: tl.tensor, out: tl.tensor,
    segments: tl.tensor, chunks: tl.tensor, idle: int, x_stride: int, slot_stride: int, channel_stride: int,
    time_stride: int,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, HISTORY: tl.constexpr, TIMES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index, offset = chunk_of(chunks, tl.program_id(0))
    start, length, _, slot, write_slot, _ = segment_of(segments, index)
    offset += tl.program_id(2) * TIMES
    if (offset >= length) | ((write_slot < 0).to(tl.int32) == idle):
        return
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    history += slot * slot_stride + channels * channel_stride
    # A thread keeps its channels' whole window in registers.
    inputs, taps = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    for step in tl.static_range(WIDTH - 1 + TIMES):
        at = offset + step - (WIDTH - 1)
        value = tl.load(x + (start + at) * x_stride + channels, inside & (at >= 0) & (at < length), 0.0)
        if step < WIDTH - 1:
            value = tl.load(history + (at + HISTORY) * time_stride, inside & (at < 0), value)
        inputs += (value,)
    for tap in tl.static_range(WIDTH):
        taps += (tl.load(weight + channels * WIDTH + tap, inside, 0.0).to(tl.float32),)
    base = (
        tl.zeros((BLOCK,), tl.float32)
        if bias is None
        else tl.load(bias + channels, inside, 0.0).to(tl.float32)
    )
    for step in tl.static_range(TIMES):
        total = base
        for tap in tl.static_range(WIDTH):
            total += taps[tap] * inputs[step + tap].to(tl.float32)
        tl.store(
            out + (start + offset + step) * CHANNELS + channels,
            total * tl.sigmoid(total),
            inside & (offset + step < length),
        )


@triton.jit
def _keep_history(
    x: tl.tensor, history: tl.tensor, segments: tl.tensor,
    x_stride: int, slot_stride: int, channel_stride: int, time_stride: int,
    CHANNELS: tl.constexpr, HISTORY: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    start, length, _, read_slot, write_slot, _ = segment_of(segments, tl.program_id(0))
    rows, channels = tl.arange(0, ROWS)[:, None], tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (rows < HISTORY) & (channels < CHANNELS) & (write_slot >= 0)
    x += start * x_stride + channels
    history += channels * channel_stride
    times = length - HISTORY + rows  # before the segment's start, the inputs come from the old state
    last = tl.load(x + times * x_stride, mask & (times >= 0), 0.0).to(tl.float32)
    last += tl.load(
        history + read_slot * slot_stride + (times + HISTORY) * time_stride, mask & (times < 0), 0.0
    ).to(tl.float32)
    tl.debug_barrier()  # a short segment shifts the state in place
    tl.store(history + write_slot * slot_stride + rows * time_stride, last, mask)


@triton.jit
def _solve(
    mixed: tl.tensor, a: tl.tensor, b: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor,
    to_outputs: tl.tensor, to_state: tl.tensor, factors: tl.tensor, segments: tl.tensor, chunks: tl.tensor,
    a_stride: int, b_stride: int, scale: float,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    chunk, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    index, offset = chunk_of(chunks, chunk)
    start, length, _, _, write_slot, _ = segment_of(segments, index)
    if offset >= length:
        return
    rows, keys = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)[None, :]
    tokens, live = start + offset + rows, offset + rows < length

    dt = tl.load(a + tokens * a_stride + head, live, 0.0).to(tl.float32) + tl.load(dt_bias + head).to(
        tl.float32
    )
    small = tl.exp(-tl.abs(dt))
    softplus = tl.maximum(dt, 0.0) + tl.where(
        small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
    )
    log_decay = -tl.exp(tl.load(a_log + head).to(tl.float32)) * softplus
    # exp(-30) already forgets everything, and a larger term would swallow the small ones after it in the sum.
    decays = tl.cumsum(tl.where(live, tl.where(log_decay < -30.0, -30.0, log_decay), 0.0), 0)
    beta = tl.where(live, tl.sigmoid(tl.load(b + tokens * b_stride + head, live, 0.0).to(tl.float32)), 0.0)

    queries = (
        mixed + tokens[:, None] * (2 * KEY_HEADS * K + HEADS * V) + head // (HEADS // KEY_HEADS) * K + keys
    )
    q = tl.load(queries, live[:, None] & (keys < K), 0.0)
    k = tl.load(queries + KEY_HEADS * K, live[:, None] & (keys < K), 0.0)
    q_scale = tl.rsqrt(tl.sum(q.to(tl.float32) * q.to(tl.float32), 1) + 1e-6)
    k_scale = tl.rsqrt(tl.sum(k.to(tl.float32) * k.to(tl.float32), 1) + 1e-6)

    # No entry of these matrices is far above 1, so FP16 serves, with three bits more than BF16.
    half: tl.constexpr = tl.float16 if k.dtype == tl.bfloat16 else k.dtype
    i, j = rows[:, None], rows[None, :]
    between = tl.where(
        i >= j, tl.exp(tl.minimum(decays[:, None] - decays[None, :], 0.0)) * k_scale[None, :], 0.0
    )
    lower = tl.where(i > j, tl.dot(k, tl.trans(k)) * between * (beta * k_scale)[:, None], 0.0)
    attended = (tl.dot(q, tl.trans(k)) * between * q_scale[:, None]).to(half)
    # Invert by doubling: given the diagonal blocks of one size, two products give those of twice the size.
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -lower, 0.0))
    for level in range(1, 6):
        corner, known = tl.where((i ^ j) >> level == 1, -lower, 0.0).to(half), inverse.to(half)
        inverse = tl.dot(tl.dot(known, corner).to(half), known, inverse)

    solved = chunk * HEADS + head
    tl.store(
        to_outputs + solved * CHUNK * CHUNK + (i * CHUNK + j),
        tl.dot(attended, inverse.to(half)) * (beta * scale)[None, :],
    )
    factors += solved * 3 * CHUNK + rows
    tl.store(factors, tl.exp(decays) * k_scale)
    tl.store(factors + CHUNK, tl.exp(decays) * q_scale * scale)
    tl.store(factors + 2 * CHUNK, tl.exp(decays))
    if (write_slot < 0) & (offset + CHUNK >= length):  # nothing reads the state after this chunk
        return
    last = tl.sum(tl.where(rows == CHUNK - 1, decays, 0.0))
    remaining = (tl.exp(last - decays) * k_scale)[:, None] * inverse * beta[None, :]
    high = remaining.to(k.dtype)  # with this part alone, the state could be twenty times further off
    product = tl.dot(tl.trans(k), high, tl.dot(tl.trans(k), (remaining - high.to(tl.float32)).to(k.dtype)))
    tl.store(to_state + solved * BLOCK_K * CHUNK + (tl.arange(0, BLOCK_K)[:, None] * CHUNK + j), product)


@triton.jit(do_not_specialize=["idle"])
def _scan(
    mixed: tl.tensor, to_outputs: tl.tensor, to_state: tl.tensor, factors: tl.tensor, state: tl.tensor,
    out: tl.tensor,
    segments: tl.tensor, idle: int, slot_stride: int, head_stride: int, value_stride: int, key_stride: int,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    head = tl.program_id(1)
    start, length, _, read_slot, write_slot, first_chunk = segment_of(segments, tl.program_id(0))
    if (length == 0) | ((write_slot < 0).to(tl.int32) == idle):
        return
    # Everything is transposed, so that the left operand of each product is already in registers.
    times, keys = tl.arange(0, CHUNK)[None, :], tl.arange(0, BLOCK_K)[:, None]
    times_down, keys_across = tl.arange(0, CHUNK)[:, None], tl.arange(0, BLOCK_K)[None, :]
    rows = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    state += head * head_stride + keys_across * key_stride + rows * value_stride
    held = (keys_across < K) & (rows < V)
    s = tl.load(state + read_slot * slot_stride, held, 0.0).to(tl.float32)

    for chunk in range(tl.cdiv(length, CHUNK)):
        first, live = start + chunk * CHUNK, chunk * CHUNK + times < length  # only a tile's start is 64-bit
        queries = mixed + first * CHANNELS + head // (HEADS // KEY_HEADS) * K + (times * CHANNELS + keys)
        q = tl.load(queries, live & (keys < K), 0.0)
        k = tl.load(queries + KEY_HEADS * K, live & (keys < K), 0.0)
        v = tl.load(
            mixed + first * CHANNELS + 2 * KEY_HEADS * K + head * V + (times * CHANNELS + rows),
            live & (rows < V),
            0.0,
        )
        solved, goes_on = (
            (first_chunk + chunk) * HEADS + head,
            (write_slot >= 0) | ((chunk + 1) * CHUNK < length),
        )
        outputs = tl.load(to_outputs + solved * CHUNK * CHUNK + (times * CHUNK + times_down))
        changes = tl.load(
            to_state + solved * BLOCK_K * CHUNK + (keys_across * CHUNK + times_down), goes_on, 0.0
        )
        factor = factors + solved * 3 * CHUNK

        rounded = s.to(k.dtype)
        surprise = (
            v.to(tl.float32) - tl.dot(rounded, k) * tl.load(factor + tl.arange(0, CHUNK))[None, :]
        ).to(k.dtype)
        result = tl.dot(
            surprise, outputs, tl.dot(rounded, q) * tl.load(factor + CHUNK + tl.arange(0, CHUNK))[None, :]
        )
        s = tl.dot(surprise, changes, s * tl.load(factor + 3 * CHUNK - 1))
        tl.store(out + (first * HEADS + head) * V + (times * HEADS * V + rows), result, live & (rows < V))

    tl.store(state + write_slot * slot_stride, s, held & (write_slot >= 0))


@triton.jit
def _gated_norm(
    out: tl.tensor, z: tl.tensor, weight: tl.tensor, used: tl.tensor, z_stride: int, eps: float,
    HEADS: tl.constexpr, V: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    token, heads, columns = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, BLOCK_H)[:, None],
        tl.arange(0, BLOCK_V)[None, :],
    )
    at, mask = heads * V + columns, (heads < HEADS) & (columns < V)
    live = mask & (token < tl.load(used))
    x = tl.load(out + token * (HEADS * V) + at, live, 0.0).to(tl.float32)
    gate = tl.load(z + token * z_stride + at, live, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / V + eps)[:, None] * tl.load(weight + columns, columns < V, 0.0).to(
        tl.float32
    )
    tl.store(out + token * (HEADS * V) + at, tl.where(live, x * gate * tl.sigmoid(gate), 0.0), mask)


def delta_rule(
    mixed: Tensor, a: Tensor, b: Tensor, weights: GdnWeights, recurrent: Tensor, segments: PrefillMetadata
) -> Tensor:
    """What lies between the conv and the norm. `mixed` is the conv's contiguous q, k and v."""
    channels, (_, heads, value_dim, key_dim) = mixed.shape[1], recurrent.shape
    chunks, block_k = len(segments.chunks), max(16, triton.next_power_of_2(key_dim))
    sizes = ((channels - heads * value_dim) // (2 * key_dim), heads, key_dim, value_dim)
    solved = (
        mixed.new_empty(chunks, heads, CHUNK, CHUNK),
        mixed.new_empty(chunks, heads, block_k, CHUNK),
        mixed.new_empty(chunks, heads, 3, CHUNK, dtype=torch.float32),
    )
    launch(
        _solve, (chunks, heads), mixed, a, b, weights.a_log, weights.dt_bias, *solved, segments.table,
        segments.chunks,
        a.stride(0), b.stride(0), weights.scale, *sizes, block_k, CHUNK,
    )  # fmt: skip
    out = mixed.new_empty(len(mixed), heads * value_dim)
    # Few segments fill the GPU only if their heads are cut up, and then each block reads all of q and k.
    rows = 32 if len(segments.table) <= FEW_SEGMENTS else min(128, max(32, triton.next_power_of_2(value_dim)))
    deep = rows == 32 and mixed.is_cuda and jit.gpu_of(mixed.device).shared_per_block > _DEEP_SCAN_BYTES
    for idle in _phases(segments):
        launch(
            _scan, (len(segments.table), heads, triton.cdiv(value_dim, rows)), mixed, *solved, recurrent,
            out, segments.table,
            idle, *recurrent.stride(), *sizes, block_k, rows, CHUNK, num_warps=max(4, rows // 16),
            num_stages=2 + deep,
        )  # fmt: skip
    return out


def gdn_prefill(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    z: Tensor,
    weights: GdnWeights,
    state: GdnState,
    segments: PrefillMetadata,
) -> Tensor:
    """The whole mixer for packed tokens, from each segment's read slot to its write slot.

    Gives [tokens, heads * V].
    """
    conv, norm, recurrent = weights.conv_weight, weights.norm, state.recurrent
    assert conv is not None and norm is not None and state.conv is not None
    (tokens, channels), (_, heads, value_dim, _) = qkv.shape, recurrent.shape
    history, pow2 = state.conv.shape[2], triton.next_power_of_2

    mixed, strides = qkv.new_empty(tokens, channels), (qkv.stride(0), *state.conv.stride())
    for idle in _phases(segments):
        launch(
            _convolve, (len(segments.chunks), triton.cdiv(channels, 512), CHUNK // 8), qkv, conv,
            weights.conv_bias,
            state.conv, mixed, segments.table, segments.chunks, idle, *strides, channels, conv.shape[1],
            history, 8, 512,
        )  # fmt: skip
        if idle:
            launch(
                _keep_history, (len(segments.table), triton.cdiv(channels, 256)), qkv, state.conv,
                segments.table, *strides,
                channels, history, pow2(max(1, history)), 256,
            )  # fmt: skip
    out = delta_rule(mixed, a, b, weights, recurrent, segments)
    launch(
        _gated_norm, (tokens,), out, z, norm.weight, segments.used, z.stride(0), norm.eps,
        heads, value_dim, pow2(heads), pow2(value_dim),
    )  # fmt: skip
    return out
