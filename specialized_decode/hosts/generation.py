"""One call of transformers' `generate` on our engine, after transformers has prepared it, or why it cannot be."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria

from ..runtime.engine import Engine
from .arguments import checked_tokens

_MODEL_INPUTS = {"input_ids", "attention_mask"}
_HANDLED = {"inputs", "generation_config", "logits_processor", "stopping_criteria", "streamer", "tokenizer"}
_OFF_BY_DEFAULT = {"synced_gpus", "trust_remote_code"}
_STOCK_SETTINGS = ("return_dict_in_generate", "cache_implementation", "stop_strings", "token_healing", "is_assistant")


def call_refusal(model: Any, arguments: dict[str, Any]) -> str | None:
    """Judges a call by its arguments. What is not known to be harmless stays stock."""
    rest = {name: value for name, value in arguments.items() if name not in _HANDLED}
    config, extras = model._prepare_generation_config(arguments.get("generation_config"), **rest)
    if (mode := config.get_generation_mode().value) != "greedy_search":
        return f"it asks for {'sampling' if mode == 'sample' else mode.replace('_', ' ')}, and only greedy decoding is planned"
    given = [name for name, value in extras.items() if name not in _MODEL_INPUTS and value is not None]
    given = [name for name in given if not (name in _OFF_BY_DEFAULT and extras[name] is False)]
    if unplanned := given + [name for name in _STOCK_SETTINGS if getattr(config, name, None)]:
        return f"it uses {unplanned[0]}"
    device = model.device.type
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != model.dtype:
        return "autocast asks for another dtype"
    return None


def prepared_refusal(input_ids: Tensor, mask: Tensor | None, processors: list[Any], criteria: list[Any]) -> str | None:
    """Judges what transformers made of the arguments."""
    if processors:
        return f"it uses {type(processors[0]).__name__}"
    if other := [each for each in criteria if type(each) not in (MaxLengthCriteria, EosTokenCriteria)]:
        return f"it uses {type(other[0]).__name__}"
    if input_ids.dim() != 2 or not input_ids.numel() or input_ids.is_floating_point():
        return "its input_ids are not a batch of tokens"
    if mask is not None:
        kept = mask.cpu()
        binary = kept.shape == input_ids.shape and bool(((kept == 0) | (kept == 1)).all())
        if not binary or not kept[:, -1].all() or (kept.long().diff() < 0).any():
            return "its attention_mask is not left padding"
    return None


def decode_greedily(
    engine: Engine, input_ids: Tensor, mask: Tensor | None, criteria: list[Any], pad: Tensor | None, streamer: Any
) -> Tensor:
    """What transformers' own loop returns: a finished row is padded until the last one finishes."""
    rows, width = input_ids.shape
    lengths = [width] * rows if mask is None else mask.long().sum(1).tolist()
    vocabulary = engine.model.spec.vocabulary
    prompts = [checked_tokens(ids[-n:], "input_ids", vocabulary) for ids, n in zip(input_ids.tolist(), lengths, strict=True)]
    stops = {token for each in criteria if type(each) is EosTokenCriteria for token in each.eos_token_id.view(-1).tolist()}
    budget = min(each.max_length for each in criteria if type(each) is MaxLengthCriteria) - width
    padding = None if pad is None else int(pad)
    columns, running = list[list[int]](), [True] * rows

    def emit(tokens: list[int]) -> bool:
        columns.append([token if live or padding is None else padding for token, live in zip(tokens, running, strict=True)])
        running[:] = [live and token not in stops for token, live in zip(tokens, running, strict=True)]
        if streamer is not None:
            streamer.put(torch.tensor(columns[-1], device="cpu"))
        return any(running)

    with engine.sequences.scratch(rows) as slots:
        first = engine.prefill(slots, prompts).argmax(-1).tolist()
        if emit(first):
            with contextlib.closing(engine.generate(slots, first, budget - 1)) as steps:
                all(map(emit, steps))
    if streamer is not None:
        streamer.end()
    return torch.cat([input_ids, torch.tensor(columns, device=input_ids.device).T], dim=1)
