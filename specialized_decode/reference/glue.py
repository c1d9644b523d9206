"""Norm, rotation and activation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..operands import Norm


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    wide = widen(x)
    scale = norm.weight.to(wide.dtype) + int(norm.offset)
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps) * scale).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns the first dimensions of each head, in two halves as long as `cos`."""
    half = cos.shape[-1]
    low, high, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def silu_multiply(gate: Tensor, up: Tensor) -> Tensor:
    return (F.silu(widen(gate)) * up).to(gate.dtype)
