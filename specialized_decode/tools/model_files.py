"""Finds and reads the files of MODEL, in its folder or on the hub."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from .. import limits
from ..errors import Error, InputError, first_line
from .presets import PRESETS


def is_preset(name: str) -> bool:
    return name.lower() in PRESETS and not Path(name).exists()


def is_shapes_only(name: str) -> bool:
    return is_preset(name) or Path(name).is_file()


@contextlib.contextmanager
def library_errors(what: str) -> Iterator[None]:
    """Turns a library's failure to load a model into an error of ours.

    transformers, the hub client and safetensors each have errors of their own for a bad name or file.
    """
    try:
        yield
    except (Error, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"cannot load {what}: {first_line(error)}") from error


def read_json(path: Path, limit: limits.Limit) -> Any:
    if not path.is_file():
        raise InputError(
            f"{path.parent} has no {path.name}" if not path.exists() else f"{path} is not a regular file"
        )
    try:
        limit.check(path.stat().st_size, str(path))
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    try:
        return json.loads(content)  # takes a byte-order mark and UTF-16, as transformers does not
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not whole JSON: {error}" if content.strip() else f"{path} is empty"
        ) from None


def find_file(name: str, file: str) -> Path | None:
    """One of a model's files, from its folder or the hub; None if it has no such file."""
    path = Path(name)
    if is_preset(name) or (path.is_file() and path.name != "config.json"):
        return None
    if path.exists():
        path = (path if path.is_dir() else path.parent) / file
        return path if path.exists() else None
    with library_errors(f"the {file} of {name}"):
        found = transformers.utils.cached_file(
            name,
            file,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
    return None if found is None else Path(found)
