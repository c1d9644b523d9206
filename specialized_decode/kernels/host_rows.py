"""Launches csrc/attention/host_rows.cu."""

import ctypes
import functools

import torch

from .. import jit
from ..operands import DecodeMetadata, HostBatch, RotaryTable, Shares
from ..spec import AttentionSpec
from ._launching import address, describe, fields
from .attention_decode import splits_to_deal

_THREADS = 128  # at least one for each request


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "lengths places positions axes table slots offsets cos_sin shares splits"),
        *fields(ctypes.c_int64, "axis_stride"),
    )


def host_rows(batch: HostBatch, rotary: RotaryTable, attention: AttentionSpec) -> DecodeMetadata:
    table, rows, requests = rotary.cos_sin, len(batch.places), len(batch.places) // batch.width
    assert requests <= _THREADS
    integers = functools.partial(table.new_empty, dtype=torch.int32)
    (slots, offsets), cos_sin = integers(2, rows), table.new_empty(rows, table.shape[1], dtype=torch.float32)
    wave, most = splits_to_deal(attention, requests, batch.width, jit.gpu_of(table.device))
    shares = Shares(integers(wave + requests, 4), integers(requests), most)
    kernel = describe(
        "host_rows",
        _Params,
        threads=_THREADS,
        shared_bytes=8 * _THREADS,
        Table=table.dtype,
        kRotary=table.shape[1],
        kWidth=batch.width,
        kWave=wave,
        kMost=most,
    )
    tensors = *batch[:3], rotary.axes, table, slots, offsets, cos_sin, shares.blocks, shares.splits
    params = _Params(*map(address, tensors), batch.positions.stride(0))
    jit.launch(kernel, params, (rows,), table.device, overlap=False)
    return DecodeMetadata(slots, offsets, batch.width, cos_sin=cos_sin, shares=shares if wave else None)
