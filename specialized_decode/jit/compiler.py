"""Compiles csrc with NVRTC, which needs neither a GPU nor a toolkit, and keeps the cubins on disk by content."""

import contextlib
import functools
import hashlib
import io
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions

from .._files import read_cached, write_cached
from ..errors import KernelError, first_line, warn
from . import cutlass

Constant = int | bool | torch.dtype

_C_TYPES = {torch.bfloat16: "bf16", torch.float32: "float", torch.int32: "int", torch.int64: "long long"}
_failures: dict[str, str] = {}  # failing can take as long as compiling


@dataclass(frozen=True)
class Kernel:
    """csrc/`stem`.cu with its named constants. A dtype becomes a type alias."""

    stem: str
    threads: int
    shared_bytes: int
    params_bytes: int
    constants: tuple[tuple[str, Constant], ...]
    cluster: int = 1
    cutlass: bool = False  # it includes CUTLASS, and is built for one architecture alone

    @property
    def entry(self) -> str:
        return f"sd_{self.stem}"

    @property
    def source(self) -> str:
        def declare(name: str, value: Constant) -> str:
            if isinstance(value, torch.dtype):
                return f"using {name} = {_C_TYPES[value]};"
            return f"[[maybe_unused]] constexpr {'bool' if isinstance(value, bool) else 'int'} {name} = {value:d};"

        constants = (("kThreads", self.threads), ("kSharedBytes", self.shared_bytes), *self.constants)
        return "\n".join(
            [
                "struct bf16;",
                "namespace config {",
                *(declare(name, value) for name, value in constants),
                "}",
                f"#include <{self.stem}.cu>",
                f'static_assert(sizeof(Params) == {self.params_bytes}, "the launcher lays Params out differently");',
            ]
        )


@functools.cache
def source_folder() -> Path:
    """Installed, csrc lies inside the package; in a checkout, beside it."""
    package = Path(__file__).resolve().parents[1]
    return package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(source_folder().glob("*.cu*")):
        digest.update(path.name.encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def nvrtc_version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise KernelError(f"NVRTC cannot be loaded ({first_line(error)}); it comes with a CUDA build of torch") from error
    return f"{major}.{minor}"


def compile_with_log(kernel: Kernel, arch: str) -> tuple[bytes, str]:
    """The cubin, and the assembler's report of registers and spills."""
    return _compile(f"{kernel.stem}.cu", kernel.source, arch, kernel.cutlass)


@functools.cache
def cutlass_fault() -> str | None:
    """Why kernels that need CUTLASS cannot be built here, if they cannot."""
    if cutlass.version() is None:
        return "it needs the cutlass extra"
    try:
        _compile("CUTLASS", "#include <wgmma.cuh>", "sm_90", with_cutlass=True)
    except KernelError as error:
        warn(f"the wide tactic is left out: {first_line(error)}")
        return first_line(error)
    return None


def _compile(name: str, source: str, arch: str, with_cutlass: bool) -> tuple[bytes, str]:
    options = ProgramOptions(
        arch=f"{arch}a" if with_cutlass else arch,
        std="c++17",
        include_path=[str(source_folder()), *(cutlass.include_folders() if with_cutlass else ())],
        device_as_default_execution_space=True,
        ptxas_options=["-v"],
        no_cache=True,  # a hit in NVRTC's own cache would leave the log empty
    )
    log = io.StringIO()
    try:
        cubin = bytes(Program(source, "c++", options).compile("cubin", logs=log).code)
    except Exception as error:  # cuda.core does not export its error classes
        cause = next((line.strip() for line in str(error).splitlines() if "error:" in line), first_line(error))
        raise KernelError(f"{name} does not compile for {arch}: {cause}\n{error}") from error
    return cubin, log.getvalue()


@functools.cache
def cubin_of(kernel: Kernel, arch: str) -> bytes:
    inputs = [kernel.source, arch, source_digest(), nvrtc_version(), cutlass.version() if kernel.cutlass else None]
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    name = f"cubins/{kernel.stem}-{key[:32]}"
    # An entry starts with its own checksum: the driver would run damaged code without complaint.
    entry = read_cached(name) or b""
    if entry[:32] == hashlib.sha256(entry[32:]).digest():
        return entry[32:]
    if name in _failures:
        raise KernelError(_failures[name])
    try:
        cubin, _ = compile_with_log(kernel, arch)
    except KernelError as error:
        _failures[name] = str(error)
        raise
    write_cached(name, hashlib.sha256(cubin).digest() + cubin)
    return cubin


def compile_all(kernels: Iterable[Kernel], arch: str) -> None:
    """Fills the cache on every core. A kernel that fails here raises when it is loaded."""

    def attempt(kernel: Kernel) -> None:
        with contextlib.suppress(KernelError):
            cubin_of(kernel, arch)

    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        list(pool.map(attempt, set(kernels)))
