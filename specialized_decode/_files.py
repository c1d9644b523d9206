"""The cache folder, writes that leave either the old file or the new one, and CSV."""

import csv
import io
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from .errors import warn

_unwritable: set[Path] = set()


def cache_folder() -> Path:
    if chosen := os.environ.get("SPECIALIZED_DECODE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "specialized-decode"


def write_atomically(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
        path.write_bytes(content)
        return
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_cached(name: str) -> bytes | None:
    try:
        return (cache_folder() / name).read_bytes()
    except OSError:
        return None


def write_cached(name: str, content: bytes) -> None:
    """A cache that cannot be written costs time, not the result: warn once and go on."""
    folder = cache_folder()
    try:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, content)
    except OSError as error:
        if folder not in _unwritable:
            _unwritable.add(folder)
            warn(
                f"cannot write to the cache folder {folder} ({error.strerror}), so each run compiles and plans anew; "
                "set SPECIALIZED_DECODE_CACHE to another folder"
            )


def to_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def cell(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    writer = csv.writer(text := io.StringIO())
    writer.writerows([*map(list, rows[:1]), *([*map(cell, row.values())] for row in rows)])
    return text.getvalue()
