"""Notices that the caller's code may have written to a weight, which no watch can see."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor


class DeviceUse(torch.overrides.TorchFunctionMode):
    """Notices whether some code gives a tensor of a device to torch, as any write to one must.

    It changes no result.
    """

    def __init__(self, device: torch.device, *, any_dtype: bool) -> None:
        """Without `any_dtype` it passes over integers and booleans, such as token ids, which
        are no weights.
        """
        self._device, self._any_dtype, self.seen = device, any_dtype, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_getter = getattr(function, "__name__", None) == "__get__"  # such as of `device` or `shape`
        if not (self.seen or is_getter):
            self.seen = any(map(self._counts, chain(args, (kwargs or {}).values())))
        return function(*args, **kwargs or {})

    def _counts(self, value: object) -> bool:
        if not isinstance(value, Tensor):
            return isinstance(value, (list, tuple)) and any(map(self._counts, value))
        if value.device != self._device:
            return False
        return self._any_dtype or value.is_floating_point() or isinstance(value, torch.nn.Parameter)
