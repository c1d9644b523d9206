"""Whether this machine can build and run our kernels. It is tried once for each device and process.

A cache can hold the kernel that is tried and lack the next, so both compilers are run whatever is cached.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from .. import jit
from ..errors import ToolchainError, first_line
from ..jit import bindings, compiler, nvrtc
from ..kernels import _triton, glue, probe
from ..operands import Norm

OLDEST = {"torch": (2, 10), "NVRTC": (12, 8), "triton": (3, 6)}

_GET_TORCH = "install torch 2.10 or later, built for CUDA 12.8 or later"
_GET_TRITON = "reinstall torch with its dependencies, which include the Triton that fits it"
_GET_COMPILER = "install gcc and the C library's headers (build-essential), or name a compiler in CC"
_C_TIMEOUT_S = 60
_MARK = 12345


# By a check and its arguments: the problem and the remedy, or None where it passed.
_verdicts: dict[tuple[object, ...], tuple[str, str] | None] = {}


def _once(check: Callable[..., None], *args: object) -> None:
    """Runs a check the first time, and repeats its verdict after that."""
    if (key := (check, *args)) not in _verdicts:
        try:
            check(*args)
            _verdicts[key] = None
        except ToolchainError as error:
            _verdicts[key] = error.problem, error.remedy
    if verdict := _verdicts[key]:
        raise ToolchainError(*verdict)


def check_cuda(device: torch.device) -> None:
    """Checks that our CUDA kernels run on this GPU."""
    _once(_check_torch)  # an older one cannot even describe the GPU
    if (gpu := jit.gpu_of(device)).capability < (8, 0):
        raise ToolchainError(
            f"{gpu.name} is {gpu.arch}, and the kernels need sm_80 or later", "use an Ampere or newer GPU"
        )
    check_nvrtc(gpu.arch)
    _check_launch(_try_cuda, device)


def check_triton(device: torch.device) -> None:
    """Checks that our Triton kernels run on this GPU."""
    _once(_check_triton_build)
    _check_launch(_try_triton, device)


@contextlib.contextmanager
def trying_meanwhile(device: torch.device) -> Iterator[None]:
    """Does the slow parts of the checks in other threads while the block runs; the checks find them done.

    Each part takes some tenths of a second outside Python, as does loading torch's kernels. cuBLAS is loaded
    by this thread, since torch would keep a workspace for another.
    """
    if device.type != "cuda" or _verdicts or torch.cuda.is_current_stream_capturing():
        yield
        return
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: check_nvrtc(jit.gpu_of(device).arch))
        pool.submit(_once, _check_triton_build)
        pool.submit(lambda: _triton.triton.runtime.cache.triton_key())  # it hashes the whole compiler, once
        pool.submit(lambda: _triton.triton.runtime.driver.active)  # it builds or loads a module in C
        pool.submit(_load_torch_kernels, device)
        yield
        with contextlib.suppress(RuntimeError):
            x = torch.empty(64, 64, dtype=torch.bfloat16, device=device)
            x @ x.T


def _load_torch_kernels(device: torch.device) -> None:
    """Those with which transformers counts positions, and a first prompt gets its slot, pages and token."""
    ids = torch.zeros(2, dtype=torch.int64, device=device)
    (ids.cumsum(-1) - 1).masked_fill(ids == 0, 0)
    table = ids.int()
    table[ids] = table[ids]
    torch._foreach_zero_([logits := ids.bfloat16()])
    torch.cat([logits, logits]).argmax(-1)


def check_nvrtc(arch: str) -> None:
    """Checks that NVRTC compiles for this architecture. It needs no GPU."""
    _once(_try_nvrtc, arch)


def _try_nvrtc(arch: str) -> None:
    if bindings.IMPORT_FAULT:
        major = (torch.version.cuda or "13").partition(".")[0]
        raise ToolchainError(
            bindings.IMPORT_FAULT, f"run pip install --force-reinstall 'cuda-bindings=={major}.*'"
        )
    try:
        _check_version("NVRTC", version := jit.nvrtc_version(), _GET_TORCH)
        if arch not in nvrtc.architectures():
            raise ToolchainError(
                f"NVRTC {version} does not know {arch}", "install a torch built for a newer CUDA"
            )
        compiler.compile_with_log(probe.PROBE, arch)
    except ToolchainError:
        raise
    except RuntimeError as error:
        raise ToolchainError(
            first_line(error), "reinstall a CUDA build of torch with its dependencies, which include NVRTC"
        ) from error


def _check_torch() -> None:
    _check_version("torch", torch.__version__, _GET_TORCH)


def _check_version(name: str, version: str, remedy: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST[name]:
        raise ToolchainError(f"{name} {version} is older than {'.'.join(map(str, OLDEST[name]))}", remedy)


def _check_triton_build() -> None:
    if _triton.IMPORT_FAULT:
        raise ToolchainError(_triton.IMPORT_FAULT, _GET_TRITON)
    _check_version("triton", _triton.triton.__version__, _GET_TRITON)
    if not _triton.triton.knobs.build.impl:
        _check_c_compiler()


def _check_c_compiler() -> None:
    """Builds against Python's headers with the C compiler that Triton would build its launchers with."""
    if (program := os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))) is None:
        raise ToolchainError("Triton needs a C compiler, and finds none", _GET_COMPILER)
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
        raise ToolchainError(
            f"Triton needs a C compiler, and {program} cannot be run ({first_line(error)})", _GET_COMPILER
        ) from error
    if built.returncode == 0:
        return
    cause = next(
        (line for line in built.stderr.splitlines() if "error" in line), f"status {built.returncode}"
    )
    if "Python.h" in cause.partition("error")[2]:
        raise ToolchainError(
            "Triton needs Python's headers, and finds none", "install them (python3-dev or python3-devel)"
        )
    raise ToolchainError(f"Triton needs a C compiler, and {program} fails ({cause.strip()})", _GET_COMPILER)


def _check_launch(attempt: Callable[[torch.device], None], device: torch.device) -> None:
    """As `_once`, for a launch.

    Inside a capture or without memory there is no verdict, and the next call tries.
    """
    if (attempt, device) not in _verdicts:
        if torch.cuda.is_current_stream_capturing():
            return
        try:
            with torch.cuda.device(device):
                attempt(torch.device("cuda", torch.cuda.current_device()))
            _verdicts[attempt, device] = None
        except torch.OutOfMemoryError:
            return
        except ToolchainError as error:
            if re.search("out.of.memory", error.problem, re.IGNORECASE):
                return
            _verdicts[attempt, device] = error.problem, error.remedy
    if verdict := _verdicts[attempt, device]:
        raise ToolchainError(*verdict)


def _try_cuda(device: torch.device) -> None:
    remedy = (
        f"update the NVIDIA driver to one for CUDA {jit.nvrtc_version()}, or install a torch built for "
        "an older CUDA"
    )
    out = torch.empty(1, dtype=torch.int32, device=device)
    try:
        probe.write(out, _MARK)
        written = out.item()
    except RuntimeError as error:
        raise ToolchainError(
            f"the driver cannot run what NVRTC compiles ({first_line(error)})", remedy
        ) from error
    if written != _MARK:
        raise ToolchainError("a CUDA kernel gives a wrong result", remedy)


def _try_triton(device: torch.device) -> None:
    threes = torch.full((1, 64), 3, dtype=torch.bfloat16, device="cpu")
    x = threes.to(device)
    try:
        out = glue.rms_norm(x, Norm(x[0], 0)).cpu()
    except RuntimeError as error:
        if isinstance(error.__cause__, OSError):
            raise ToolchainError(
                first_line(error), "set TRITON_CACHE_DIR to a folder that can be written and run from"
            ) from error
        raise ToolchainError(
            first_line(error),
            "install the newest torch for this GPU and driver, with the Triton that it brings",
        ) from error
    if not torch.equal(out, threes):
        raise ToolchainError("a Triton kernel gives a wrong result", _GET_TRITON)
