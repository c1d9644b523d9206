"""Quantized matrices with random codes."""

import torch

from specialized_decode.formats import Fp8, Int4, Nvfp4
from specialized_decode.matrices import QuantizedMatrix

FORMATS = [
    Fp8(),
    Fp8(128, True, "bfloat16"),
    Fp8(1, False, "float16"),
    Fp8(None, False),
    Int4(),
    Int4(128, True, "float16"),
    Int4(64, False, "float16"),
    Int4(32, True),
    Int4(32, False, "float32"),
    Nvfp4(),
    Nvfp4(divides=True),
]


def finite_e4m3(size):
    codes = torch.randint(254, size)
    return (codes + codes // 127).byte().view(torch.float8_e4m3fn)


def in_whole_words(tensor, device):
    """Where a kernel copies two bytes of a word and fills the rest with zeros, memcheck counts all four."""
    room = torch.empty(-tensor.nbytes % 4 + tensor.nbytes, dtype=torch.uint8, device=device)
    return room[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def quantized(stored_as, outputs, inputs, device="cpu", dtype=torch.bfloat16):
    """Every code occurs, and half of the scales are negative. A row has a length of about 1."""

    def draw(stored):
        kind = getattr(torch, stored.dtype)
        if kind == torch.float8_e4m3fn:
            return finite_e4m3(stored.size)
        if kind.is_floating_point:
            scales = (torch.rand(stored.size) + 0.5) * torch.randn(stored.size).sign()
            size = inputs**-0.5 / {"fp8": 100, "int4": 5, "nvfp4": 300}[stored_as.name]
            return (scales * size).pow(-1 if getattr(stored_as, "divides", False) else 1).to(kind)
        return torch.randint(torch.iinfo(kind).min, torch.iinfo(kind).max + 1, stored.size, dtype=kind)

    tensors = tuple(in_whole_words(draw(each), device) for each in stored_as.stored(outputs, inputs))
    return QuantizedMatrix(stored_as, tensors, dtype)
