"""What the tactics on csrc/gemm/pipeline.cuh share."""

import ctypes
import itertools
from functools import partial
from typing import TYPE_CHECKING

from ..errors import UnsupportedError
from ..formats import PANEL_K
from .launch import Call, Operands, TensorMap, Variant
from .shape import MAX_PARTS, Shape
from .split import Split

if TYPE_CHECKING:
    from ..jit import Gpu

_BARRIER_BYTES = 3 * 8  # for each stage


class _Params(ctypes.Structure):
    _fields_ = (
        ("operands", Operands),
        ("first_tile", ctypes.c_int * (MAX_PARTS + 1)),
        ("padding", ctypes.c_int * 7),  # maps start on multiples of 64 bytes
        ("weight", TensorMap * MAX_PARTS),
        ("norm", TensorMap),
        ("x", TensorMap),
    )


class Piped(Split):
    """A split that the copy engine feeds, in stages of `depth` panels, `window` of them in flight."""

    keeps_parts_apart = True

    depth: int
    window: int

    def variant(self, shape: Shape, tokens: int, *, aligned: bool) -> Variant:
        split = super().variant(shape, tokens, aligned=aligned and tokens > 2)
        constants = {
            "kDepth": self.depth,
            "kWindow": self.window,
            "kStageBytes": self._stage_bytes(shape, tokens),
            # A third block leaves registers for a GDN kernel between two projections.
            "kBlocksPerSm": 3 if tokens <= 8 else 2,
        }
        return Variant(_Params, split.warps + 1, split.constants | constants, split.cluster)

    def params(self, call: Call) -> ctypes.Structure:
        boxes = partial(call.boxes, panels=self.depth)
        projection, shape = call.projection, call.projection.shape
        counts = [*shape.tiles_by_part(self.rows), *[0] * MAX_PARTS][:MAX_PARTS]
        return _Params(
            call.operands,
            tuple(itertools.accumulate(counts, initial=0)),
            weight=tuple(boxes(weight, self.rows // (1 + shape.gated)) for weight in projection.tensors),
            norm=boxes(projection.norm.weight[None], 1) if projection.norm else (),
            x=boxes(call.x, len(call.x)),
        )

    def busy_blocks(self, shape: Shape, gpu: "Gpu") -> int:
        return sum(shape.tiles_by_part(self.rows)) * self.splits

    def shared_bytes(self, shape: Shape, tokens: int) -> int:
        ring, planes = self.stages * self._stage_bytes(shape, tokens), self.slices * self._plane_bytes(tokens)
        return max(ring, planes) + _BARRIER_BYTES * self.stages

    def _stage_bytes(self, shape: Shape, tokens: int) -> int:
        return self.depth * self._panel_bytes(shape, tokens)

    def _exists(self, shape: Shape) -> bool:
        return super()._exists(shape) and self.rows <= 256 and self.depth <= 16 and self.slices <= self.stages

    def _check_needs(self, shape: Shape, gpu: "Gpu") -> None:
        super()._check_needs(shape, gpu)
        if not gpu.tma:
            raise UnsupportedError(f"{gpu.name} is not a Hopper GPU")
        if shape.quantized:
            raise UnsupportedError("it takes no quantized weights")
        if shape.inputs % PANEL_K:
            raise UnsupportedError(f"it takes input features in multiples of {PANEL_K}")


def can_pipe(shape: Shape, gpu: "Gpu") -> bool:
    return gpu.tma and not shape.quantized and shape.inputs % PANEL_K == 0


def tilings(shape: Shape, tokens: int, unit: int, gpu: "Gpu") -> list[tuple[int, int]]:
    """The rows, in multiples of `unit`, and splits that give each SM one block.

    Failing that, tiles for many waves.
    """
    if not can_pipe(shape, gpu):
        return []
    found = []
    for splits in (1, 2, 4):
        # A cluster lies within one group of 16 or 18 SMs.
        usable = gpu.sms if splits <= 2 else gpu.sms // 16 * 16
        heights = range(unit, 209, unit)
        fitting = (rows for rows in heights if sum(shape.tiles_by_part(rows)) * splits <= usable)
        if (rows := next(fitting, 0)) and (splits == 1 or 2 * splits * PANEL_K <= shape.inputs):
            found.append((rows, splits))
    # Few rows re-read the tokens too often, and a split is only worth its sum where it cures that.
    worthy = [
        (rows, splits)
        for rows, splits in found
        if rows >= tokens / 2 and (splits == 1 or rows <= 3 * tokens + 64)
    ]
    return (worthy or found[-1:])[: 2 if tokens <= 8 else 3] or [(64, 1), (128, 1)]
