"""A model's own settings for sampling, and the length of its context."""

from typing import Any

import torch

from .. import limits

_SAMPLING = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"


def stop_tokens(model: Any, tokenizer: Any = None) -> list[int]:
    """A tokenizer's too: a Qwen3.5 config names the end of a document, and not that of a turn."""
    sources = getattr(model, "generation_config", None), tokenizer
    named = (getattr(each, "eos_token_id", None) for each in sources)
    tokens = (
        token for each in named if each is not None for token in torch.as_tensor(each).view(-1).tolist()
    )
    return [token for token in dict.fromkeys(tokens) if token >= 0]


def sampling_defaults(model: Any) -> dict[str, Any]:
    """The fields of `SamplingParams` that the model's generation config sets."""
    config = model.generation_config
    found = {name: value for name in _SAMPLING if (value := getattr(config, name, None)) is not None}
    return found | ({"temperature": 0.0} if config.do_sample is False else {})


def context_length(model: Any) -> int:
    """What the model was trained for, or what YaRN stretches that to."""
    config = model.config.get_text_config()
    trained, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None)
    if trained and rope and rope.get("rope_type") == "yarn":
        stretched = (rope.get("original_max_position_embeddings") or trained) * (rope.get("factor") or 1)
        trained = max(trained, int(stretched))
    return min(trained or limits.SEQUENCE_TOKENS.most, limits.SEQUENCE_TOKENS.most)
