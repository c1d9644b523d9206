"""Launches csrc/formats/pack.cu and checksum.cu. csrc/formats/packing.cuh has the layout."""

import ctypes
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import jit
from ..operands import PackedCopy, Projection
from ..tactics import Packed, Shape, Tactic
from . import tiling
from ._launching import address, ceil_div, describe, fields

MAX_INPUTS = 2**16  # a tile's outliers are sorted in shared memory
WEIGHTS_AN_OUTLIER = 256  # that a tile has room for; SmolLM2's fullest tile has one in 1,400

_THREADS = 256
_BASES_BYTES = 128
_SPAN_BYTES = 2**20
_TALLEST = 48
_UPCOMING_BYTES = (
    24 * 1024
)  # for each SM. Twice as much, or the same sooner, holds up the next kernel's start and gains little


class Upcoming(ctypes.Structure):
    _fields_ = (*fields(ctypes.c_void_p, "start"), *fields(ctypes.c_int, "stride blocks warp_bytes"))


class _PackParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p * tiling.MAX_PARTS, "weight"),
        *fields(ctypes.c_int * tiling.MAX_PARTS, "first_column"),
        *fields(ctypes.c_int, "n k"),
        *fields(ctypes.c_void_p, "tiles overflowed"),
    )


class _ChecksumParams(ctypes.Structure):
    _fields_ = (*fields(ctypes.c_void_p, "spans sums"),)


CHECKSUM = describe("checksum", _ChecksumParams, threads=_THREADS)


def rows_for(shape: Shape, gpu: jit.Gpu) -> int:
    """One copy serves every token count, so its tiles are not planned.

    Of the heights that share the rows out evenly, tall ones measure best, provided that a block has two tiles
    or better three.
    """
    each = {rows: ceil_div(tiling.tiles(shape, rows), gpu.sms) for rows in range(8, _TALLEST + 1, 4)}
    even = [
        rows
        for rows in each
        if each[rows] * rows <= 1.04 * min(count * height for height, count in each.items())
    ]
    return max(even, key=lambda rows: (rows >= 16, min(each[rows], 3 if rows >= 32 else 2), rows))


def _capacity(shape: Shape, rows: int) -> int:
    return 128 * (1 + rows * shape.inputs // (128 * WEIGHTS_AN_OUTLIER))


def held_outliers(shape: Shape, rows: int) -> int:
    """In each lane's registers: twice as many as a tile of trained weights has, which is
    about one in 7,000.
    """
    return next((held for held in (1, 2) if 32 * held * 3500 >= rows * shape.inputs), 4)


def size_of(shape: Shape, rows: int) -> tuple[int, int]:
    """Tiles, and the bytes of each."""
    panels = ceil_div(shape.inputs, tiling.PANEL_K) * rows * tiling.PACKED_ROW_BYTES
    return tiling.tiles(shape, rows), _BASES_BYTES + 4 * _capacity(shape, rows) + panels


def layout(shape: Shape, rows: int) -> dict[str, int]:
    return {
        "kInputs": shape.inputs,
        "kCapacity": _capacity(shape, rows),
        "kTileBytes": size_of(shape, rows)[1],
    }


def empty_copy(projection: Projection, rows: int) -> PackedCopy:
    return PackedCopy(
        torch.empty(size_of(projection.shape, rows), dtype=torch.uint8, device=projection.weights[0].device),
        rows,
    )


def upcoming(projection: Projection, tactic: Tactic, warps: int, gpu: jit.Gpu) -> Upcoming:
    """What a kernel of so many warps prefetches for the projection after it: the bytes that follow each
    block's ring.
    """
    if projection.packed is None or not isinstance(tactic, Packed):
        return Upcoming()
    tiles, panel = projection.packed.tiles, tactic.rows * tiling.PACKED_ROW_BYTES
    body = ceil_div(projection.shape.inputs, tiling.PANEL_K) * panel
    wave, spent = divmod(tactic.warps * tactic.stages * panel, body)
    if spent and body - spent < _UPCOMING_BYTES // 2:
        wave, spent = wave + 1, 0
    if not len(rest := tiles[wave * gpu.sms : (wave + 1) * gpu.sms, spent - body :]):
        return Upcoming()
    return Upcoming(
        address(rest), rest.stride(0), len(rest), min(_UPCOMING_BYTES, rest.shape[1]) // warps // 16 * 16
    )


def pack_kernel(shape: Shape, rows: int) -> jit.Kernel:
    return describe(
        "pack",
        _PackParams,
        threads=_THREADS,
        shared_bytes=4 * (_THREADS // 32 * 128 + 65 + _capacity(shape, rows)),
        cluster=1,
        cutlass=False,
        kRows=rows,
        kParts=len(shape.outputs),
        kGated=shape.gated,
        **layout(shape, rows),
    )


def pack(projection: Projection, overflowed: Tensor) -> None:
    """Writes `projection.packed`.

    If that cannot list a tile's outliers it is void, and the int32 `overflowed` is set to 1.
    """
    shape, copy = projection.shape, projection.packed
    assert copy is not None
    params = _PackParams(
        weight=tuple(map(address, projection.weights)),
        first_column=tuple(itertools.accumulate(shape.outputs[:-1], initial=0)),
        n=shape.width,
        k=shape.inputs,
        tiles=address(copy.tiles),
        overflowed=address(overflowed),
    )
    jit.launch(pack_kernel(shape, copy.rows), params, (len(copy.tiles),), copy.tiles.device, overlap=False)


class Checksums:
    """One for each group of contiguous tensors, from one launch.

    They depend on the contents, and not on the addresses.
    """

    def __init__(self, groups: Sequence[Sequence[Tensor]]) -> None:
        self._groups, spans = groups, []
        for index, group in enumerate(groups):
            parts = [(each, at) for each in group for at in range(0, each.nbytes, _SPAN_BYTES)]
            for seed, (each, at) in enumerate(parts):
                spans.append((each.data_ptr() + at, min(_SPAN_BYTES, each.nbytes - at) // 16, seed, index))
        self._spans = torch.tensor(spans, dtype=torch.int64, device="cpu")

    def __call__(self) -> list[int]:
        """Waits for the GPU."""
        if not self._groups:
            return []
        self._spans = self._spans.to(self._groups[0][0].device)
        sums = self._spans.new_zeros(len(self._groups))
        jit.launch(
            CHECKSUM,
            _ChecksumParams(address(self._spans), address(sums)),
            (len(self._spans),),
            sums.device,
            overlap=False,
        )
        return sums.tolist()
