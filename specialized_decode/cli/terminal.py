"""Guards the standard streams: what is written stays text, and a write that fails ends the command."""

import contextlib
import io
import logging
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from ..errors import printable

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class OutputError(Exception):
    """Standard output cannot be written. It is no `OSError`, which click and rich would end in silence."""


class Output(io.TextIOBase):
    """Stands in for standard output. Each write is flushed, so that a failure shows where it happens."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def fileno(self) -> int:
        return super().fileno() if self._stream is None else self._stream.fileno()

    def write(self, text: str) -> int:
        self.write_styled("\r\n".join(printable(part, keep="\n\t") for part in text.split("\r\n")))
        return len(text)

    def write_styled(self, text: str) -> None:
        """Writes text whose escape codes are our own."""
        if self._stream is None:
            raise OutputError("it is closed")
        encoding = self._stream.encoding
        try:
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()
        except OSError as error:
            _discard(self._stream)
            raise OutputError(error.strerror) from None


def _discard(stream: TextIO) -> None:
    """Empties a broken stream's buffer into nothing, or Python would fail on it again at exit."""
    with open(os.devnull, "wb") as nothing:
        os.dup2(nothing.fileno(), stream.fileno())


class _Record(logging.LogRecord):
    """A log record whose message is text. Libraries quote a config's fields in their warnings."""

    def getMessage(self) -> str:
        return printable(_COLOURS.sub("", super().getMessage()), keep="\n\t")


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Puts standard output and the log under guard for one command."""
    factory = logging.getLogRecordFactory()
    output: Any = Output(sys.stdout)
    logging.setLogRecordFactory(_Record)
    try:
        with contextlib.redirect_stdout(output):
            yield
    finally:
        logging.setLogRecordFactory(factory)


def say(*lines: str, end: str = "\n") -> None:
    """Writes each argument to standard error as one line, whatever it holds."""
    if sys.stderr is None:
        return
    try:
        print("\n".join(printable(line, keep="\t") for line in lines), end=end, file=sys.stderr, flush=True)
    except OSError:  # the results can still be written
        _discard(sys.stderr)
