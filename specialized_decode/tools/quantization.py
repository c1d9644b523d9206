"""Finds how a checkpoint is quantized, wherever its maker wrote that down."""

from collections.abc import Mapping
from typing import Any

from .. import limits
from ..checkpoints.schemes import gptq_version
from ..errors import InputError
from .model_files import find_file, read_json

# Files beside config.json, and the method that each stands for.
_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_AWQ_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


def _in_file(model: str) -> dict[str, Any] | None:
    for name, method in _FILES.items():
        if (path := find_file(model, name)) is not None:
            if not isinstance(content := read_json(path, limits.CONFIG_FILE), dict):
                raise InputError(f"{path} must hold an object")
            renamed = {_AWQ_NAMES.get(key) or key: value for key, value in content.items()}
            return {"quant_method": method} | renamed
    return None


def _flattened(described: Mapping[str, Any]) -> dict[str, Any] | None:
    """A quantization config with its `quant_method`, which early releases of ModelOpt and bitsandbytes leave
    out.
    """
    inner = described.get("quantization")
    flat = {**described, **inner} if isinstance(inner, Mapping) else dict(described)
    if "quant_algo" in flat:  # null where only the KV cache is quantized
        return flat | {"quant_method": "modelopt"} if flat["quant_algo"] else None
    if flat.get("load_in_4bit") or flat.get("load_in_8bit"):
        return {"quant_method": "bitsandbytes"} | flat
    return flat


def find_quantization(configs: list[Mapping[str, Any]], model: str | None) -> Any:
    """The first `quantization_config` of the configs, or else that in the files of `model`, if any."""
    declared = [
        config.get(key) for key in ("quantization_config", "compression_config") for config in configs
    ]
    declared += [
        config["quantization"] for config in configs if isinstance(config.get("quantization"), Mapping)
    ]
    described = next(filter(None, declared), None)
    names_only_its_maker = isinstance(described, Mapping) and described == {"quant_method": "modelopt"}
    if model is not None and (described is None or names_only_its_maker):
        described = _in_file(model) or described
    return _flattened(described) if isinstance(described, Mapping) else described


def check_gptq_version(described: Mapping[str, Any], model: str) -> None:
    """Refuses a GPTQ checkpoint whose own config file states another version than is going to be read."""
    if str(described["quant_method"]).lower() != "gptq":
        return
    version = gptq_version(described)
    for name in ("quantize_config.json", "quantization_config.json"):
        path = find_file(model, name)
        if path and (other := gptq_version(read_json(path, limits.CONFIG_FILE))) not in (
            None,
            version or "gptq",
        ):
            raise InputError(
                f"the checkpoint_format is {other!r} in {name}, but "
                f"{repr(version) if version else 'missing'} in the quantization_config; make them agree"
            )
