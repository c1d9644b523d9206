"""`presence_penalty` and `frequency_penalty`, which transformers lacks, as one of its processors."""

from typing import Any

import torch
import transformers
from torch import Tensor

from ...sampling_params import SamplingParams

_NAMES = ("presence_penalty", "frequency_penalty")


class GeneratedTokenPenalty:
    """Counts the tokens after those of its first call, as OpenAI's API does."""

    def __init__(self, presence: float, frequency: float) -> None:
        self.presence, self.frequency = presence, frequency
        self.prompt_length: int | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.prompt_length is None:
            self.prompt_length = input_ids.shape[1]
        generated = input_ids[:, self.prompt_length :]
        counts = torch.zeros_like(scores).scatter_add_(1, generated, scores.new_ones(generated.shape))
        return scores - (counts > 0) * self.presence - counts * self.frequency


def with_penalties(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call, with the processor in the place of the two."""
    given = {name: value for name in _NAMES if (value := arguments.get(name)) is not None}
    rest = {name: value for name, value in arguments.items() if name not in _NAMES}
    if given and (params := SamplingParams(**given)).has_penalty:
        penalty = GeneratedTokenPenalty(params.presence_penalty, params.frequency_penalty)
        others = arguments.get("logits_processor") or ()
        rest["logits_processor"] = transformers.LogitsProcessorList([penalty, *others])
    return rest
