"""What stands between stock GEMMs, in Triton."""

import torch
from torch import Tensor

from ..operands import Norm
from ._triton import tl, triton
from .ahead import launch


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, x_stride: int, eps: float,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OFFSET: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    values = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    scale = tl.load(weight + columns, inside, 0.0).to(tl.float32) + OFFSET
    tl.store(
        out + row * WIDTH + columns, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * scale, inside
    )


@triton.jit
def _silu_multiply(
    gate: tl.tensor, up: tl.tensor, stride: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * stride + columns, columns < WIDTH
    values = tl.load(gate + at, inside).to(tl.float32)
    tl.store(gate + at, values * tl.sigmoid(values) * tl.load(up + at, inside).to(tl.float32), inside)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    out, block = (
        torch.empty_like(x, memory_format=torch.contiguous_format),
        triton.next_power_of_2(x.shape[1]),
    )
    warps = 8 if block > 2048 else 4
    launch(
        _rms_norm,
        (len(x),),
        x,
        norm.weight,
        out,
        x.stride(0),
        norm.eps,
        x.shape[1],
        block,
        int(norm.offset),
        num_warps=warps,
    )
    return out


def silu_multiply(gate: Tensor, up: Tensor) -> Tensor:
    """SiLU(gate) * up, in the place of `gate`. Both have the same strides."""
    launch(
        _silu_multiply,
        (len(gate), triton.cdiv(gate.shape[1], 1024)),
        gate,
        up,
        gate.stride(0),
        gate.shape[1],
        1024,
    )
    return gate
