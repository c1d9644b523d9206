"""`roofline`: finds the config, has transformers fill in its defaults, and hands it to the cost model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from ..cost.audit import audit
from ..cost.families import refuse
from ..cost.gpus import checked_amount, find_gpu
from ..cost.result import Roofline
from ..cost.step import Step, stages
from ..errors import InputError, first_line
from .checkpoint import stored_tensors, weight_files
from .loading import parse_config, read_config


def _parsed(config: Any) -> Any:
    """By transformers' own classes only. A model's remote code would not make its layers known."""
    if isinstance(config, PreTrainedConfig):
        return config
    fields = read_config(os.fspath(config)) if isinstance(config, str | os.PathLike) else config
    if not isinstance(fields, Mapping):
        raise InputError(f"config must be a transformers config, a dict, a path or a name, not {type(config).__name__}")
    if not isinstance(fields.get("model_type"), str):
        raise InputError("the config has no model_type")
    if fields["model_type"] not in CONFIG_MAPPING:
        text = fields.get("text_config")
        refuse({**text, **fields} if isinstance(text, Mapping) else fields)
    return parse_config(fields)


def _tied(config: Any, text: Any) -> bool:
    """Where the two flags conflict, the one that `AutoModelForCausalLM` heeds: that of the config which its class takes."""
    inner = bool(getattr(text, "tie_word_embeddings", False))
    if (outer := bool(getattr(config, "tie_word_embeddings", inner))) == inner:
        return inner
    host = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return inner if host is not None and host.config_class is type(text) else outer


def _text_fields(config: Any) -> dict[str, Any]:
    try:
        text = config.get_text_config(decoder=True)
    except ValueError as error:
        raise InputError(first_line(error)) from error
    if not isinstance(text, PreTrainedConfig):
        raise InputError(f"a {config.model_type} config cannot hold the nested text config {text!r:.40}")
    fields, outer = text.to_dict(), config.to_dict()
    for key in ("layer_types", "num_hidden_layers"):  # properties in some families
        fields[key] = getattr(text, key, None)
    for key in ("dtype", "quantization_config"):
        fields[key] = fields.get(key) or outer.get(key)
    return fields | {"tie_word_embeddings": _tied(config, text)}


def _check_weights(folder: Path, fields: dict[str, Any]) -> None:
    try:
        if files := weight_files(folder):
            audit(fields, (tensor for file in files for tensor in stored_tensors(file)))
    except InputError as error:
        raise InputError(f"{folder}: {error}; name its config.json to leave the weights unchecked") from None


def roofline(
    config: Any,
    batch: int = 1,
    context: int = 1024,
    tp: int = 1,
    pp: int = 1,
    *,
    prefill: int = 0,
    verify: int = 0,
    pack_weights: bool = False,
    kv_dtype: Any = None,
    state_dtype: Any = None,
    conv_dtype: Any = None,
    gpu: str | tuple[float, float] | None = None,
    measured_us: float | None = None,
) -> Roofline:
    """The bytes and FLOPs of one step on one GPU, by component. Needs no GPU and no weights.

    `config` is a transformers config, a dict, a config.json, a folder, a hub name or a preset. A folder's safetensors
    headers are checked against it. Each of `batch` sequences holds `context` tokens and gains one, or `prefill`, or
    has `verify` of them verified. `pack_weights` is as in `accelerate`. With `pp`, the GPU is one of the stage that
    moves the most bytes.

    The dtypes, as names or torch dtypes, replace the config's. `gpu`, a name or (GB/s, TFLOP/s), gives the least time that
    the step can take, and with `measured_us` the MBU and MFU.
    """
    step, peaks = (
        Step(batch, context, prefill, tp, pp, kv_dtype, state_dtype, conv_dtype, verify, bool(pack_weights)),
        find_gpu(gpu),
    )
    if measured_us is not None:
        measured_us = checked_amount(measured_us, "measured_us")
    fields = _text_fields(_parsed(config))
    busiest = max(stages(fields, step), key=lambda stage: stage.total.bytes)
    if isinstance(config, str | os.PathLike) and os.path.isdir(config):
        _check_weights(Path(config), fields)
    return Roofline(fields["model_type"], step, busiest, peaks, measured_us)
