"""A model's rotary frequencies.

With two of transformers' rope types they depend on the length of the longest sequence.
"""

import math
from typing import Any

import torch

from ..errors import UnsupportedError

_FIXED = ("default", "linear", "llama3", "proportional", "yarn")


def check_rope_type(name: object) -> None:
    if name not in (*_FIXED, "dynamic", "longrope"):
        raise UnsupportedError(f"its rope type is {name}")


def check_rope(module: Any) -> None:
    check_rope_type(module.rope_type)
    if type(module.attention_scaling) not in (int, float):
        raise UnsupportedError("its attention_scaling is not a Python number")
    if module.inv_freq.dim() != 1 or not len(module.inv_freq):
        raise UnsupportedError("its inv_freq is not a vector")


class Rope:
    """`frequencies` keeps its address.

    It holds the model's first frequencies for lengths up to `fixed_until`.

    It is the module's own buffer where that is FP32 and never replaced, and otherwise a copy.
    """

    def __init__(self, module: Any, device: torch.device) -> None:
        self._module, self.scale = module, float(module.attention_scaling)
        self.fixed_until: float = math.inf
        if module.rope_type == "dynamic":
            self.fixed_until = module.original_max_seq_len
        elif module.rope_type == "longrope":
            self.fixed_until = module.config.rope_parameters["original_max_position_embeddings"]
        self.frequencies = module.inv_freq.to(device, torch.float32, copy=self.follows_length).contiguous()
        self.is_copy = self.frequencies is not module.inv_freq
        self._source = module.inv_freq
        self._beyond: bool | None = None  # whether the last length was beyond `fixed_until`

    @property
    def follows_length(self) -> bool:
        return self.fixed_until < math.inf

    @property
    def is_dynamic(self) -> bool:
        return self._module.rope_type == "dynamic"

    def was_replaced(self) -> bool:
        """Whether the module has got another buffer since the frequencies were last copied."""
        return self._module.inv_freq is not self._source

    @property
    def signature(self) -> tuple[Any, ...]:
        address = None if self.is_copy else (id(self.frequencies), self.frequencies.data_ptr())
        return (
            id(self._module),
            self._module.rope_type,
            self.scale,
            self.fixed_until,
            len(self.frequencies),
            address,
        )

    def refresh(self) -> None:
        """Before each call, since a write to the module's buffer shows nowhere."""
        if self.is_copy:
            self._beyond, self._source = None, self._module.inv_freq
            self.frequencies.copy_(self._module.inv_freq.detach())

    def follow(self, length: int) -> None:
        """For the work that is queued next, whose longest sequence then has `length` tokens.

        The module itself makes the frequencies, and remembers them as it would after transformers' own step.
        """
        module, beyond = self._module, length > self.fixed_until
        if self.is_dynamic:
            due = length > module.max_seq_len_cached or length < self.fixed_until < module.max_seq_len_cached
        else:
            due = self.follows_length and beyond != self._beyond
        if due:
            module.forward(
                self.frequencies,
                torch.full((3, 1, 1), length - 1, device=self.frequencies.device)[self._axes],
            )
            self._source = module.inv_freq
            self.frequencies.copy_(self._source)
        self._beyond = beyond
        if self.follows_length and module.attention_scaling != self.scale:
            raise UnsupportedError("the model's attention_scaling changes with the length")

    @property
    def _axes(self) -> int | slice:
        """A multimodal embedding takes three positions for each token."""
        return slice(None) if hasattr(self._module, "mrope_section") else 0
