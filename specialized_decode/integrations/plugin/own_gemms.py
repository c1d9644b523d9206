"""Finds the calls for which an engine has a GEMM of its own.

A plan has only beaten torch's, so those stay the engine's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...ops.eligibility import calls_quant_method


class _LinearWatch(TorchFunctionMode):
    """Keeps the latest result of `F.linear`."""

    result: Tensor | None = None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        out = func(*args, **kwargs or {})
        if func is F.linear:
            self.result = out
        return out


@torch.no_grad()
def has_own_gemm(layer: Any, tokens: int) -> bool:
    """Whether the engine answers this many tokens with anything but `F.linear`.

    The call is tried, since an engine chooses by the GPU and the sizes, in ways that no setting shows.
    """
    if not calls_quant_method(layer):
        return False
    x = torch.zeros(tokens, layer.weight.shape[1], dtype=layer.weight.dtype, device=layer.weight.device)
    with _LinearWatch() as watch:
        out = layer.quant_method.apply(layer, x, None)
    return out is not watch.result
