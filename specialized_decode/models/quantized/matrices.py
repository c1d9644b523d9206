"""Finds the matrices of quantized modules, where they lie. What cannot be read raises `UnsupportedError`."""

from typing import Any

from torch import Tensor

from ...errors import InputError, UnsupportedError
from ...matrices import QuantizedMatrix
from ...ops import eligibility
from ..proof.judge import Judge
from .modules import QuantizedExperts, QuantizedLinear


def is_quantized(module: Any) -> bool:
    """Whether a linear module, or a module of experts, is of a quantized kind that we may be able to read."""
    return isinstance(module, QuantizedLinear | QuantizedExperts)


def linear_matrix(module: Any, like: Tensor, judge: Judge) -> QuantizedMatrix:
    """`like` has the device and the dtype of the activations."""
    judge.check_stand_in(module, "QuantizedLinear")
    matrix, names = module.matrix(like.dtype), module.tensor_names()
    return checked(matrix, names, module.out_features, module.in_features, like)


def expert_matrices(module: Any, like: Tensor, judge: Judge) -> tuple[QuantizedMatrix, QuantizedMatrix]:
    """Those of gate and up, and of down."""
    judge.check_stand_in(module, "QuantizedExperts")
    return linear_matrix(module.gate_up_proj, like, judge), linear_matrix(module.down_proj, like, judge)


def checked(
    matrix: QuantizedMatrix, names: tuple[str, ...], outputs: int, inputs: int, like: Tensor
) -> QuantizedMatrix:
    for name, tensor in zip(names, matrix.tensors, strict=True):
        eligibility.check_tensor(tensor, name, (getattr(tensor, "dtype", like.dtype),))
        if tensor.device != like.device:
            raise UnsupportedError(f"its {name} is on {tensor.device}")
        boundary = 16 if tensor is matrix.tensors[0] else 4
        if like.is_cuda and tensor.data_ptr() % boundary:
            raise UnsupportedError(f"its {name} does not start on a {boundary}-byte boundary")
    try:
        matrix.check(outputs, inputs, names)
    except InputError as error:
        raise UnsupportedError(f"its {error}") from None
    if like.is_cuda:
        matrix.format.check_inputs(inputs)
    return matrix
