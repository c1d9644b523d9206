"""Turns MODEL (a hub name, a folder, a config.json or a preset) into a transformers config, model or
tokenizer.
"""

import copy
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers  # its names load on first use, which takes seconds

from .. import jit, limits
from ..checkpoints.outcome import REPORTING, check_outcome, naming_odd_experts
from ..checkpoints.overwriting import guard_plain_saving
from ..checkpoints.schemes import is_own_method, read_schemes
from ..checkpoints.shards import opened
from ..checkpoints.survey import check_unquantized
from ..errors import InputError, UnsupportedError, first_line
from ..models.families import FAMILIES, KNOWN
from .adapters import base_of, with_adapter
from .checkpoint import fetch_weights, weight_files
from .config_sizes import check_sizes
from .model_files import find_file, library_errors, read_json
from .model_files import is_preset as is_preset
from .model_files import is_shapes_only as is_shapes_only
from .presets import PRESETS
from .quantization import check_gptq_version, find_quantization
from .random_weights import fill_outline, quantize_outline

# What transformers parses in a checkpoint's folder, beside the config and the weights.
_PARSED_FILES = (
    "generation_config.json",
    "adapter_config.json",
    "model.safetensors.index.json",
    "tokenizer*",
    "vocab*",
    "merges.txt",
    "*_tokens*.json",
    "chat_template*",
)


def default_device() -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return jit.allocatable_bytes(device)


def _hub_config(name: str) -> Any:
    try:
        if path := transformers.utils.cached_file(name, "config.json"):
            limits.CONFIG_FILE.check(os.path.getsize(path), f"the config of {name}")
        return transformers.PreTrainedConfig.get_config_dict(name)[0]
    except OSError as error:
        raise InputError(
            f"{name} is no folder and no preset ({', '.join(PRESETS)}), and the hub says: {first_line(error)}"
        ) from error


def _check_files(name: str) -> None:
    """Holds the files of a folder to their limit before transformers parses them."""
    for path in itertools.chain(*map(Path(name).glob, _PARSED_FILES)):
        if path.is_file():
            limits.CHECKPOINT_FILE.check(path.stat().st_size, str(path))


def read_config(name: str) -> dict[str, Any]:
    """A config's fields as they were saved, once they are known to be within the limits."""
    path = Path(name := base_of(name) or name)
    with library_errors(f"the config of {name}"):
        if is_preset(name):
            return copy.deepcopy(PRESETS[name.lower()])
        if path.exists():
            path = path / "config.json" if path.is_dir() else path
            fields = read_json(path, limits.CONFIG_FILE)
        elif name.count("/") > 1 or name.startswith(("/", ".", "~")) or name.endswith(".json"):
            raise InputError(f"there is no file or folder {name}")
        else:
            fields = _hub_config(name)
    if not isinstance(fields, dict) or not isinstance(fields.get("model_type"), str):
        raise InputError(f"{path} is not a model's config: it has no model_type")
    check_sizes(fields)
    return fields


def parse_config(fields: Mapping[str, Any]) -> Any:
    """Parses a config's fields with transformers' own class, never the model's remote code."""
    if (family := fields["model_type"]) not in transformers.CONFIG_MAPPING:
        raise InputError(f"this version of transformers does not know the model_type {family!r:.60}")
    try:
        return transformers.CONFIG_MAPPING[family].from_dict(_with_floats(copy.deepcopy(dict(fields))))
    except Exception as error:  # its validators put the cause on a second line
        raise InputError(f"the {family} config is not valid: {' '.join(str(error).split()):.300}") from error


def _with_floats(value: Any) -> Any:
    """Restores the infinities in a config.

    transformers saves an infinity as {"__float__": "Infinity"}, and only `from_pretrained` reads that back.
    """
    if isinstance(value, dict):
        return (
            float(value["__float__"])
            if "__float__" in value
            else {key: _with_floats(item) for key, item in value.items()}
        )
    return [*map(_with_floats, value)] if isinstance(value, list) else value


def load_config(name: str, *, trust_remote_code: bool = False) -> Any:
    fields = read_config(name := base_of(name) or name)
    remote_code = "auto_map" in fields and (
        trust_remote_code or fields["model_type"] not in transformers.CONFIG_MAPPING
    )
    if not remote_code and (is_preset(name) or Path(name).exists()):
        return parse_config(fields)
    with library_errors(f"the config of {name}"):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


def position_count(config: Any) -> int | None:
    """The positions in a model's table of them. Rotary positions go on for ever, and give None."""
    text = config.get_text_config()
    count = getattr(text, "max_position_embeddings", None) or 0
    return count if count > 0 and not getattr(text, "rope_parameters", None) else None


def _check_memory(config: Any, device: torch.device, trust_remote_code: bool) -> None:
    """Refuses a model that the device cannot hold at two bytes a value.

    On a CPU, Linux would grant the memory and then kill the process.
    """
    if device.type == "meta":
        return
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), trust_remote_code=trust_remote_code
        )
    tensors = itertools.chain(outline.parameters(), outline.buffers())
    _check_fits(2 * sum(tensor.numel() for tensor in tensors), device)


def _check_fits(needed: int, device: torch.device) -> None:
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise InputError(
            f"the model is too large ({needed / 1e9:,.1f} GB): the limit is the memory of {device}, "
            f"{memory / 1e9:,.1f} GB"
        )


def random_model(
    config: Any, device: torch.device, *, weight_format: str | None = None, trust_remote_code: bool = False
) -> Any:
    """The text model in BF16, initialized as transformers does for training, the same each time.

    With a `weight_format`, the matrices that published checkpoints quantize have random codes instead.
    """
    with (
        library_errors(f"a {config.model_type} model"),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        device,
    ):
        text = config.get_text_config(decoder=True)
        if weight_format is None:
            _check_memory(text, device, trust_remote_code)
        torch.manual_seed(0)
        with torch.device("meta") if weight_format else device:
            model = transformers.AutoModelForCausalLM.from_config(
                text, dtype=torch.bfloat16, trust_remote_code=trust_remote_code
            )
        if weight_format:
            quantize_outline(model, weight_format)
            if device.type != "meta":
                _check_fits(model.get_memory_footprint(), device)
                fill_outline(model, device)
        return model.eval()


def load_model(
    name: str,
    device: torch.device,
    *,
    random_weights: bool = False,
    weight_format: str | None = None,
    dtype: torch.dtype | None = None,
    lenient: bool = True,
    trust_remote_code: bool = False,
) -> Any:
    """With `lenient`, transformers loads a quantization that is not ours, such as bitsandbytes', and a plain
    checkpoint may have tensors for which the model has no place.
    """
    config = load_config(name, trust_remote_code=trust_remote_code)
    if random_weights:
        return random_model(config, device, weight_format=weight_format, trust_remote_code=trust_remote_code)
    if weight_format:
        raise InputError("a weight format is for random weights; a checkpoint has its own")
    if base := base_of(name):
        model = load_model(base, device, dtype=dtype, lenient=lenient, trust_remote_code=trust_remote_code)
        return with_adapter(model, name)
    if is_shapes_only(name):
        raise InputError(f"{name} gives only shapes; add --random-weights, or name a checkpoint")
    with library_errors(f"the weights of {name}"):
        _check_files(name)
        if Path(name).is_dir():
            weight_files(Path(name))  # refuses a folder that holds two models, whoever would load it
        fields = read_config(name)
        described = find_quantization([fields, fields.get("text_config") or {}], name)
        if plain := described is None:
            _check_memory(config, device, trust_remote_code)
        if plain or (lenient and _is_for_transformers(described)):
            model = _load_by_transformers(name, config, dtype, trust_remote_code, plain, lenient)
            return model.to(device).eval()
        return _load_quantized(name, config, described, device, dtype, trust_remote_code)


def _is_for_transformers(described: Any) -> bool:
    """Whether a quantization is not ours but transformers'. One that neither knows it would load unscaled."""
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    if is_own_method(described):
        return False
    return (
        method := str(described.get("quant_method"))
    ) == "bitsandbytes" or method in AUTO_QUANTIZER_MAPPING


def _load_by_transformers(
    name: str, config: Any, dtype: torch.dtype | None, remote_code: bool, plain: bool, lenient: bool
) -> Any:
    headers = {}
    if plain:
        with opened(fetch_weights(name)) as shards:
            check_unquantized(headers := shards.headers)
    with naming_odd_experts(headers):
        model, info = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=dtype or "auto",
            use_safetensors=True,
            trust_remote_code=remote_code,
            **REPORTING,
        )
    check_outcome(info, name, extra_tensors=lenient)
    if plain:
        guard_plain_saving(model)
    return model


def _load_quantized(
    name: str, config: Any, described: Any, device: torch.device, dtype: torch.dtype | None, remote_code: bool
) -> Any:
    from ..checkpoints.building import Blueprint  # it imports transformers' quantizers, which takes seconds

    read_schemes(described)  # a refusal should not cost a download
    check_gptq_version(described, name)
    if find_file(name, "adapter_config.json"):
        raise UnsupportedError(
            f"{name} has an adapter_config.json; move the adapter out, and load it with peft"
        )
    if not (paths := fetch_weights(name)):
        raise InputError(f"{name} has no model.safetensors, and no index of shards")
    generation = find_file(name, "generation_config.json")
    defaults = generation and transformers.GenerationConfig.from_pretrained(generation.parent)
    with opened(paths) as shards:
        blueprint = Blueprint(config, described, shards, dtype, trust_remote_code=remote_code)
        _check_fits(blueprint.nbytes, device)
        model = blueprint.build(device, defaults)
    model.name_or_path = model.config.name_or_path = name
    return model


def load_tokenizer(name: str, *, trust_remote_code: bool = False) -> Any:
    """A model's tokenizer, or None where there is none. transformers would make up an empty one from the
    config.
    """
    if is_shapes_only(name) or (
        Path(name).is_dir() and not any(Path(name).glob("*tokeniz*")) and not any(Path(name).glob("vocab*"))
    ):
        return load_tokenizer(base, trust_remote_code=trust_remote_code) if (base := base_of(name)) else None
    with library_errors(f"the tokenizer of {name}"):
        _check_files(name)
        config = load_config(name, trust_remote_code=trust_remote_code)
        return transformers.AutoTokenizer.from_pretrained(
            name, config=config, trust_remote_code=trust_remote_code
        )


def load_known_config(name: str, *, trust_remote_code: bool = False) -> Any:
    """Loads a config for commands that need our own step. Another family is refused before any model is
    built.
    """
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config = load_config(name, trust_remote_code=trust_remote_code)
    if MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type) not in FAMILIES:
        raise UnsupportedError(
            f"{config.model_type} is not of a known family ({KNOWN}), so it has no planned step"
        )
    return config
