"""Launches csrc/formats/pack.cu and checksum.cu. csrc/formats/packing.cuh has the layout."""

import ctypes
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import jit
from ..formats import Packed12, Weight
from ..operands import Projection
from ..tactics import Shape
from ..tactics.shape import MAX_PARTS
from ._launching import address, describe, fields

_THREADS = 256
_SPAN_BYTES = 2**20


class _PackParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p * MAX_PARTS, "weight"),
        *fields(ctypes.c_int * MAX_PARTS, "first_column"),
        *fields(ctypes.c_int, "n k"),
        *fields(ctypes.c_void_p, "tiles overflowed"),
    )


class _ChecksumParams(ctypes.Structure):
    _fields_ = (*fields(ctypes.c_void_p, "spans sums"),)


CHECKSUM = describe("checksum", _ChecksumParams, threads=_THREADS)


def empty_copy(projection: Projection, rows: int) -> Weight[Packed12]:
    (tiles,) = (packed := Packed12(rows)).tensors(projection.shape)
    return Weight(packed, (torch.empty(tiles.size, dtype=torch.uint8, device=projection.weights[0].device),))


def pack_kernel(shape: Shape, rows: int) -> jit.Kernel:
    packed = Packed12(rows)
    return describe(
        "pack",
        _PackParams,
        threads=_THREADS,
        shared_bytes=4 * (_THREADS // 32 * 128 + 65 + packed.capacity(shape)),
        cluster=1,
        arch_specific=False,
        dtype=torch.bfloat16,
        kRows=rows,
        kParts=len(shape.outputs),
        kGated=shape.gated,
        **packed.constants(shape),
    )


def pack(projection: Projection, overflowed: Tensor) -> None:
    """Writes `projection.packed`.

    If that cannot list a tile's outliers it is void, and the int32 `overflowed` is set to 1.
    """
    shape, copy = projection.shape, projection.packed
    assert copy is not None
    copy.format.check(shape, copy.tensors)
    (tiles,) = copy.tensors
    params = _PackParams(
        weight=tuple(map(address, projection.tensors)),
        first_column=tuple(itertools.accumulate(shape.outputs[:-1], initial=0)),
        n=shape.width,
        k=shape.inputs,
        tiles=address(tiles),
        overflowed=address(overflowed),
    )
    jit.launch(pack_kernel(shape, copy.format.rows), params, (len(tiles),), tiles.device, overlap=False)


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
