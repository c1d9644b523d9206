"""The cache folder, bounded reads, writes that leave either the old file or the new one, and CSV."""

import contextlib
import csv
import io
import os
import stat
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from .errors import warn

_CHUNK_BYTES = 2**20
_unwritable: set[Path] = set()


def cache_folder() -> Path:
    if chosen := os.environ.get("SPECIALIZED_DECODE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "specialized-decode"


def read_at_most(stream: BinaryIO, most: int) -> bytes | None:
    """The rest of the stream, or None if that is more than `most` bytes. A pipe may never end."""
    content = io.BytesIO()
    while chunk := stream.read(_CHUNK_BYTES):
        if content.tell() + len(chunk) > most:
            return None
        content.write(chunk)
    return content.getvalue()


def _take_permissions(descriptor: int, old: os.stat_result) -> None:
    """Gives an open file the owner, group and mode of the one that it will replace, as far as we may."""
    mode = stat.S_IMODE(old.st_mode)
    try:
        os.fchown(descriptor, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
    except OSError:  # the old group's rights must not pass to another
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with contextlib.suppress(PermissionError):  # a file system without modes
        os.fchmod(descriptor, mode)


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces a file whole or not at all. It keeps its permissions, and its draft never has more."""
    if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
        path.write_bytes(content)
        return
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    old = path.stat() if path.exists() else None
    mode = 0o666 if old is None else old.st_mode & stat.S_IRWXU
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old is not None:
                _take_permissions(file.fileno(), old)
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
                f"cannot write to the cache folder {folder} ({error.strerror}), so each run compiles "
                "and plans anew; "
                "set SPECIALIZED_DECODE_CACHE to another folder"
            )


def to_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def cell(value: object) -> object:
        return (
            f"'{value}"
            if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
            else value
        )

    writer = csv.writer(text := io.StringIO())
    writer.writerows([*map(list, rows[:1]), *([*map(cell, row.values())] for row in rows)])
    return text.getvalue()
