"""Launches csrc/gdn/gdn_decode.cu or, for a large batch, csrc/gdn/gdn_batch.cu; and csrc/gdn/gdn_flush.cu."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import jit
from .._arithmetic import ceil_div
from ..errors import UnsupportedError
from ..operands import BUFFERED, GdnState, GdnWeights, UpdateBuffer
from ..spec import GdnSpec
from ..tactics import footprints
from ._launching import address, describe, fields, is_aligned

MAX_CLUSTER = 8
_MAX_THREADS = 512
_MAX_ROWS_A_BLOCK = 32
_LONG_STREAM = 7  # heads for each SM


class Operands(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "qkv a b z a_log dt_bias conv_weight conv_bias norm_weight"),
        *fields(ctypes.c_void_p, "read_slots write_slots state history out"),
        *fields(ctypes.c_int64, "qkv_stride a_stride b_stride z_stride out_stride"),
        *fields(ctypes.c_int64 * 3, "state_strides history_strides"),
        *fields(ctypes.c_int, "rows first_slot slots key_heads"),
        *fields(ctypes.c_float, "scale eps"),
    )


class _BatchParams(ctypes.Structure):
    _fields_ = (*fields(Operands, "operands"), *fields(ctypes.c_void_p, "updates counts"))


class _FlushParams(ctypes.Structure):
    _fields_ = (*fields(ctypes.c_void_p, "layers updates counts flushed"), *fields(ctypes.c_int, "slots"))


def check_head_dims(key_dim: int, value_dim: int) -> None:
    """Checks that a head's state fits a block's registers."""
    if key_dim % 8 or value_dim % 16 or not 0 < key_dim <= 128 or not 0 < value_dim <= 256:
        raise UnsupportedError(
            "the GDN kernel takes key dimensions in multiples of 8 up to 128 and value dimensions in "
            f"multiples of 16 up to 256, not {key_dim} and {value_dim}"
        )


def splits_of(heads: int, group: int, value_dim: int, gpu: jit.Gpu) -> int:
    """Blocks a head. A small batch is bound by how fast one SM moves 64 KiB, so it spreads over the idle
    ones.
    """
    for splits in (4, 2):
        if heads * splits <= gpu.sms and group * splits <= MAX_CLUSTER and value_dim % (32 * splits) == 0:
            return splits
    return 1


def shared_constants(
    weights: GdnWeights, state: GdnState, dtype: torch.dtype, slot_dtype: torch.dtype, chained: bool
) -> dict[str, Any]:
    conv_weight, norm = weights.conv_weight, weights.norm
    return {
        "kKeyDim": state.recurrent.shape[3],
        "kValueDim": state.recurrent.shape[2],
        "kConvWidth": 0 if conv_weight is None else conv_weight.shape[1],
        "kHistory": 0 if state.conv is None else state.conv.shape[2],
        "kNorm": norm is not None,
        "kEarly": chained,
        "kInterleaved": weights.interleaved,
        "dtype": dtype,
        "State": state.recurrent.dtype,
        "History": dtype if state.conv is None else state.conv.dtype,
        "Slot": slot_dtype,
        "ALog": weights.a_log.dtype,
        "DtBias": weights.dt_bias.dtype,
        "ConvWeight": dtype if conv_weight is None else conv_weight.dtype,
        "NormWeight": dtype if norm is None else norm.weight.dtype,
    }


def _in_registers(
    rows: int, key_heads: int, recurrent: Tensor, gpu: jit.Gpu, shared: dict[str, Any]
) -> tuple[jit.Kernel, int]:
    """csrc/gdn/gdn_decode.cu, and its blocks."""
    _, value_heads, value_dim, key_dim = recurrent.shape
    group, key_major = value_heads // key_heads, recurrent.stride(3) != 1
    clustered = gpu.clusters and group <= MAX_CLUSTER
    heads = 1 if clustered else group
    splits = splits_of(rows * value_heads, group, value_dim, gpu) if clustered else 1
    columns = value_dim // splits
    # A key-major state is read along its columns, so a thread holds four; otherwise as few as make 256
    # threads.
    held = 4 if key_major else next((n for n in (1, 2) if columns <= 32 * n), 4)
    aligned = is_aligned(recurrent.mT if key_major else recurrent, 4)
    width = 4 if key_dim % 32 == 0 and (aligned or key_major) else 1
    threads = columns // held * 8
    kernel = describe(
        "gdn_decode",
        Operands,
        threads=threads,
        shared_bytes=4 * (2 * key_dim + heads * (columns + splits * threads // 32)) + 12,
        cluster=group // heads * splits,
        kBlocksPerSm=_MAX_THREADS // threads if heads == 1 and aligned and threads >= 256 else 1,
        kGroup=group,
        kHeads=heads,
        kSplits=splits,
        kHeld=held,
        kWidth=width,
        kRun=(held if aligned else 1) if key_major else width,
        kKeyMajor=key_major,
        kGuesses=gpu.pdl
        and not shared["kEarly"]
        and rows * value_heads <= gpu.sms,  # with more blocks, it measures slower
        **shared,
    )
    return kernel, rows * key_heads * kernel.cluster


def _streams(rows: int, key_heads: int, recurrent: Tensor, gpu: jit.Gpu, chained: bool) -> bool:
    """Whether csrc/gdn/gdn_batch.cu takes this state, and measures faster at this size."""
    _, value_heads, value_dim, key_dim = recurrent.shape
    takes = (
        recurrent.dtype == torch.float32 and is_aligned(recurrent, 4) and key_dim % 32 == value_dim % 32 == 0
    )
    return takes and value_heads <= 8 * key_heads and rows * value_heads > (0.9 if chained else 2) * gpu.sms


def _ring_bytes(key_dim: int, values: int, buffered_bytes: int) -> tuple[int, int]:
    """Of a stage, and of what lies beside the ring for two rows of a key head with so many values."""
    return 32 * key_dim * 4, 2 * (4 * (2 * key_dim + values) + buffered_bytes)


def takes_buffer(rows: int, spec: GdnSpec, recurrent: Tensor, gpu: jit.Gpu) -> bool:
    """Whether the state is streamed, with room for two stages beside the updates."""
    values, buffered_bytes = spec.values // spec.key_heads, 4 * BUFFERED * UpdateBuffer.floats(spec)
    stage, beside = _ring_bytes(spec.key_dim, values, buffered_bytes)
    has_room = 2 * stage + beside <= footprints.room(gpu, large=False)
    return has_room and _streams(rows, spec.key_heads, recurrent, gpu, True)


def _streamed(
    rows: int,
    key_heads: int,
    recurrent: Tensor,
    gpu: jit.Gpu,
    shared: dict[str, Any],
    starts_late: bool,
    buffer: UpdateBuffer | None,
) -> tuple[jit.Kernel, int]:
    """csrc/gdn/gdn_batch.cu, and its blocks."""
    _, value_heads, value_dim, key_dim = recurrent.shape
    group = value_heads // key_heads
    stage, beside = _ring_bytes(key_dim, group * value_dim, buffer.updates[0, 0].nbytes if buffer else 0)
    # Two blocks an SM stream faster than one. In a chain they keep the next projection from loading early,
    # which only a long stream makes up for. With a buffer, the kernel for one block spills.
    is_long = rows * value_heads > _LONG_STREAM * gpu.sms
    per_sm = 2 if buffer or is_long or starts_late or not shared["kEarly"] else 1
    stages = min(3 * per_sm, (footprints.room(gpu, large=False) - beside) // stage)
    kernel = describe(
        "gdn_batch",
        _BatchParams,
        threads=256,
        shared_bytes=stages * stage + beside,
        kBuffered=buffer.updates.shape[2] if buffer else 0,
        kGroup=group,
        kStages=stages,
        kWidth=4,
        **shared,
    )
    return kernel, max(per_sm * gpu.sms, key_heads * ceil_div(rows, _MAX_ROWS_A_BLOCK))


def operands_of(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    z: Tensor | None,
    weights: GdnWeights,
    state: GdnState,
    read_slots: Tensor,
    write_slots: Tensor,
    out: Tensor,
) -> Operands:
    recurrent = state.recurrent
    slots, value_heads, value_dim, key_dim = recurrent.shape
    return Operands(
        *map(address, (qkv, a, b, z, weights.a_log, weights.dt_bias, weights.conv_weight, weights.conv_bias)),
        address(weights.norm.weight) if weights.norm else None,
        *map(address, (read_slots, write_slots, recurrent, state.conv, out)),
        *(0 if rows is None else rows.stride(0) for rows in (qkv, a, b, z, out)),
        state_strides=(*recurrent.stride()[:2], recurrent.stride(2 if recurrent.stride(3) == 1 else 3)),
        history_strides=() if state.conv is None else state.conv.stride(),
        rows=len(qkv),
        slots=slots if state.conv is None else min(slots, len(state.conv)),
        key_heads=(qkv.shape[1] - (1 + weights.interleaved) * value_heads * value_dim) // (2 * key_dim),
        scale=weights.scale,
        eps=weights.norm.eps if weights.norm else 0,
    )


def gdn_decode(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    z: Tensor | None,
    weights: GdnWeights,
    state: GdnState,
    read_slots: Tensor,
    write_slots: Tensor,
    out: Tensor,
    *,
    first_slot: int = 0,
    chained: bool = False,
    starts_late: bool = False,
    buffer: UpdateBuffer | None = None,
) -> None:
    """One token a row, into `out` [rows, value heads * V].

    Rows may be strided; their elements are neighbours.

    Where the inputs are interleaved, `qkv` is the whole row, and the others start at their first key head's
    part. A `buffer` is for a state that `takes_buffer`, and that is written where it is read.
    """
    recurrent, gpu = state.recurrent, jit.gpu_of(qkv.device)
    operands = operands_of(qkv, a, b, z, weights, state, read_slots, write_slots, out)
    operands.first_slot, key_heads = first_slot, operands.key_heads
    shared = shared_constants(weights, state, qkv.dtype, read_slots.dtype, chained)
    if buffer or _streams(len(qkv), key_heads, recurrent, gpu, chained):
        kernel, blocks = _streamed(len(qkv), key_heads, recurrent, gpu, shared, starts_late, buffer)
        params = _BatchParams(operands, *map(address, buffer or ()))
        footprint = footprints.least(gpu, large=False) if chained else 0
        jit.launch(kernel, params, (blocks,), qkv.device, footprint=footprint)
    else:
        kernel, blocks = _in_registers(len(qkv), key_heads, recurrent, gpu, shared)
        jit.launch(kernel, operands, (blocks,), qkv.device)


def gdn_flush(states: Sequence[GdnState], pools: Tensor, buffer: UpdateBuffer, slots: Tensor) -> None:
    """`pools` are `gdn_verify.pools_of` the `states`, and `buffer` has one for each of those, stacked."""
    _, heads, value_dim, key_dim = states[0].recurrent.shape
    layers, slot_count, key_heads, buffered, _ = buffer.updates.shape
    kernel = describe(
        "gdn_flush",
        _FlushParams,
        threads=256,
        kKeyDim=key_dim,
        kValueDim=value_dim,
        kGroup=heads // key_heads,
        kBuffered=buffered,
    )
    params = _FlushParams(*map(address, (pools, *buffer, slots)), slot_count)
    jit.launch(kernel, params, (len(slots), key_heads, layers), pools.device, overlap=False)
