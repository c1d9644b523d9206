"""Keeps transformers' `save_pretrained` from spoiling a folder that holds a checkpoint."""

import contextlib
import inspect
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor

from ..errors import InputError
from .shards import opened
from .survey import OUTSIDE_TEXT


def saving_call() -> dict[str, Any]:
    """The arguments that `save_pretrained` was called with.

    transformers does not pass them on, and overwrites `state_dict` with a quantizer's answer. A wrapper on
    the model would see them too, but would tie the model in a cycle, and follow it into its copies.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "save_pretrained" and "state_dict" in frame.f_code.co_varnames:
            return dict(frame.f_locals)
    return {}


def check_target(call: Mapping[str, Any], state: dict[str, Tensor]) -> None:
    """transformers replaces a folder's weights whatever they held, and leaves a single file beside shards."""
    folder = Path(call["save_directory"])
    single, lost = [*folder.glob("model.safetensors")], list[str]()
    for path in (*single, *folder.glob("model-*-of-*.safetensors")):
        with contextlib.suppress(InputError), opened([path], OUTSIDE_TEXT.match) as held:  # or it is damaged
            lost += [name for name in held.headers if name not in state]
    if lost:
        raise InputError(f"{folder} holds {lost[0]}, which saving there would lose; save to a new folder")
    if single and split_torch_state_dict_into_shards(state, max_shard_size=call["max_shard_size"]).is_sharded:
        raise InputError(f"{single[0]} would be left beside the new shards; save to a new folder")


def guard_plain_saving(model: Any) -> None:
    """A quantized model's `Saver` checks for itself. A plain one would count as quantized if it had one."""
    model.should_save_on_this_rank = _may_save


def _may_save(is_main_process: bool) -> bool:
    """`save_pretrained` asks this before it writes a file."""
    model: Any = (call := saving_call()).get("self")
    saves: bool = transformers.PreTrainedModel.should_save_on_this_rank(model, is_main_process)
    if saves and call and not getattr(model, "_hf_peft_config_loaded", False):  # or only the adapter is saved
        check_target(call, call["state_dict"] or model.state_dict())
    return saves
