"""Launches csrc/attention/host_rows.cu."""

import ctypes

import torch

from .. import jit
from ..operands import DecodeMetadata, HostBatch, RotaryTable
from ._launching import address, describe, fields


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "lengths places positions axes table slots offsets cos_sin"),
        *fields(ctypes.c_int64, "axis_stride"),
    )


def host_rows(batch: HostBatch, rotary: RotaryTable) -> DecodeMetadata:
    table, rows = rotary.cos_sin, len(batch.places)
    slots, offsets = table.new_empty(2, rows, dtype=torch.int32)
    cos_sin = table.new_empty(rows, table.shape[1], dtype=torch.float32)
    tensors = batch.lengths, batch.places, batch.positions, rotary.axes, table, slots, offsets, cos_sin
    kernel = describe(
        "host_rows", _Params, threads=128, Table=table.dtype, kRotary=table.shape[1], kWidth=batch.width
    )
    params = _Params(*map(address, tensors), batch.positions.stride(0))
    jit.launch(kernel, params, (rows,), table.device, overlap=False)
    return DecodeMetadata(slots, offsets, batch.width, cos_sin=cos_sin)
