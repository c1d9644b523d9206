"""The table from which our step takes the angles of vLLM's rotary embedding."""

from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...models import rope
from ...operands import RotaryTable
from . import known
from .matrices import tensor_of


def table_of(module: Any, like: Tensor, positions: int) -> RotaryTable:
    """vLLM's own. A module of transformers has none, and is asked for one of so many positions."""
    known.check(module, "rotary embedding")
    if hasattr(module, "inv_freq"):
        rope.check_rope(module)
        if rope.Rope(module, like.device).follows_length:
            raise UnsupportedError("its rotary frequencies follow the length")
        doubled = module(like, torch.arange(positions, device=like.device)[None])
        table = torch.cat([each[0].chunk(2, dim=1)[0] for each in doubled], dim=1)
    else:
        table = tensor_of(module, "cos_sin_cache", like, torch.float32)
    axes = [0] * (table.shape[1] // 2)
    if sections := getattr(module, "mrope_section", None):
        taking_turns = [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(len(axes))]
        in_order = [axis for axis, count in enumerate(sections) for _ in range(count)]
        axes = taking_turns if module.mrope_interleaved else in_order
    return RotaryTable(table, torch.tensor(axes, dtype=torch.int32, device=table.device))
