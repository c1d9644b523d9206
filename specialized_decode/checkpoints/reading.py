"""Reads quantized matrices from a checkpoint onto a device, one of the file's at a time."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import InputError, UnsupportedError
from ..formats import Int4, Quantized
from ..formats.quantized import nibbles
from ..matrices import QuantizedMatrix
from ..models.quantized.pickling import Tensors
from .layouts import EIGHTS, Gptq, Origin
from .shards import Shards
from .survey import INDEX_ROLES, Part


def read_linear(
    shards: Shards, part: Part, device: torch.device, dtype: torch.dtype
) -> tuple[QuantizedMatrix, tuple[Origin, ...]]:
    origin = _origin(shards, part)
    matrix = QuantizedMatrix(part.layout.format, _tensors(shards, part, device), dtype)
    return _without_idle_zeros(matrix, part), (origin,)


def read_stack(
    shards: Shards, parts: Sequence[Part], device: torch.device, dtype: torch.dtype
) -> tuple[QuantizedMatrix, tuple[Origin, ...]]:
    """Matrices of one size and layout, one below another."""
    origins, first = tuple(_origin(shards, part) for part in parts), parts[0]
    own, height = first.layout.format, first.outputs
    stack = empty_matrix(first.layout.stacked(height), len(parts) * height, first.inputs, device, dtype)
    for index, part in enumerate(parts):
        targets = stack.rows(index * height, (index + 1) * height).tensors
        for target, tensor, served in zip(
            targets, _tensors(shards, part, device), own.rows_of(), strict=True
        ):
            if len(target) != len(tensor):  # blocks would straddle two matrices, so each row has its scales
                tensor = tensor.repeat_interleave(served or height, dim=0)[:height]
            target.copy_(tensor)
    return _without_idle_zeros(stack, first), origins


def empty_matrix(
    stored_as: Quantized, outputs: int, inputs: int, device: torch.device, dtype: torch.dtype
) -> QuantizedMatrix:
    stored = stored_as.stored(outputs, inputs)
    tensors = (torch.empty(each.size, dtype=getattr(torch, each.dtype), device=device) for each in stored)
    return QuantizedMatrix(stored_as, tuple(tensors), dtype)


def group_index(stored_as: Quantized, inputs: int) -> Tensor:
    """The group of each column, as files have it that are not in act-order."""
    return torch.arange(inputs, dtype=torch.int32, device="cpu") // getattr(stored_as, "group", inputs)


def uneven_zero(zeros: Tensor, outputs: int) -> int | None:
    """The first of a matrix's zero points that is not 8."""
    values = nibbles(zeros.T)[:, :outputs]
    return int(others[0]) if len(others := values[values != 8]) else None


def _tensors(shards: Shards, part: Part, device: torch.device) -> tuple[Tensor, ...]:
    names = [f"{part.name}.{role}" for role in part.layout.roles]
    tensors = [shards.read(name).to(device) for name in names]
    for name, tensor in zip(names, tensors, strict=True):
        if tensor.is_floating_point() and not _is_finite(tensor):
            raise InputError(f"{name} holds a NaN or an infinity")
    if getattr(part.layout.format, "divides", False) and not tensors[2].all():
        raise InputError(f"{names[2]} is 0, and the weights are divided by it")
    rows = part.layout.to_rows(tensors, part.outputs, part.inputs)
    if part.symmetric and (zero := uneven_zero(rows[2], part.outputs)) is not None:
        raise InputError(
            f"{names[2]} gives a zero point of {zero}, but the quantization_config's sym is true, which "
            "means 8; its checkpoint_format may be wrong, since gptq stores 7 for that and gptq_v2 stores 8"
        )
    return rows


def _is_finite(tensor: Tensor) -> bool:
    if tensor.dtype != torch.float8_e4m3fn:
        return bool(tensor.isfinite().all())
    # Its two NaNs are the largest signed and unsigned bytes, so they are found with no copy.
    return bool((tensor.view(torch.int8).max() < 127) & (tensor.view(torch.uint8).max() < 255))


def _origin(shards: Shards, part: Part) -> Origin:
    """Checks that the tensors beside the layout's change no value."""
    others = {role: shards.read(f"{part.name}.{role}") for role in part.others}
    index = next((role for role in INDEX_ROLES if role in others), None)
    if index and not _equal(others.pop(index), group_index(part.layout.format, part.inputs)):
        raise UnsupportedError(
            f"{part.name}.{index} puts the columns in act-order, which our kernels cannot run"
        )
    if "weight_shape" in others and others["weight_shape"].tolist() != [part.outputs, part.inputs]:
        raise InputError(
            f"{part.name}.weight_shape must be {[part.outputs, part.inputs]}, as the config has it"
        )
    for role in ("weight_zero_point", "bias"):  # a packed zero point of 0 would stand for -8
        if role in others and (others[role].dtype == torch.int32 or others[role].float().any()):
            raise InputError(f"{part.name}.{role} is not zero, and by the config there is none")
    sizes = {role: shards.headers[f"{part.name}.{role}"].size for role in part.layout.roles}
    return Origin(part.layout, sizes, Tensors(others), index)


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first == second).all())


def _without_idle_zeros(matrix: QuantizedMatrix, part: Part) -> QuantizedMatrix:
    """GPTQ and AWQ store the zero points of symmetric weights too."""
    stored_as = matrix.format
    if isinstance(part.layout, Gptq) and isinstance(stored_as, Int4) and (matrix.tensors[2] == EIGHTS).all():
        return QuantizedMatrix(replace(stored_as, zeros=False), matrix.tensors[:2], matrix.dtype)
    return matrix
