"""Judges a call of transformers' `generate`, before transformers has prepared it.

What is not known stays stock.
"""

import copy
from typing import Any

import torch
import transformers

from ...errors import UnsupportedError
from ...models.autocast import is_fp32_under_bf16_autocast
from ...models.proof.judge import check_torch_modes
from .configs import Configs

CACHE_NAMES = ("cache", "past_key_values")  # transformers has renamed it
HOST_INPUTS = {
    "inputs_embeds",
    "pixel_values",
    "pixel_values_videos",
    "image_grid_thw",
    "video_grid_thw",
}  # for its prefill
_MODEL_INPUTS = {"input_ids", "attention_mask", "mm_token_type_ids", *HOST_INPUTS, *CACHE_NAMES}
_HANDLED = {
    *("inputs", "generation_config", "logits_processor", "stopping_criteria", "streamer", "tokenizer"),
    *("prefix_allowed_tokens_fn", "negative_prompt_ids", "negative_prompt_attention_mask"),
}
_OFF_BY_DEFAULT = {"synced_gpus", "trust_remote_code", "output_attentions", "output_hidden_states"}
_STOCK_SETTINGS = ("token_healing", "is_assistant", "output_attentions", "output_hidden_states")


def planned_arguments(model: Any, arguments: dict[str, Any], configs: Configs) -> dict[str, Any]:
    """What to hand to transformers with our loop. Raises `UnsupportedError` if the call stays stock."""
    rest = {name: value for name, value in arguments.items() if name not in _HANDLED}
    config = configs.merged(model, arguments.get("generation_config"))
    extras = config.update(**rest)
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise UnsupportedError(
            f"it asks for {mode.replace('_', ' ')}, and only greedy decoding and sampling are planned"
        )
    given = [name for name, value in extras.items() if name not in _MODEL_INPUTS and value is not None]
    given = [name for name in given if not (name in _OFF_BY_DEFAULT and extras[name] is False)]
    if "logits_to_keep" in given and type(extras["logits_to_keep"]) is int and extras["logits_to_keep"] >= 0:
        given.remove("logits_to_keep")  # the last token's are among them
    # "hybrid" is an old name for the default.
    if config.cache_implementation not in (None, "dynamic", "hybrid"):
        raise UnsupportedError("it uses cache_implementation")
    if unplanned := given + [name for name in _STOCK_SETTINGS if getattr(config, name, None)]:
        raise UnsupportedError(f"it uses {unplanned[0]}")
    if config.stop_strings is not None and arguments.get("tokenizer") is None:
        raise UnsupportedError("it uses stop_strings without a tokenizer")
    check_torch_modes()
    device = model.device.type
    if (
        torch.is_autocast_enabled(device)
        and torch.get_autocast_dtype(device) != model.dtype
        and not is_fp32_under_bf16_autocast(model)
    ):
        raise UnsupportedError("autocast asks for another dtype")
    return (
        arguments
        if config.stop_strings is None
        else _without_stop_strings(model, arguments, config.stop_strings)
    )


def _without_stop_strings(model: Any, arguments: dict[str, Any], strings: Any) -> dict[str, Any]:
    """With their criterion in their place. transformers drops the tokenizer when it is given another decoding
    loop.
    """
    arguments, config = dict(arguments), arguments.get("generation_config")
    if config is not None:
        arguments["generation_config"] = copy.copy(config)
        arguments["generation_config"].stop_strings = None
    if "stop_strings" in arguments or model.generation_config.stop_strings is not None:
        arguments["stop_strings"] = None
    given = arguments.get("stopping_criteria") or []
    if not any(
        type(each) is transformers.StopStringCriteria for each in given
    ):  # the caller's own comes first
        criterion = transformers.StopStringCriteria(arguments["tokenizer"], strings)
        arguments["stopping_criteria"] = transformers.StoppingCriteriaList([criterion, *given])
    return arguments
