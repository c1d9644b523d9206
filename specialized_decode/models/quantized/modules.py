"""The modules that hold a loaded checkpoint's quantized weights, as the kernels read them."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...matrices import QuantizedMatrix
from ...ops.projection import linear

_TENSORS = ("codes", "scales", "extra")  # the third has zero points or global scales


class QuantizedLinear(nn.Linear):
    """A linear layer on a quantized matrix. It is an `nn.Linear` so that adapters can wrap it.

    A cast changes its bias alone: the codes and the scales move between devices, and keep their bits.
    """

    _is_hf_initialized = True  # transformers has no weight to draw here

    def __init__(
        self, matrix: QuantizedMatrix, bias: nn.Parameter | None = None, origins: tuple[Any, ...] = ()
    ) -> None:
        """`origins` tell how to save it: one for each of the checkpoint's matrices that it holds."""
        nn.Module.__init__(self)
        self.out_features, self.in_features = matrix.shape
        self.format, self.origins = matrix.format, origins
        for name, tensor in zip(_TENSORS, matrix.tensors, strict=False):
            self.register_buffer(name, tensor)
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> QuantizedMatrix:  # type: ignore[override]
        """Has a shape and a device, and can `dequantize`. It is no tensor, so no write to it gets lost."""
        return self.matrix(torch.float32)

    def tensor_names(self) -> tuple[str, ...]:
        return _TENSORS[: len(self.format.rows_of())]

    def matrix(self, dtype: torch.dtype) -> QuantizedMatrix:
        """The weight, for activations of that dtype."""
        return QuantizedMatrix(self.format, tuple(getattr(self, name) for name in self.tensor_names()), dtype)

    def forward(self, input: Tensor) -> Tensor:
        x = _autocast(input)
        return linear(x, self.matrix(x.dtype), None if self.bias is None else self.bias.to(x.dtype))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.format}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        held = {id(tensor) for tensor in self._buffers.values()}
        return super()._apply(
            lambda tensor: _uncast(fn, tensor) if id(tensor) in held else fn(tensor), recurse
        )


class QuantizedExperts(nn.Module):
    """A layer's routed experts, one below another in two matrices. Gate rows come before up rows."""

    def __init__(self, gate_up: QuantizedLinear, down: QuantizedLinear, count: int, act_fn: Any) -> None:
        super().__init__()
        self.num_experts, self.act_fn = count, act_fn
        self.gate_up_proj, self.down_proj = gate_up, down

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = _autocast(hidden_states)
        gate_up, down = self.gate_up_proj.matrix(x.dtype), self.down_proj.matrix(x.dtype)
        both, hidden = len(gate_up) // self.num_experts, len(down) // self.num_experts
        total = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
        for expert in top_k_index.unique().tolist():
            rows, picks = (top_k_index == expert).nonzero(as_tuple=True)
            gate, up = linear(x[rows], gate_up.rows(expert * both, (expert + 1) * both)).chunk(2, dim=-1)
            out = linear(self.act_fn(gate) * up, down.rows(expert * hidden, (expert + 1) * hidden))
            total.index_add_(0, rows, out.to(total.dtype) * top_k_weights[rows, picks, None])
        return total.to(hidden_states.dtype)


def _autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return x.to(torch.get_autocast_dtype(kind)) if is_on else x


def _uncast(change: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Applies what `Module.to` and its like do to a tensor, but for any change of dtype."""
    sample = change(tensor.new_empty(0))
    moved = change(tensor) if sample.dtype == tensor.dtype else tensor.to(sample.device)
    if moved is tensor or moved.is_meta or tensor.is_meta:
        return moved
    tensor.data = moved  # as for a parameter, so that a bound step does not keep the old memory
    return tensor
