"""Lists a checkpoint's tensors from its safetensors headers, without loading them."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from .. import limits
from ..cost.audit import Stored
from ..errors import InputError, first_line
from .model_files import find_file, read_json


def weight_files(folder: Path) -> list[Path]:
    """The weight files that transformers would load.

    Any other, such as a consolidated copy, is not part of the model.
    """
    if (single := folder / "model.safetensors").exists():
        return [single]
    if (index := folder / "model.safetensors.index.json").exists():
        content = read_json(index, limits.CHECKPOINT_FILE)
        shards = content.get("weight_map") if isinstance(content, dict) else None
        if (
            not isinstance(shards, dict)
            or not shards
            or not all(isinstance(name, str) for name in shards.values())
        ):
            raise InputError(f"{index} is not an index of shards: it has no weight_map")
        return [folder / name for name in sorted(set(shards.values()))]
    for path in sorted(folder.glob("model-*.safetensors")):
        if match := re.fullmatch(r"model-\d{5}-of-(\d{5})", path.stem):
            return [
                folder / f"model-{number:05}-of-{match[1]}.safetensors"
                for number in range(1, int(match[1]) + 1)
            ]
    return []


def fetch_weights(name: str) -> list[Path]:
    """The weight files of a folder, or of a model on the hub, which are downloaded."""
    if Path(name).is_dir():
        return weight_files(Path(name))
    first = find_file(name, "model.safetensors") or find_file(name, "model.safetensors.index.json")
    paths = weight_files(first.parent) if first else []
    return [find_file(name, path.name) or path for path in paths]


def stored_tensors(path: Path) -> Iterator[Stored]:
    if not path.is_file():
        raise InputError(f"the shard {path.name} is missing")
    try:
        with safe_open(path, framework="pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                header = file.get_slice(name)
                elements, bits = (
                    math.prod(header.get_shape()),
                    re.search(r"\d+", header.get_dtype()),
                )  # as in BF16, F8_E4M3
                yield Stored(name, elements, elements * (int(bits[0]) if bits else 8) // 8)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path.name} is not a whole safetensors file ({first_line(error)})") from None
