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

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_NUMBERED = re.compile(r"model-\d{5}-of-(\d{5})\.safetensors")


def weight_files(folder: Path) -> list[Path]:
    """The weight files that transformers would load.

    Any other, such as a consolidated copy, is not part of the model. transformers leaves a single file behind
    when it saves shards, and an index when it saves a single file. The first makes two models of a folder.
    """
    single, shards = folder / _SINGLE, _shards(folder)
    if not single.exists():
        return shards
    present = [path for path in shards if path.exists()]
    is_a_model = present == shards or any(_NUMBERED.fullmatch(path.name) for path in present)
    if present and is_a_model and single not in shards:
        raise InputError(
            f"{folder} has both {_SINGLE} and shards such as {present[0].name}, and either may be stale: "
            f"remove {_SINGLE} if the shards were saved later, or else the shards"
        )
    return [single]


def _shards(folder: Path) -> list[Path]:
    if (index := folder / _INDEX).exists():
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
        if match := _NUMBERED.fullmatch(path.name):
            return [
                folder / f"model-{number:05}-of-{match[1]}.safetensors"
                for number in range(1, int(match[1]) + 1)
            ]
    return []


def fetch_weights(name: str) -> list[Path]:
    """The weight files of a folder, or of a model on the hub, which are downloaded."""
    if Path(name).is_dir():
        return weight_files(Path(name))
    single, index = find_file(name, _SINGLE), find_file(name, _INDEX)
    if single and index and single not in (shards := _shards(index.parent)):
        find_file(name, shards[0].name)  # shows whether the index is stale, or there are two models
    paths = weight_files(first.parent) if (first := single or index) else []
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
                is_float = header.get_dtype() in ("BF16", "F16", "F32", "F64")
                yield Stored(name, elements, elements * (int(bits[0]) if bits else 8) // 8, is_float)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path.name} is not a whole safetensors file ({first_line(error)})") from None
