"""A folder of peft's with a LoRA adapter, as MODEL."""

from pathlib import Path
from typing import Any

import safetensors.torch

from .. import limits
from ..errors import InputError, UnsupportedError
from .model_files import library_errors, read_json

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_REFUSED = (
    "alora_invocation_tokens",
    "revision",
)  # they need peft's wrapper, and other weights than the latest
_TEXT_PART, _VISION_PART = ".model.language_model.", ".model.visual."  # of a multimodal class


def base_of(name: str) -> str | None:
    """The base model that an adapter's folder names. None for any other MODEL."""
    folder = Path(name)
    if not (folder / _CONFIG).is_file() or (folder / "config.json").exists():
        return None
    fields = read_json(folder / _CONFIG, limits.CONFIG_FILE)
    if not isinstance(fields, dict) or fields.get("peft_type") != "LORA":
        raise UnsupportedError(f"{name} is no LoRA adapter; load it with peft, and accelerate that model")
    for field in filter(fields.get, _REFUSED):
        raise UnsupportedError(f"{name} has {field}; load it with peft, and accelerate that model")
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
        config.inference_mode, tensors = True, safetensors.torch.load_file(Path(name) / _WEIGHTS)
        if any(_TEXT_PART in key for key in tensors) and not hasattr(model.base_model, "language_model"):
            tensors = _for_text_model(tensors, config)
        wrapped = peft.PeftModel(model, config)
        try:
            outcome = peft.set_peft_model_state_dict(wrapped, tensors)
        except RuntimeError as error:  # torch puts the cause on a second line
            raise InputError(
                f"{name} does not fit its base model: {' '.join(str(error).split()):.300}"
            ) from None
    lacking = [key for key in outcome.missing_keys if ".lora_" in key]
    for keys, fault in ((outcome.unexpected_keys, "no layer takes"), (lacking, "it lacks")):
        if keys:
            raise InputError(f"{name} does not fit its base model: {fault} {keys[0]} ({len(keys)} in all)")
    return wrapped.get_base_model().eval()


def _for_text_model(tensors: dict[str, Any], config: Any) -> dict[str, Any]:
    """For an adapter of the multimodal class, of which only the text model is loaded. It changes `config`."""
    own = {
        key.replace(_TEXT_PART, ".model."): each for key, each in tensors.items() if _VISION_PART not in key
    }
    modules = (key.removeprefix("base_model.model.").partition(".lora_A.") for key in own)
    config.target_modules = {module for module, is_lora, _ in modules if is_lora}
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    for patterns in (config.rank_pattern, config.alpha_pattern):
        patterns |= {key.replace("language_model.", ""): value for key, value in patterns.items()}
    return own
