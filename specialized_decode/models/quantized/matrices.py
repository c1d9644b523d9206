"""Finds the matrices of quantized modules, where they lie. What cannot be read raises `UnsupportedError`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...errors import InputError, UnsupportedError
from ...formats import Fp8, Quantized
from ...matrices import QuantizedMatrix
from ...ops import eligibility
from ..families import is_a
from ..proof.judge import Judge
from . import compressed
from .modules import QuantizedExperts, QuantizedLinear, QuantizedModule

_GATE_OPTIONS = ("swiglu_alpha", "limit", "gate_softcap")  # each makes transformers' FP8 experts no SwiGLU
_FP8_FUNCTIONS = ("fp8_", "deepgemm_fp8_")
_BY_CHANNEL = "CompressedTensorsFP8Linear"


def is_quantized(module: Any) -> bool:
    """Whether a linear module, or a module of experts, is of a quantized kind that we may be able to read."""
    return (
        isinstance(module, QuantizedModule)
        or is_a(module, "transformers", "FP8Linear", "FP8Experts", _BY_CHANNEL)
        or compressed.is_compressed(module)
    )


def linear_matrix(module: Any, like: Tensor, judge: Judge) -> QuantizedMatrix:
    """`like` has the device and the dtype of the activations."""
    stored_as: Quantized
    if isinstance(module, QuantizedLinear):
        judge.check_stand_in(module, "QuantizedLinear")
        return _own(module, like)[0]
    if compressed.is_compressed(module):
        stored_as, roles = compressed.format_of(module, judge)
        tensors = _tensors(module, roles, like)
    elif is_a(module, "transformers", _BY_CHANNEL):
        judge.check_stand_in(module, _BY_CHANNEL)
        stored_as, tensors = Fp8(1, by_block=False), _tensors(module, ("weight", "weight_scale"), like)
        tensors["weight_scale"] = tensors["weight_scale"].detach().view(-1, 1)
    else:
        judge.check_stand_in(module, "FP8Linear")
        tensors = _tensors(module, ("weight", "weight_scale_inv"), like)
        stored_as = _fp8(module, tensors["weight_scale_inv"], None)
    return _matrix(stored_as, tensors, module.out_features, module.in_features, like)


def expert_matrices(module: Any, like: Tensor, judge: Judge) -> tuple[QuantizedMatrix, QuantizedMatrix]:
    """Those of gate and up, and of down."""
    if isinstance(module, QuantizedExperts):
        judge.check_stand_in(module, "QuantizedExperts")
        gate_up, down = _own(module, like)
        return gate_up, down
    judge.check_stand_in(module, "FP8Experts")
    eligibility.check_expert_layout(module)
    if option := next((name for name in _GATE_OPTIONS if getattr(module, name, None) is not None), None):
        raise UnsupportedError(f"it has a {option}")
    for registry in judge.proof(type(module)).registries:
        if not (judge.chosen(module, registry) or "fp8_").startswith(_FP8_FUNCTIONS):
            raise UnsupportedError("its experts_implementation is not one of transformers' own")
    inner, hidden = module.intermediate_dim, module.hidden_dim
    return (
        _fp8_stack(module, "gate_up_proj", 2, inner, hidden, like),
        _fp8_stack(module, "down_proj", 1, hidden, inner, like),
    )


def _own(module: QuantizedModule, like: Tensor) -> list[QuantizedMatrix]:
    return [
        _matrix(each.format, _tensors(module, each.names, like), *each.shape, like) for each in module.held()
    ]


def _fp8_stack(module: Any, role: str, parts: int, rows: int, inputs: int, like: Tensor) -> QuantizedMatrix:
    """One of the matrices of transformers' FP8 experts, each of which has so many parts of so many rows."""
    tensors = _tensors(module, (role, f"{role}_scale_inv"), like)
    stored_as = _fp8(module, tensors[f"{role}_scale_inv"], rows)
    if stored_as.by_block and rows % 128:
        raise UnsupportedError(
            f"its {role} has parts of {rows} rows, which fill no whole blocks; {eligibility.LOAD}"
        )
    tall = {name: each.detach().flatten(0, 1) if each.dim() == 3 else each for name, each in tensors.items()}
    return _matrix(stored_as, tall, module.num_experts * parts * rows, inputs, like)


def _fp8(module: Any, scales: Tensor, rows: int | None) -> Fp8:
    """The format of one of transformers' FP8 modules. Without blocks, a scale serves so many rows."""
    if module.block_size is not None and tuple(module.block_size) != (128, 128):
        raise UnsupportedError(f"it is quantized in blocks of {module.block_size}, not of 128 x 128")
    dtype = eligibility.scale_dtype(scales, "scale")
    return Fp8(rows, False, dtype) if module.block_size is None else Fp8(128, True, dtype)


def _tensors(module: Any, roles: tuple[str, ...], like: Tensor) -> dict[str, Tensor]:
    tensors: dict[str, Any] = {role: getattr(module, role, None) for role in roles}
    for role, tensor in tensors.items():
        eligibility.check_tensor(tensor, role, (getattr(tensor, "dtype", like.dtype),))
        if tensor.device != like.device:
            raise UnsupportedError(f"its {role} is on {tensor.device}")
        if like.is_cuda and tensor.data_ptr() % 16:
            raise UnsupportedError(f"its {role} does not start on a 16-byte boundary")
    return tensors


def _matrix(
    stored_as: Quantized, tensors: Mapping[str, Tensor], outputs: int, inputs: int, like: Tensor
) -> QuantizedMatrix:
    matrix = QuantizedMatrix(stored_as, tuple(tensors.values()), like.dtype)
    try:
        matrix.check(outputs, inputs, [*tensors])
    except InputError as error:
        raise UnsupportedError(f"its {error}") from None
    if like.is_cuda:
        stored_as.check_inputs(inputs)
    return matrix
