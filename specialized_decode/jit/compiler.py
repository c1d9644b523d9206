"""Compiles csrc with NVRTC, which needs neither a GPU nor a toolkit, and keeps the cubins on disk.

A cubin is keyed by its own source and includes, so an edit to one kernel leaves the others' cubins valid.
"""

import contextlib
import functools
import hashlib
import os
import re
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from .._files import read_cached, write_cached
from ..errors import KernelError, first_line
from . import nvrtc


class Struct(NamedTuple):
    """A type that a header of csrc defines."""

    header: str
    name: str


Constant = int | bool | torch.dtype | Struct

_C_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "float",
    torch.int32: "int",
    torch.int64: "long long",
}
_cubins: dict[str, bytes] = {}
_failures: dict[str, str] = {}  # failing can take as long as compiling
_KERNELS_A_HELPER = 4  # fewer are not worth its start


@dataclass(frozen=True)
class Kernel:
    """The file `stem`.cu of csrc, with its named constants. A dtype or a struct becomes a type alias."""

    stem: str
    threads: int
    shared_bytes: int
    params_bytes: int
    constants: tuple[tuple[str, Constant], ...]
    cluster: int = 1
    arch_specific: bool = False  # built for sm_90a, say, whose instructions later GPUs lack

    @property
    def entry(self) -> str:
        return f"sd_{self.stem}"

    @property
    def source(self) -> str:
        config, structs = [], []
        sizes = ("kThreads", self.threads), ("kSharedBytes", self.shared_bytes)
        for name, value in (*sizes, *self.constants):
            if isinstance(value, Struct):
                structs += [f"#include <{value.header}>", f"using {name} = {value.name};"]
            elif isinstance(value, torch.dtype):
                config.append(f"using {name} = {_C_TYPES[value]};")
            else:
                kind = "bool" if isinstance(value, bool) else "int"
                config.append(f"[[maybe_unused]] constexpr {kind} {name} = {value:d};")
        return "\n".join(
            [
                "struct bf16; struct f16;",
                "namespace config {",
                *config,
                "}",
                *structs,
                f"#include <{source_of(self.stem)}>",
                f'static_assert(sizeof(Params) == {self.params_bytes}, "the launcher lays Params out '
                'differently");',
            ]
        )


@functools.cache
def source_folder() -> Path:
    """Installed, csrc lies inside the package; in a checkout, beside it."""
    package = Path(__file__).resolve().parents[1]
    return package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"


@functools.cache
def source_of(stem: str) -> str:
    """A kernel's file, as an include names it."""
    return next(source_folder().glob(f"*/{stem}.cu")).relative_to(source_folder()).as_posix()


@functools.cache
def source_digest(*names: str) -> str:
    """A digest of these files of csrc, and of all that they include from it."""
    contents, waiting = {}, list(names)
    while waiting:
        if (name := waiting.pop()) not in contents and (path := source_folder() / name).is_file():
            contents[name] = path.read_text(encoding="utf-8")
            waiting += _includes(contents[name])
    return hashlib.sha256(repr(sorted(contents.items())).encode()).hexdigest()


def _includes(source: str) -> list[str]:
    return re.findall(r'^\s*#\s*include\s*[<"](.+?)[>"]', source, re.MULTILINE)


@functools.cache
def nvrtc_version() -> str:
    try:
        return nvrtc.version()
    except Exception as error:  # a broken installation may raise anything
        raise KernelError(f"NVRTC cannot be loaded ({first_line(error)})") from error


def _job(kernel: Kernel, arch: str) -> nvrtc.Job:
    return nvrtc.Job(kernel.source, f"{arch}a" if kernel.arch_specific else arch, [str(source_folder())])


def compile_with_log(kernel: Kernel, arch: str) -> tuple[bytes, str]:
    """The cubin, and the assembler's report of registers and spills."""
    try:
        return nvrtc.build(_job(kernel, arch))
    except (ImportError, RuntimeError) as error:
        cause = next(
            (line.strip() for line in str(error).splitlines() if "error:" in line), first_line(error)
        )
        raise KernelError(f"{kernel.stem}.cu does not compile for {arch}: {cause}\n{error}") from error


def _name(kernel: Kernel, arch: str) -> str:
    inputs = [kernel.source, arch, source_digest(*_includes(kernel.source)), nvrtc_version()]
    return f"cubins/{kernel.stem}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}"


def _recall(name: str) -> bytes | None:
    """An entry starts with its own checksum: the driver would run damaged code without complaint."""
    if (
        name not in _cubins
        and (entry := read_cached(name) or b"")[:32] == hashlib.sha256(entry[32:]).digest()
    ):
        _cubins[name] = entry[32:]
    return _cubins.get(name)


def _keep(name: str, cubin: bytes) -> bytes:
    _cubins[name] = cubin
    write_cached(name, hashlib.sha256(cubin).digest() + cubin)
    return cubin


def cubin_of(kernel: Kernel, arch: str) -> bytes:
    if cubin := _recall(name := _name(kernel, arch)):
        return cubin
    if name in _failures:
        raise KernelError(_failures[name])
    try:
        return _keep(name, compile_with_log(kernel, arch)[0])
    except KernelError as error:
        _failures[name] = str(error)
        raise


def compile_all(kernels: Iterable[Kernel], arch: str) -> None:
    """Fills the cache on every core. A kernel that fails here raises when it is loaded."""
    names = {kernel: _name(kernel, arch) for kernel in set(kernels)}
    missing = [kernel for kernel, name in names.items() if name not in _failures and not _recall(name)]
    waiting = deque(missing)
    workers = min(16, os.cpu_count() or 1, len(missing))
    helpers = min(workers - 1, len(missing) // _KERNELS_A_HELPER)

    def work(index: int) -> None:
        with (
            nvrtc.helper() if index < helpers else contextlib.nullcontext() as ask,
            contextlib.suppress(IndexError),
        ):
            while kernel := waiting.pop():
                with contextlib.suppress(KernelError):
                    if ask and (cubin := ask(_job(kernel, arch))):
                        _keep(names[kernel], cubin)
                    else:
                        cubin_of(kernel, arch)

    with ThreadPoolExecutor(max(1, workers)) as pool:
        try:
            list(pool.map(work, range(workers)))
        finally:
            waiting.clear()  # after Ctrl-C, nothing more is begun
