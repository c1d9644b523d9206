"""vLLM's dummy weights, with which trainers start before they send the real ones."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from torch import nn

from ...errors import UnsupportedError

_BOUND = 2**-9  # they lie within 1e-3


@contextlib.contextmanager
def at_real_scale(stack: nn.Module, config: Any) -> Iterator[None]:
    """They are so small that no layer changes anything, and a wrong step would pass any check.

    Inside, they have the size of real weights. The factors are powers of two, so they come back exactly.
    """
    is_dummy = config.load_config.load_format == "dummy"
    if is_dummy and config.quant_config is not None:
        raise UnsupportedError("its quantized weights are placeholders, on which our step cannot be checked")
    with contextlib.ExitStack() as restoring:
        for weight in (each.data for each in stack.parameters() if is_dummy and each.is_floating_point()):
            if max(map(abs, weight.aminmax())) < _BOUND:
                factor = 2 ** round(11 - math.log2(weight.shape[-1] if weight.dim() > 1 else 4) / 2)
                restoring.callback(weight.mul_(factor).div_, factor)
        yield
