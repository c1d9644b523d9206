"""`roofline`: finds the config, has transformers fill in its defaults, and hands it to the cost model."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from ..cost import drafters
from ..cost.audit import Stored, audit
from ..cost.families import unknown_family
from ..cost.gpus import checked_amount, find_gpu
from ..cost.methods.uniform import SEPARATE_EXPERTS
from ..cost.result import Roofline
from ..cost.rounds import round_stage
from ..cost.step import Step, stages
from ..errors import InputError, first_line
from ..tools.checkpoint import stored_tensors, weight_files
from ..tools.config_sizes import check_sizes
from ..tools.loading import parse_config, read_config
from ..tools.quantization import find_quantization

_QUANTIZED_EXPERT = re.compile(r"\.experts\.\d+\..*\.(absmax|SCB)$")  # bitsandbytes' scales


def _parsed(config: Any) -> Any:
    """Parses a config, by transformers' own classes only. A model's remote code would not make its layers
    known.
    """
    if isinstance(config, PreTrainedConfig):
        return config
    fields = read_config(os.fspath(config)) if isinstance(config, str | os.PathLike) else config
    if not isinstance(fields, Mapping):
        raise InputError(
            f"config must be a transformers config, a dict, a path or a name, not {type(config).__name__}"
        )
    if not isinstance(fields.get("model_type"), str):
        raise InputError("the config has no model_type")
    check_sizes(fields)
    if fields["model_type"] not in CONFIG_MAPPING:
        text = fields.get("text_config")
        raise unknown_family({**text, **fields} if isinstance(text, Mapping) else fields)
    return parse_config(fields)


def _tied(config: Any, text: Any) -> bool:
    """Whether the head is the embedding table.

    Where the two flags conflict, the one that `AutoModelForCausalLM` heeds: that of the config which its
    class takes.
    """
    inner = bool(getattr(text, "tie_word_embeddings", False))
    if (outer := bool(getattr(config, "tie_word_embeddings", inner))) == inner:
        return inner
    host = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return inner if host is not None and host.config_class is type(text) else outer


def _source(config: Any) -> str | None:
    """The name of the model whose files lie beside the config. A config object remembers its folder."""
    if isinstance(config, str | os.PathLike):
        return os.fspath(config)
    return (
        config.name_or_path
        if isinstance(config, PreTrainedConfig) and os.path.isdir(config.name_or_path)
        else None
    )


def _quantization(configs: list[Mapping[str, Any]], source: str | None) -> Any:
    """The `quantization_config`. ModelOpt may list a mix's modules in its own file alone."""
    described = find_quantization(configs, source)
    is_mixed = isinstance(described, dict) and described.get("quant_algo") == "MIXED_PRECISION"
    if is_mixed and not described.get("quantized_layers"):
        return find_quantization([], source) or described
    return described


def _text_fields(config: Any, source: str | None = None) -> dict[str, Any]:
    try:
        text = config.get_text_config(decoder=True)
    except ValueError as error:
        raise InputError(first_line(error)) from error
    if not isinstance(text, PreTrainedConfig):
        raise InputError(f"a {config.model_type} config cannot hold the nested text config {text!r:.40}")
    fields, outer = text.to_dict(), config.to_dict()
    for key in ("layer_types", "num_hidden_layers"):  # properties in some families
        fields[key] = getattr(text, key, None)
    fields["dtype"] = fields.get("dtype") or outer.get("dtype")
    fields["quantization_config"] = _quantization([fields, outer], source)
    check_sizes(fields)
    return fields | {"tie_word_embeddings": _tied(config, text)}


@contextlib.contextmanager
def _checking(folder: Any) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(
            f"{Path(folder)}: {error}; name its config.json to leave the weights unchecked"
        ) from None


def _stored(config: Any) -> list[Stored] | None:
    """The tensors of a folder that has weights."""
    if not isinstance(config, str | os.PathLike) or not os.path.isdir(config):
        return None
    with _checking(config):
        files = weight_files(Path(config))
        return [tensor for file in files for tensor in stored_tensors(file)] if files else None


def _drafter(
    draft: str | os.PathLike[str], depth: int | None, config: Any, fields: Mapping[str, Any], step: Step
) -> tuple[drafters.Drafter, Step]:
    from ..tools.draft_choice import choose_draft  # it imports the engine

    choice = choose_draft(draft, depth, config)
    step = replace(step, drafts=choice.depth)
    if choice.dflash is None:
        return drafters.mtp_head(fields, step.format), step
    return drafters.dflash(_text_fields(choice.dflash, choice.name), fields), step


def roofline(
    config: Any,
    batch: int = 1,
    context: int = 1024,
    tp: int = 1,
    pp: int = 1,
    *,
    prefill: int = 0,
    verify: int = 0,
    draft: str | os.PathLike[str] | None = None,
    draft_tokens: int | None = None,
    pack_weights: bool = False,
    format: str | None = None,
    kv_dtype: Any = None,
    state_dtype: Any = None,
    conv_dtype: Any = None,
    gpu: str | tuple[float, float] | None = None,
    measured_us: float | None = None,
) -> Roofline:
    """The bytes and FLOPs of one step on one GPU, by component. Needs no GPU and no weights.

    `config` is a transformers config, a dict, a config.json, a folder, a hub name or a preset. A folder's
    safetensors headers are checked against it. Each of `batch` sequences holds `context` tokens and gains
    one, or `prefill`, or has `verify` of them verified. `pack_weights` is as in `accelerate`. With `pp`, the
    GPU is one of the stage that moves the most bytes.

    `draft` counts a whole round instead, of `draft_tokens` drafts and their verify step. It is "mtp", or the
    folder, config.json or hub name of a DFlash drafter. By default there are 3 drafts, or DFlash's block.

    `format`, "fp8", "int4" or "nvfp4", counts a model that is not quantized as if it were.

    The dtypes, as names or torch dtypes, replace the config's. `gpu`, a name or (GB/s, TFLOP/s), gives the
    least time that the step can take, and with `measured_us` the MBU and MFU.
    """
    dtypes = kv_dtype, state_dtype, conv_dtype
    step = Step(batch, context, prefill, tp, pp, *dtypes, verify, bool(pack_weights), format)
    if draft is None and draft_tokens is not None:
        raise InputError("draft_tokens needs a draft")
    peaks = find_gpu(gpu)
    if measured_us is not None:
        measured_us = checked_amount(measured_us, "measured_us")
    fields = _text_fields(parsed := _parsed(config), _source(config))
    tensors = _stored(config)
    if isinstance(fields["quantization_config"], dict):
        separate = any(_QUANTIZED_EXPERT.search(tensor.name) for tensor in tensors or ())
        fields["quantization_config"][SEPARATE_EXPERTS] = separate
    if draft is None:
        stage, drafted = max(stages(fields, step), key=lambda each: each.total.bytes), None
    else:
        drafter, step = _drafter(draft, draft_tokens, parsed, fields, step)
        stage, drafted = round_stage(fields, step, drafter)
    if tensors is not None:
        with _checking(config):
            audit(fields, tensors)
    return Roofline(fields["model_type"], step, stage, peaks, measured_us, drafted)
