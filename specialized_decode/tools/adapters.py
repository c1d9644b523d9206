"""A folder of peft's with a LoRA adapter, as MODEL."""

from pathlib import Path
from typing import Any

from .. import limits
from ..errors import InputError, UnsupportedError
from .model_files import library_errors, read_json

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def base_of(name: str) -> str | None:
    """The base model that an adapter's folder names. None for any other MODEL."""
    folder = Path(name)
    if not (folder / _CONFIG).is_file() or (folder / "config.json").exists():
        return None
    fields = read_json(folder / _CONFIG, limits.CONFIG_FILE)
    if not isinstance(fields, dict) or fields.get("peft_type") != "LORA":
        raise UnsupportedError(f"{name} is no LoRA adapter; load it with peft, and accelerate that model")
    if not isinstance(base := fields.get("base_model_name_or_path"), str) or not base:
        raise InputError(f"{folder / _CONFIG} has no base_model_name_or_path")
    if not (folder / _WEIGHTS).is_file():
        raise InputError(f"{name} has no {_WEIGHTS}")
    if (Path(base) / _CONFIG).is_file():
        raise InputError(f"the base model of {name}, {base}, is an adapter too")
    return base


def with_adapter(model: Any, name: str) -> Any:
    """The model itself, with the adapter's layers in it and unmerged.

    peft only warns of tensors that find no layer, which would leave the base model's answers.
    """
    try:
        import peft
    except ImportError:
        raise UnsupportedError(f"{name} is a LoRA adapter, which needs peft; install it") from None
    with library_errors(f"the adapter {name}"):
        config = peft.LoraConfig.from_pretrained(name)
        config.inference_mode = True
        wrapped = peft.PeftModel(model, config)
        outcome = wrapped.load_adapter(name, "default", torch_device=str(model.device))
    for keys, fault in ((outcome.unexpected_keys, "no layer takes"), (outcome.missing_keys, "it lacks")):
        if keys:
            raise InputError(f"{name} does not fit its base model: {fault} {keys[0]} ({len(keys)} in all)")
    return wrapped.get_base_model().eval()
