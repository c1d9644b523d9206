"""Quantized models with random codes, for timing. No matrix that is quantized ever exists in 16 bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.layouts import Layout, Origin
from ..checkpoints.reading import empty_matrix
from ..checkpoints.schemes import read_schemes
from ..checkpoints.survey import has_experts
from ..errors import InputError
from ..matrices import QuantizedMatrix
from ..models.quantized.guards import attach_guards
from ..models.quantized.modules import Loaded, QuantizedExperts, QuantizedLinear, QuantizedModule

_WEIGHTS = {  # in compressed-tensors' words
    "fp8": (
        "float-quantized",
        {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]},
    ),
    "int4": ("pack-quantized", {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}),
    "nvfp4": (
        "nvfp4-pack-quantized",
        {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16},
    ),
}
FORMATS = tuple(_WEIGHTS)

_PLAIN = ("lm_head", "in_proj_a", "in_proj_b", "in_proj_ba", "gate", "shared_expert_gate")
DEVIATION = 0.02  # of the weights
_PIECE = 2**24  # codes that are drawn at once


def quantization_config(weight_format: str) -> dict[str, Any]:
    """compressed-tensors' config for every linear layer in one of `FORMATS`."""
    if weight_format not in FORMATS:
        raise InputError(f"the weight format must be one of {', '.join(FORMATS)}, not {weight_format!r:.40}")
    stored_as, weights = _WEIGHTS[weight_format]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": stored_as,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


def quantize_outline(model: Any, weight_format: str) -> None:
    """Gives quantized modules, still without memory, to a model on the meta device.

    The model is saved as compressed-tensors.
    """
    from ..checkpoints.saving import attach_saver  # it imports transformers' quantizers, which takes seconds

    ignored = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in _PLAIN]
    described = quantization_config(weight_format) | {"ignore": ignored}
    layout = read_schemes(described)[0].layout
    for name, module in [*model.named_modules()]:
        if has_experts(module):
            count, hidden, inner = module.down_proj.shape
            gate_up, down = _outline(layout, inner, hidden, 2 * count), _outline(layout, hidden, inner, count)
            model.set_submodule(name, QuantizedExperts(gate_up, down, count, module.act_fn))
        elif type(module) is nn.Linear and name not in ignored:
            matrix, origins = _outline(layout, module.out_features, module.in_features)
            model.set_submodule(name, QuantizedLinear(matrix, module.bias, origins))
    attach_saver(model, described, {})
    attach_guards(model)


@torch.no_grad()
def fill_outline(model: Any, device: torch.device) -> None:
    """Gives memory and random values to a model on the meta device."""
    model.to_empty(device=device)
    model.tie_weights()
    for module in model.modules():
        module._is_hf_initialized = isinstance(module, QuantizedModule)
        if isinstance(module, QuantizedModule):
            for matrix in module.matrices(model.dtype):
                fill_matrix(matrix)
        if isinstance(module, QuantizedLinear) and module.bias is not None:
            module.bias.zero_()
    model.initialize_weights()


def random_matrix(
    weight_format: str, outputs: int, inputs: int, count: int, device: torch.device
) -> QuantizedMatrix:
    """So many matrices, one below another."""
    layout = read_schemes(quantization_config(weight_format))[0].layout
    stored_as = layout.stacked(outputs) if count > 1 else layout.format
    matrix = empty_matrix(stored_as, count * outputs, inputs, device, torch.bfloat16)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        fill_matrix(matrix)
    return matrix


def _outline(layout: Layout, outputs: int, inputs: int, count: int | None = None) -> Loaded:
    """One matrix, or so many of them one below another."""
    layout.check_size(outputs, inputs)
    stored_as, rows = (layout.stacked(outputs), count * outputs) if count else (layout.format, outputs)
    sizes = {each.name: each.size for each in layout.stored(outputs, inputs)}
    origins = [
        Origin(layout, sizes, {"weight_shape": torch.tensor([outputs, inputs], device="cpu")})
        if layout.format.name == "int4"
        else Origin(layout, sizes, {})
        for _ in range(count or 1)
    ]
    matrix = empty_matrix(stored_as, rows, inputs, torch.device("meta"), torch.bfloat16)
    return matrix, tuple(origins)


def fill_matrix(matrix: QuantizedMatrix) -> None:
    """Draws its codes and scales."""
    codes, scales, *overall = matrix.tensors
    if matrix.format.name == "fp8":
        _fill(codes, lambda piece: _floats(piece).normal_(0, 100).clamp_(-448, 448))
        scale = DEVIATION / 100
    elif matrix.format.name == "int4":  # from -7 to 7, whose deviation is 4.32
        _fill(codes.view(torch.uint8), lambda piece: _bytes(piece, 1, 16) << 4 | _bytes(piece, 1, 16))
        scale = DEVIATION / 4.32
    else:  # the 16 values of E2M1 have a deviation of 2.93
        _fill(codes, lambda piece: _bytes(piece, 0, 256))
        scale = 128
        overall[0].fill_(scale * 2.93 / DEVIATION)
    if matrix.format.name == "fp8" and matrix.format.rows_of()[1] == 1:  # a block's rows share their scales
        scales.copy_(_floats(scales[0]).uniform_(0.75 * scale, 1.25 * scale))
    else:
        _fill(scales, lambda piece: _floats(piece).uniform_(0.75 * scale, 1.25 * scale))


def _fill(tensor: Tensor, draw: Callable[[Tensor], Tensor]) -> None:
    for piece in tensor.view(-1).split(_PIECE):
        piece.copy_(draw(piece))


def _floats(like: Tensor) -> Tensor:
    return torch.empty_like(like, dtype=torch.float32)


def _bytes(like: Tensor, least: int, limit: int) -> Tensor:
    return torch.randint_like(like, least, limit)
