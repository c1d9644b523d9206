"""Whether this machine can build and run our kernels. It is tried once for each device and process.

A cache can hold the kernel that is tried and lack the next, so both compilers are run whatever is cached.
"""

import functools
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from .. import jit
from ..errors import first_line
from ..jit import bindings, compiler, nvrtc
from ..kernels import _triton, glue, probe
from ..operands import Norm

OLDEST = {"torch": (2, 10), "NVRTC": (12, 8), "triton": (3, 6)}

_GET_TORCH = "install torch 2.10 or later, built for CUDA 12.8 or later"
_GET_TRITON = "reinstall torch with its dependencies, which include the Triton that fits it"
_GET_COMPILER = "install gcc and the C library's headers (build-essential), or name a compiler in CC"
_C_TIMEOUT_S = 60
_MARK = 12345


class Fault(NamedTuple):
    """What keeps kernels from running, and what to do about it."""

    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.problem}; {self.remedy}"


def cuda_fault(device: torch.device) -> Fault | None:
    """What keeps our CUDA kernels from running on this GPU."""
    if fault := _torch_fault():  # an older one cannot even describe the GPU
        return fault
    if (gpu := jit.gpu_of(device)).capability < (8, 0):
        return Fault(
            f"{gpu.name} is {gpu.arch}, and the kernels need sm_80 or later", "use an Ampere or newer GPU"
        )
    return nvrtc_fault(gpu.arch) or _launched(_try_cuda, device)


def triton_fault(device: torch.device) -> Fault | None:
    """What keeps our Triton kernels from running on this GPU."""
    return _triton_build_fault() or _launched(_try_triton, device)


@functools.cache
def nvrtc_fault(arch: str) -> Fault | None:
    """What keeps NVRTC from compiling for this architecture. It needs no GPU."""
    if bindings.IMPORT_FAULT:
        major = (torch.version.cuda or "13").partition(".")[0]
        return Fault(bindings.IMPORT_FAULT, f"run pip install --force-reinstall 'cuda-bindings=={major}.*'")
    try:
        version = jit.nvrtc_version()
        if problem := _too_old("NVRTC", version):
            return Fault(problem, _GET_TORCH)
        if arch not in nvrtc.architectures():
            return Fault(f"NVRTC {version} does not know {arch}", "install a torch built for a newer CUDA")
        compiler.compile_with_log(probe.PROBE, arch)
    except RuntimeError as error:
        return Fault(
            first_line(error), "reinstall a CUDA build of torch with its dependencies, which include NVRTC"
        )
    return None


@functools.cache
def _torch_fault() -> Fault | None:
    problem = _too_old("torch", torch.__version__)
    return Fault(problem, _GET_TORCH) if problem else None


def _too_old(name: str, version: str) -> str | None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= OLDEST[name]:
        return None
    return f"{name} {version} is older than {'.'.join(map(str, OLDEST[name]))}"


@functools.cache
def _triton_build_fault() -> Fault | None:
    if problem := _triton.IMPORT_FAULT or _too_old("triton", _triton.triton.__version__):
        return Fault(problem, _GET_TRITON)
    return None if _triton.triton.knobs.build.impl else _c_fault()


def _c_fault() -> Fault | None:
    """Builds against Python's headers with the C compiler that Triton would build its launchers with."""
    if (program := os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))) is None:
        return Fault("Triton needs a C compiler, and finds none", _GET_COMPILER)
    scheme = sysconfig.get_default_scheme().replace(
        "posix_local", "posix_prefix"
    )  # Debian's own has no headers
    flags = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include', scheme)}"]
    try:
        with tempfile.TemporaryDirectory() as folder:
            (source := Path(folder, "probe.c")).write_text("#include <Python.h>\n")
            command = [program, str(source), *flags, "-o", str(source.with_suffix(".so"))]
            built = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=_C_TIMEOUT_S
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Fault(
            f"Triton needs a C compiler, and {program} cannot be run ({first_line(error)})", _GET_COMPILER
        )
    if built.returncode == 0:
        return None
    cause = next(
        (line for line in built.stderr.splitlines() if "error" in line), f"status {built.returncode}"
    )
    if "Python.h" in cause.partition("error")[2]:
        return Fault(
            "Triton needs Python's headers, and finds none", "install them (python3-dev or python3-devel)"
        )
    return Fault(f"Triton needs a C compiler, and {program} fails ({cause.strip()})", _GET_COMPILER)


_verdicts: dict[tuple[object, torch.device], Fault | None] = {}


def _launched(attempt: Callable[[torch.device], Fault | None], device: torch.device) -> Fault | None:
    """The verdict of `attempt`. Inside a capture or without memory there is none, and the next call tries."""
    if (attempt, device) not in _verdicts:
        if torch.cuda.is_current_stream_capturing():
            return None
        try:
            with torch.cuda.device(device):
                fault = attempt(torch.device("cuda", torch.cuda.current_device()))
        except torch.OutOfMemoryError:
            return None
        if fault and re.search("out.of.memory", fault.problem, re.IGNORECASE):
            return None
        _verdicts[attempt, device] = fault
    return _verdicts[attempt, device]


def _try_cuda(device: torch.device) -> Fault | None:
    remedy = (
        f"update the NVIDIA driver to one for CUDA {jit.nvrtc_version()}, or install a torch built for "
        "an older CUDA"
    )
    out = torch.empty(1, dtype=torch.int32, device=device)
    try:
        probe.write(out, _MARK)
        written = out.item()
    except RuntimeError as error:
        return Fault(f"the driver cannot run what NVRTC compiles ({first_line(error)})", remedy)
    return None if written == _MARK else Fault("a CUDA kernel gives a wrong result", remedy)


def _try_triton(device: torch.device) -> Fault | None:
    threes = torch.full((1, 64), 3, dtype=torch.bfloat16, device="cpu")
    x = threes.to(device)
    try:
        out = glue.rms_norm(x, Norm(x[0], 0)).cpu()
    except RuntimeError as error:
        if isinstance(error.__cause__, OSError):
            return Fault(
                first_line(error), "set TRITON_CACHE_DIR to a folder that can be written and run from"
            )
        return Fault(
            first_line(error),
            "install the newest torch for this GPU and driver, with the Triton that it brings",
        )
    return None if torch.equal(out, threes) else Fault("a Triton kernel gives a wrong result", _GET_TRITON)
