"""The tensors in a checkpoint's safetensors files."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import InputError, first_line

_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "I64": "int64",
    "I32": "int32",
    "I8": "int8",
    "U8": "uint8",
}


class Header(NamedTuple):
    size: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.size)}"


class Shards:
    """Open files, of which only the headers have been read."""

    def __init__(self, files: Sequence[Any], wanted: Callable[[str], object] = bool) -> None:
        self._files = {name: file for file in files for name in filter(wanted, file.keys())}
        self.headers = {name: _header(self.unread(name)) for name in self._files}

    def read(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name)

    def unread(self, name: str) -> Any:
        """What transformers takes in a tensor's place, and reads when its turn comes."""
        return self._files[name].get_slice(name)


@contextlib.contextmanager
def opened(paths: Sequence[Path], wanted: Callable[[str], object] = bool) -> Iterator[Shards]:
    """The files are read and not mapped: a mapping would hold each weight twice, and follow a later write."""
    with contextlib.ExitStack() as stack:
        files = []
        for path in paths:
            if not path.is_file():
                raise InputError(f"the shard {path.name} is missing")
            try:
                files.append(stack.enter_context(safe_open(path, framework="pt", backend="pread")))
            except (SafetensorError, OSError) as error:
                raise InputError(
                    f"{path.name} is not a whole safetensors file ({first_line(error)})"
                ) from None
        yield Shards(files, wanted)


def _header(unread: Any) -> Header:
    return Header(tuple(unread.get_shape()), _DTYPES.get(dtype := unread.get_dtype(), dtype.lower()))
