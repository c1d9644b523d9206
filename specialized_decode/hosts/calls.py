"""Judges a call of transformers' `generate`, before and after transformers has prepared it. What is not known stays stock."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

CACHE_NAMES = ("cache", "past_key_values")  # transformers has renamed it
_HOST_INPUTS = {"inputs_embeds", "pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw"}  # for its prefill
_MODEL_INPUTS = {"input_ids", "attention_mask", "mm_token_type_ids", *_HOST_INPUTS, *CACHE_NAMES}
_HANDLED = {
    *("inputs", "generation_config", "logits_processor", "stopping_criteria", "streamer", "tokenizer"),
    *("prefix_allowed_tokens_fn", "negative_prompt_ids", "negative_prompt_attention_mask"),
}
_OFF_BY_DEFAULT = {"synced_gpus", "trust_remote_code", "output_attentions", "output_hidden_states"}
_STOCK_SETTINGS = ("cache_implementation", "token_healing", "is_assistant", "output_attentions", "output_hidden_states")


def planned_arguments(model: Any, arguments: dict[str, Any]) -> dict[str, Any] | str:
    """What to hand to transformers along with our decoding loop. Or else the reason why the call stays stock."""
    rest = {name: value for name, value in arguments.items() if name not in _HANDLED}
    config, extras = model._prepare_generation_config(arguments.get("generation_config"), **rest)
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        return f"it asks for {mode.replace('_', ' ')}, and only greedy decoding and sampling are planned"
    given = [name for name, value in extras.items() if name not in _MODEL_INPUTS and value is not None]
    given = [name for name in given if not (name in _OFF_BY_DEFAULT and extras[name] is False)]
    if unplanned := given + [name for name in _STOCK_SETTINGS if getattr(config, name, None)]:
        return f"it uses {unplanned[0]}"
    if config.stop_strings is not None and arguments.get("tokenizer") is None:
        return "it uses stop_strings without a tokenizer"
    device = model.device.type
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != model.dtype:
        return "autocast asks for another dtype"
    return arguments if config.stop_strings is None else _without_stop_strings(model, arguments, config.stop_strings)


def _without_stop_strings(model: Any, arguments: dict[str, Any], strings: Any) -> dict[str, Any]:
    """With their criterion in their place. transformers drops the tokenizer when it is given another decoding loop."""
    arguments, config = dict(arguments), arguments.get("generation_config")
    if config is not None:
        arguments["generation_config"] = copy.copy(config)
        arguments["generation_config"].stop_strings = None
    if "stop_strings" in arguments or model.generation_config.stop_strings is not None:
        arguments["stop_strings"] = None
    given = arguments.get("stopping_criteria") or []
    if not any(type(each) is transformers.StopStringCriteria for each in given):  # the caller's own comes first
        criterion = transformers.StopStringCriteria(arguments["tokenizer"], strings)
        arguments["stopping_criteria"] = transformers.StoppingCriteriaList([criterion, *given])
    return arguments


@dataclass(frozen=True)
class Prompt:
    """What precedes the first new token, in `width` columns that are padded on the left. The cache holds `past` of them."""

    width: int
    past: int
    lengths: list[int]
    shifts: list[int]  # by how much each row's positions run ahead of its length
    by_host: bool
    cache: Any  # None unless it is read or handed back
    hands_back: bool


def read_prompt(
    input_ids: Tensor,
    inputs: dict[str, Any],
    given: dict[str, Any],
    config: Any,
    cache_refusal: Callable[[Any], str | None],
    *,
    by_host: bool,
) -> Prompt | str:
    """`inputs` are what transformers made of the arguments `given`. Gives a reason if the call must stay stock.

    With `by_host`, transformers runs the prefill even of plain ids.
    """
    embeds, mask = inputs.get("inputs_embeds"), inputs.get("attention_mask")
    size = input_ids.shape if embeds is None else embeds.shape[:2]
    if input_ids.dim() != 2 or not all(size) or input_ids.is_floating_point():
        return "its input_ids are not a batch of tokens"
    cache = next((inputs[name] for name in CACHE_NAMES if inputs.get(name) is not None), None)
    by_host = by_host or any(given.get(name) is not None for name in _HOST_INPUTS)
    wanted = config.return_dict_in_generate or any(given.get(name) is not None for name in CACHE_NAMES)
    hands_back = cache is not None and wanted
    if (by_host or hands_back) and (reason := cache_refusal(cache) if inputs["use_cache"] else "use_cache is off"):
        return reason
    past = int(cache.get_seq_length()) if cache is not None and hands_back else 0
    if (past or by_host) and config.prefill_chunk_size is not None:
        return "it uses prefill_chunk_size with a filled cache, embeddings or images"

    # With a cache, the ids may be the new ones alone, but not the embeddings. The mask is always whole, if it was kept.
    whole = given.get("attention_mask") if mask is None else mask
    width = size[1] if whole is None else whole.shape[-1]
    if width not in (size[1], size[1] + (past if embeds is None else 0)) or width <= past:
        return "its attention_mask, ids and cache do not fit together"
    kept = torch.ones(size[0], width, device="cpu") if mask is None else mask.cpu()
    binary = kept.shape == (size[0], width) and bool(((kept == 0) | (kept == 1)).all())
    if not binary or not kept[:, -1].all() or (kept.long().diff() < 0).any() or (past and not kept[:, past - 1].all()):
        return "its attention_mask is not left padding"
    lengths, shifts = kept.long().sum(1), torch.zeros(size[0], dtype=torch.long, device="cpu")

    if (positions := inputs.get("position_ids")) is not None and (by_host or past):
        fed = 1 if by_host else width - past
        rotary = positions[..., -fed:].cpu().reshape(-1, positions.shape[-2], fed)[-3:]  # an image's tokens have three positions
        ahead = rotary - (lengths[:, None] + torch.arange(-fed, 0, device="cpu"))
        if (ahead != ahead[:1, :, :1]).any():
            return "its positions do not run on one by one"
        shifts = ahead[0, :, 0]
    return Prompt(width, past, lengths.tolist(), shifts.tolist(), by_host, cache if by_host or hands_back else None, hands_back)
