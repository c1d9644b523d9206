"""torch pickles a float8 tensor, but cannot read it back."""

from typing import Any

import torch
from torch import Tensor


class Tensors(dict[str, Tensor]):
    """Tensors by name. Those in float8 are pickled as their bytes."""

    def __reduce__(self) -> tuple[Any, ...]:
        dtypes = {name: each.dtype for name, each in self.items() if "float8" in str(each.dtype)}
        return _restored, (self | {name: self[name].view(torch.uint8) for name in dtypes}, dtypes)


def _restored(tensors: dict[str, Tensor], dtypes: dict[str, torch.dtype]) -> Tensors:
    return Tensors(tensors | {name: tensors[name].view(dtype) for name, dtype in dtypes.items()})
