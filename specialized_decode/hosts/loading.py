"""Turns MODEL (a hub name, a folder, a config.json or a preset) into a transformers config, model or tokenizer."""

import contextlib
import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ..errors import Error, InputError, first_line
from .presets import PRESETS

_MAX_CONFIG_BYTES = 16 * 2**20


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def is_preset(name: str) -> bool:
    return name.lower() in PRESETS and not Path(name).exists()


def is_shapes_only(name: str) -> bool:
    return is_preset(name) or Path(name).is_file()


@contextlib.contextmanager
def _loading(what: str) -> Iterator[None]:
    """transformers, the hub client and safetensors each have errors of their own for a bad name or file."""
    try:
        yield
    except (Error, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"cannot load {what}: {first_line(error)}") from error


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path.parent} has no {path.name}")
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise InputError(f"{path} is too large to be a model's config")
    try:
        fields = json.loads(path.read_bytes())  # takes a byte-order mark and UTF-16, as transformers does not
    except ValueError as error:
        raise InputError(f"{path} is not whole JSON: {error}") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("model_type"), str):
        raise InputError(f"{path} is not a model's config: it has no model_type")
    return fields


def load_config(name: str, *, trust_remote_code: bool = False) -> Any:
    path = Path(name)
    with _loading(f"the config of {name}"):
        if is_preset(name):
            return AutoConfig.for_model(**copy.deepcopy(PRESETS[name.lower()]))
        if path.exists():
            fields = _read_json(path / "config.json" if path.is_dir() else path)
            if "auto_map" not in fields:
                return AutoConfig.for_model(**fields)
        elif name.count("/") > 1 or name.startswith(("/", ".", "~")) or name.endswith(".json"):
            raise InputError(f"there is no file or folder {name}")
        try:
            return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        except OSError as error:
            raise InputError(
                f"{name} is no folder and no preset ({', '.join(PRESETS)}), and the hub says: {first_line(error)}"
            ) from error


def random_model(config: Any, device: torch.device, *, trust_remote_code: bool = False) -> Any:
    """The text model in BF16, initialized as transformers does for training, the same each time."""
    with _loading(f"a {config.model_type} model"), torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        text = config.get_text_config(decoder=True)
        return AutoModelForCausalLM.from_config(text, dtype=torch.bfloat16, trust_remote_code=trust_remote_code).eval()


def load_model(name: str, device: torch.device, *, random_weights: bool = False, trust_remote_code: bool = False) -> Any:
    config = load_config(name, trust_remote_code=trust_remote_code)
    if random_weights:
        return random_model(config, device, trust_remote_code=trust_remote_code)
    if is_shapes_only(name):
        raise InputError(f"{name} gives only shapes; add --random-weights, or name a checkpoint")
    with _loading(f"the weights of {name}"):
        model, info = AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype="auto", use_safetensors=True, trust_remote_code=trust_remote_code, output_loading_info=True
        )
    if missing := sorted(info["missing_keys"]):
        raise InputError(f"{name} lacks {len(missing)} weights, the first being {missing[0]}")
    return model.to(device).eval()


def load_tokenizer(name: str, *, trust_remote_code: bool = False) -> Any:
    """None where there is none. transformers would make up an empty one from the config."""
    if is_shapes_only(name) or (
        Path(name).is_dir() and not any(Path(name).glob("*tokeniz*")) and not any(Path(name).glob("vocab*"))
    ):
        return None
    with _loading(f"the tokenizer of {name}"):
        config = load_config(name, trust_remote_code=trust_remote_code)
        return AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=trust_remote_code)
