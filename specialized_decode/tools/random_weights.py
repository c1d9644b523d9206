"""Quantized models with random codes, for timing. No matrix that is quantized ever exists in 16 bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..formats import Fp8, Int4, Nvfp4, Quantized
from ..matrices import QuantizedMatrix
from ..models.quantized.modules import QuantizedExperts, QuantizedLinear

FORMATS = ("fp8", "int4", "nvfp4")

_PLAIN = ("lm_head", "in_proj_a", "in_proj_b", "in_proj_ba", "gate", "shared_expert_gate")
_DEVIATION = 0.02  # of the weights
_PIECE = 2**24  # codes that are drawn at once


def quantize_outline(model: Any, weight_format: str) -> None:
    """Gives quantized modules, still without memory, to a model on the meta device."""
    if weight_format not in FORMATS:
        raise InputError(f"the weight format must be one of {', '.join(FORMATS)}, not {weight_format!r:.40}")
    for name, module in [*model.named_modules()]:
        if (role := name.rpartition(".")[2]) == "experts" and hasattr(module, "gate_up_proj"):
            count, hidden, inner = module.down_proj.shape
            gate_up = _outline(weight_format, 2 * count * inner, hidden, inner, model.dtype)
            down = _outline(weight_format, count * hidden, inner, hidden, model.dtype)
            model.set_submodule(name, QuantizedExperts(gate_up, down, count, module.act_fn))
        elif type(module) is nn.Linear and role not in _PLAIN:
            matrix = _outline(weight_format, module.out_features, module.in_features, None, model.dtype)
            model.set_submodule(name, QuantizedLinear(matrix, module.bias))


@torch.no_grad()
def fill_outline(model: Any, device: torch.device) -> None:
    """Gives memory and random values to a model on the meta device."""
    model.to_empty(device=device)
    model.tie_weights()
    for module in model.modules():
        module._is_hf_initialized = isinstance(module, QuantizedLinear)
        if isinstance(module, QuantizedLinear):
            _draw(module.matrix(model.dtype))
            if module.bias is not None:
                module.bias.zero_()
    model.initialize_weights()


def _outline(name: str, outputs: int, inputs: int, part: int | None, dtype: torch.dtype) -> QuantizedMatrix:
    """`part` is the rows of each matrix, where several lie one below another."""
    formats: dict[str, Quantized] = {
        "fp8": Fp8(1 if part and part % 128 else 128),
        "int4": Int4(),
        "nvfp4": Nvfp4(part, divides=True),
    }
    if inputs % (unit := {"fp8": 1, "int4": 8, "nvfp4": 16}[name]):
        raise InputError(f"{name} needs a multiple of {unit} input features, and a layer has {inputs}")
    stored = formats[name].stored(outputs, inputs)
    tensors = (torch.empty(each.size, dtype=getattr(torch, each.dtype), device="meta") for each in stored)
    return QuantizedMatrix(formats[name], tuple(tensors), dtype)


def _draw(matrix: QuantizedMatrix) -> None:
    codes, scales, *overall = matrix.tensors
    if matrix.format.name == "fp8":
        _fill(codes, lambda piece: _floats(piece).normal_(0, 100).clamp_(-448, 448))
        scale = _DEVIATION / 100
    elif matrix.format.name == "int4":  # from -7 to 7, whose deviation is 4.32
        _fill(codes.view(torch.uint8), lambda piece: _bytes(piece, 1, 16) << 4 | _bytes(piece, 1, 16))
        scale = _DEVIATION / 4.32
    else:  # the 16 values of E2M1 have a deviation of 2.93
        _fill(codes, lambda piece: _bytes(piece, 0, 256))
        scale = 128
        overall[0].fill_(scale * 2.93 / _DEVIATION)
    _fill(scales, lambda piece: _floats(piece).uniform_(0.75 * scale, 1.25 * scale))


def _fill(tensor: Tensor, draw: Callable[[Tensor], Tensor]) -> None:
    for piece in tensor.view(-1).split(_PIECE):
        piece.copy_(draw(piece))


def _floats(like: Tensor) -> Tensor:
    return torch.empty_like(like, dtype=torch.float32)


def _bytes(like: Tensor, least: int, limit: int) -> Tensor:
    return torch.randint_like(like, least, limit)
