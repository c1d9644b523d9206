"""Takes a drafter's tensors out of its files, by name and size. Each matrix may be plain or quantized."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import InputError, UnsupportedError
from ..matrices import Matrix, format_of
from ..models.parts import FusedLinear
from ..operands import Norm, Projection
from ..spec import ProjectionSpec
from .reading import read_linear, read_stack
from .schemes import Scheme
from .shards import Header, Shards
from .survey import WIDE, alike, by_module, is_quantized, is_unused_scale, no_place, take_part


def loaded_bytes(shards: Shards) -> int:
    """About the memory that their tensors will take."""
    return sum(math.prod(each.size) * _element_bytes(each) for each in shards.headers.values())


def _element_bytes(header: Header) -> int:
    return 2 if header.dtype in WIDE else getattr(torch, header.dtype, torch.uint8).itemsize


def fused(
    spec: ProjectionSpec, prefix: str, weights: Sequence[Matrix], norm: Norm | None = None
) -> FusedLinear:
    """Raises `UnsupportedError` if no kernel takes it."""
    names = tuple(prefix + name for name in spec.outputs)
    projection = Projection(tuple(weights), (None,) * len(names), norm, spec.gated, spec.residual)
    try:
        projection.shape.check()
    except UnsupportedError as error:
        raise UnsupportedError(f"{names[0]}: {error}") from None
    return FusedLinear(spec.operation, names, projection)


class DrafterTensors:
    """Raises `InputError` for a tensor that is missing, misshapen or not finite."""

    def __init__(self, shards: Shards, schemes: Sequence[Scheme], like: Tensor) -> None:
        """`like` has the model's device, dtype and width."""
        self._shards, self._schemes, self._left = shards, schemes, by_module(shards.headers)
        self.device, self.dtype, self.hidden = like.device, like.dtype, like.shape[1]

    def has(self, module: str, role: str) -> bool:
        return role in self._left[module]

    def check_all_taken(self) -> None:
        names = (f"{module}.{role}" for module, roles in self._left.items() for role in roles)
        if name := next((name for name in names if not is_unused_scale(name)), None):
            raise no_place(name.removeprefix("."))

    def tensor(self, module: str, role: str, *size: int) -> Tensor:
        name, header = f"{module}.{role}", self._left[module].pop(role, None)
        if header is None:
            raise InputError(f"the checkpoint lacks {name}")
        if header.size != size or header.dtype not in WIDE:
            raise InputError(f"{name} must be floats of size {list(size)}, not {header}")
        if not (tensor := self._shards.read(name).to(self.device, self.dtype)).isfinite().all():
            raise InputError(f"{name} holds a NaN or an infinity")
        return tensor

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        if not is_quantized(self._left[name]):
            return self.tensor(name, "weight", outputs, inputs)
        part = take_part(name, self._left[name], outputs, inputs, self._schemes)
        return self._runnable(read_linear(self._shards, part, self.device, self.dtype)[0])

    def stack(self, names: Sequence[str], outputs: int, inputs: int) -> Matrix:
        """Matrices of one size, one below another."""
        if any(is_quantized(self._left[name]) for name in names):
            parts = alike(
                [take_part(name, self._left[name], outputs, inputs, self._schemes) for name in names]
            )
            return self._runnable(read_stack(self._shards, parts, self.device, self.dtype)[0])
        stack = torch.empty(len(names) * outputs, inputs, device=self.device, dtype=self.dtype)
        for name, own in zip(names, stack.split(outputs), strict=True):
            own.copy_(self.tensor(name, "weight", outputs, inputs))
        return stack

    def linear(self, spec: ProjectionSpec, prefix: str, norm: Norm | None = None) -> FusedLinear:
        weights = [self.matrix(prefix + name, outputs, spec.inputs) for name, outputs in spec.outputs.items()]
        return fused(spec, prefix, weights, norm)

    def _runnable(self, matrix: Matrix) -> Matrix:
        if (stored_as := format_of(matrix)) and self.device.type == "cuda":
            stored_as.check_inputs(matrix.shape[1])
        return matrix
