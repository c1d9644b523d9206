"""Drafters with random weights, for timing. Their drafts are next to never right."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.dflash import read_dflash
from ..checkpoints.drafter_tensors import DrafterTensors
from ..checkpoints.mtp import read_head
from ..checkpoints.shards import Shards
from ..matrices import Matrix
from ..models.model import Model
from ..speculative.dflash import DFlashWeights
from ..speculative.mtp import MtpWeights
from .drafters import DFlashSource, MtpSource, attention_of
from .random_weights import DEVIATION, random_matrix


class _RandomTensors(DrafterTensors):
    def __init__(self, like: Tensor, weight_format: str | None = None, present: tuple[str, ...] = ()) -> None:
        """`present` are the ends of the names of the modules that a reader finds when it asks."""
        super().__init__(Shards([]), (), like)
        self._format, self._present = weight_format, present
        self._generator = None if like.is_meta else torch.Generator(like.device).manual_seed(0)

    def has(self, module: str, role: str) -> bool:
        return module.endswith(self._present)

    def tensor(self, module: str, role: str, *size: int) -> Tensor:
        empty = torch.empty(size, device=self.device, dtype=self.dtype)
        return empty.normal_(len(size) == 1, DEVIATION, generator=self._generator)

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        return self.stack([name], outputs, inputs)

    def stack(self, names: Sequence[str], outputs: int, inputs: int) -> Matrix:
        if self._format is None or names[0].endswith("fc"):
            return self.tensor(names[0], "weight", len(names) * outputs, inputs)
        return random_matrix(self._format, outputs, inputs, len(names), self.device)


class RandomMtp(MtpSource):
    """As in Qwen's releases, the head is quantized only beside FP8 weights."""

    def __init__(self, config: Any, weight_format: str | None = None) -> None:
        super().__init__(None, config := config.get_text_config(decoder=True))
        self._arguments, self._format = (config, weight_format), weight_format

    def __str__(self) -> str:
        return "a random MTP head"

    def _read(self, model: Model) -> MtpWeights:
        present = ("mlp.gate",) if getattr(self._config, "num_experts", 0) else ()
        tensors = _RandomTensors(model.embedding, "fp8" if self._format == "fp8" else None, present)
        return read_head(tensors, self._config, attention_of(model))


class RandomDFlash(DFlashSource):
    """`config` is a DFlash2's if it has a selector_rank."""

    def __init__(self, config: Any) -> None:
        super().__init__((), config)
        self._arguments = (config,)

    def __str__(self) -> str:
        return "a random DFlash drafter"

    def _read(self, model: Model) -> DFlashWeights:
        present = ("attention_conv",) if self._config.count("selector_rank", 0, least=0) else ()
        return read_dflash(
            _RandomTensors(model.embedding, present=present), self._config, self._config.taps(model)
        )
