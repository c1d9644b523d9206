"""The modules that hold a loaded checkpoint's quantized weights, as the kernels read them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ...errors import UnsupportedError
from ...formats import Quantized
from ...matrices import QuantizedMatrix
from ...ops.projection import linear
from .pickling import Tensors
from .weight import QuantizedWeight

_TENSORS = ("codes", "scales", "extra")  # the third has zero points or global scales
_STACKS = ("gate_up_proj_", "down_proj_")

# A matrix, and how to save it: one origin for each of the checkpoint's matrices that it holds.
Loaded = tuple[QuantizedMatrix, tuple[Any, ...]]


class Held(NamedTuple):
    """One of a module's matrices, apart from its values."""

    names: tuple[str, ...]  # of its buffers
    format: Quantized
    shape: tuple[int, int]
    origins: tuple[Any, ...]


class QuantizedModule(nn.Module):
    """Its buffers are codes and scales. They move between devices, and keep their bits in a cast."""

    _is_hf_initialized = True  # transformers has no weight to draw here

    def held(self) -> tuple[Held, ...]:
        raise NotImplementedError

    def matrices(self, dtype: torch.dtype) -> tuple[QuantizedMatrix, ...]:
        """Those that `held` describes, for activations of that dtype."""
        raise NotImplementedError

    def _hold(self, matrix: QuantizedMatrix, prefix: str = "") -> None:
        for name, tensor in zip(_names(matrix.format, prefix), matrix.tensors, strict=True):
            self.register_buffer(name, tensor)

    def _tensors(self, stored_as: Quantized, prefix: str = "") -> tuple[Tensor, ...]:
        return tuple(getattr(self, name) for name in _names(stored_as, prefix))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        held = {id(tensor) for tensor in self._buffers.values()}
        return super()._apply(
            lambda tensor: _uncast(fn, tensor) if id(tensor) in held else fn(tensor), recurse
        )

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {"_buffers": Tensors(state["_buffers"])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_buffers": dict(state["_buffers"])})


class QuantizedLinear(QuantizedModule, nn.Linear):
    """A linear layer on a quantized matrix. It is an `nn.Linear` so that adapters can wrap it."""

    def __init__(
        self, matrix: QuantizedMatrix, bias: nn.Parameter | None = None, origins: tuple[Any, ...] = ()
    ) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = matrix.shape
        self.format, self.origins = matrix.format, origins
        self._hold(matrix)
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> QuantizedWeight:  # type: ignore[override]
        return QuantizedWeight(self.format, self._tensors(self.format), torch.float32)

    def held(self) -> tuple[Held, ...]:
        return (Held(_names(self.format), self.format, (self.out_features, self.in_features), self.origins),)

    def matrices(self, dtype: torch.dtype) -> tuple[QuantizedMatrix, ...]:
        return (self.matrix(dtype),)

    def matrix(self, dtype: torch.dtype) -> QuantizedMatrix:
        """The weight, for activations of that dtype."""
        return QuantizedMatrix(self.format, self._tensors(self.format), dtype)

    def forward(self, input: Tensor) -> Tensor:
        x = _autocast(input)
        return linear(x, self.matrix(x.dtype), None if self.bias is None else self.bias.to(x.dtype))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.format}"


class QuantizedExperts(QuantizedModule):
    """A layer's routed experts, one below another in two matrices. Gate rows come before up rows.

    As in transformers, the matrices are no modules: nothing calls them, so nothing may wrap or hook them.
    """

    def __init__(self, gate_up: Loaded, down: Loaded, count: int, act_fn: Any) -> None:
        super().__init__()
        self.num_experts, self.act_fn = count, act_fn
        matrices, self.origins = (gate_up[0], down[0]), (gate_up[1], down[1])
        self.formats = tuple(matrix.format for matrix in matrices)
        self.shapes = tuple(matrix.shape for matrix in matrices)
        for prefix, matrix in zip(_STACKS, matrices, strict=True):
            self._hold(matrix, prefix)

    @property
    def gate_up_proj(self) -> QuantizedWeight:
        return QuantizedWeight(**vars(self.matrices(torch.float32)[0]))

    @property
    def down_proj(self) -> QuantizedWeight:
        return QuantizedWeight(**vars(self.matrices(torch.float32)[1]))

    def held(self) -> tuple[Held, ...]:
        names = map(_names, self.formats, _STACKS)
        return tuple(map(Held, names, self.formats, self.shapes, self.origins))

    def matrices(self, dtype: torch.dtype) -> tuple[QuantizedMatrix, ...]:
        pairs = zip(self.formats, _STACKS, strict=True)
        return tuple(QuantizedMatrix(each, self._tensors(each, prefix), dtype) for each, prefix in pairs)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, {', '.join(dict.fromkeys(map(str, self.formats)))}"

    @staticmethod
    def check_unadapted(names: Iterable[str], prefix: str) -> None:
        """peft and transformers would pass over the part of an adapter that they find no place for."""
        if name := min((each for each in names if each.startswith(prefix) and "lora_" in each), default=None):
            raise UnsupportedError(f"{name} adapts routed experts, which take no adapter when quantized")

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        self.check_unadapted(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = _autocast(hidden_states)
        gate_up, down = self.matrices(x.dtype)
        both, hidden = len(gate_up) // self.num_experts, len(down) // self.num_experts
        total = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
        for expert in top_k_index.unique().tolist():
            rows, picks = (top_k_index == expert).nonzero(as_tuple=True)
            gate, up = linear(x[rows], gate_up.rows(expert * both, (expert + 1) * both)).chunk(2, dim=-1)
            out = linear(self.act_fn(gate) * up, down.rows(expert * hidden, (expert + 1) * hidden))
            total.index_add_(0, rows, out.to(total.dtype) * top_k_weights[rows, picks, None])
        return total.to(hidden_states.dtype)


def _names(stored_as: Quantized, prefix: str = "") -> tuple[str, ...]:
    return tuple(prefix + name for name in _TENSORS[: len(stored_as.rows_of())])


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
