"""Finds the matrices of vLLM's layers, where they lie. What cannot be read raises `UnsupportedError`."""

from typing import Any

import torch
from torch import Tensor

from ...errors import InputError, UnsupportedError
from ...formats import Fp8
from ...matrices import Matrix, QuantizedMatrix
from ...ops import eligibility

_BLOCK = 128


def tensor_of(module: Any, role: str, like: Tensor, *other_dtypes: torch.dtype) -> Tensor:
    """`like` has the device and the dtype of the activations."""
    tensor: Any = getattr(module, role, None)
    eligibility.check_tensor(tensor, role, (like.dtype, *other_dtypes))
    if tensor.device != like.device:
        raise UnsupportedError(f"its {role} is on {tensor.device}")
    if getattr(tensor, "_vllm_is_uva_offloaded", False):
        raise UnsupportedError(f"its {role} is offloaded to the CPU")
    eligibility.check_alignment(tensor, role)
    return tensor.data.as_subclass(Tensor)


def linear_matrix(layer: Any, like: Tensor) -> Matrix:
    method, size = layer.quant_method, (layer.output_size, layer.input_size)
    if type(method).__name__ == "UnquantizedLinearMethod":
        return _plain(layer, "weight", size, like)
    if type(method).__name__ != "Fp8LinearMethod" or method.use_marlin:
        raise UnsupportedError(f"it is quantized by {type(method).__name__}, in a layout of vLLM's")
    return _by_block(layer, "weight", size, like)


def expert_matrices(experts: Any, like: Tensor) -> tuple[Matrix, Matrix, int]:
    """Those of gate and up and of down, and `ExpertWeights.up_first`."""
    method, inner, hidden = experts.quant_method, experts.intermediate_size_per_partition, experts.hidden_size
    if type(method).__name__ == "UnquantizedFusedMoEMethod":
        read, backend = _plain, method.unquantized_backend.name
        layouts = {"TRITON": 0, "FLASHINFER_CUTLASS": inner, "FLASHINFER_CUTEDSL": 32}
    elif type(method).__name__ == "Fp8MoEMethod" and not (inner % _BLOCK or hidden % _BLOCK):
        read, backend, layouts = _by_block, method.fp8_backend.name, {"TRITON": 0}
    else:
        raise UnsupportedError(f"it is quantized by {type(method).__name__}, in a layout of vLLM's")
    if backend not in layouts:
        raise UnsupportedError(f"its experts lie as {backend} takes them; start with --moe-backend triton")
    gate_up = read(experts, "w13_weight", (experts.local_num_experts, 2 * inner, hidden), like)
    return (
        gate_up,
        read(experts, "w2_weight", (experts.local_num_experts, hidden, inner), like),
        layouts[backend],
    )


def _plain(module: Any, role: str, size: tuple[int, ...], like: Tensor) -> Matrix:
    if (weight := tensor_of(module, role, like)).shape != size:
        raise UnsupportedError(f"its {role} is {[*weight.shape]}, not {[*size]}")
    return weight


def _by_block(module: Any, role: str, size: tuple[int, ...], like: Tensor) -> Matrix:
    if [*(module.quant_method.weight_block_size or ())] != [_BLOCK, _BLOCK]:
        raise UnsupportedError(f"it is not quantized in blocks of {_BLOCK} x {_BLOCK}")
    names = role, f"{role}_scale_inv"
    codes, scales = (tensor_of(module, each, like, torch.float8_e4m3fn, torch.float32) for each in names)
    stored_as = Fp8(scale_dtype=eligibility.scale_dtype(scales, names[1]))
    matrix = QuantizedMatrix(stored_as, (codes.flatten(0, -2), scales.flatten(0, -2)), like.dtype)
    try:
        matrix.check(torch.Size(size[:-1]).numel(), size[-1], names)
    except InputError as error:
        raise UnsupportedError(f"its {error}") from None
    stored_as.check_inputs(size[-1])
    return matrix
