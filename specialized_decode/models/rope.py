"""A model's rotary frequencies. With two of transformers' rope types they depend on the length of the longest sequence."""

import math
from typing import Any

import torch

_FIXED = ("default", "linear", "llama3", "proportional", "yarn")


def refusal(module: Any) -> str | None:
    return None if module.rope_type in (*_FIXED, "dynamic", "longrope") else f"its rope type is {module.rope_type}"


class Rope:
    """`frequencies` keeps its address. It holds the model's first frequencies for lengths up to `fixed_until`."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self._kind, self._config, self.scale = module.rope_type, module.config, float(module.attention_scaling)
        self.fixed_until: float = math.inf
        if self._kind == "dynamic":
            self.fixed_until = module.original_max_seq_len
        elif self._kind == "longrope":
            self.fixed_until = module.config.rope_parameters["original_max_position_embeddings"]
        self._first = module.inv_freq if self._kind in _FIXED else module.original_inv_freq
        self.frequencies = self._first.to(device, torch.float32, copy=self._kind not in _FIXED).contiguous()
        self._length = 0  # that `frequencies` is for; 0 for the first ones
        if self._kind == "dynamic":
            self.follow(module.max_seq_len_cached)

    def follow(self, length: int) -> None:
        """For the work that is queued next, whose longest sequence then has `length` tokens."""
        if self._kind == "dynamic" and length >= self.fixed_until:  # transformers keeps them until a sequence is shorter
            length = max(length, self._length)
        length = 0 if length <= self.fixed_until else length if self._kind == "dynamic" else int(self.fixed_until) + 1
        if length != self._length:
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            found = ROPE_INIT_FUNCTIONS[self._kind](self._config, self.frequencies.device, length)[0] if length else self._first
            self.frequencies.copy_(found)
            self._length = length
