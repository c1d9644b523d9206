"""Tries each thing that the package needs, and says what to do about those that fail."""

import importlib.metadata
import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from .. import __version__
from .._files import cache_folder
from ..errors import ToolchainError, first_line
from ..plan import Plan

if TYPE_CHECKING:
    import torch

_FLOORS = {"torch": (2, 10), "triton": (3, 6), "transformers": (5, 17), "cuda-bindings": (12, 9)}
_PINNED_BY_TORCH = ("triton", "cuda-bindings")  # the newest release of one would not fit an older torch
_GET_TORCH = "Install a CUDA build of torch with its dependencies, which bring the versions that fit it."


@dataclass(frozen=True)
class Finding:
    """The result of one check. `status` is "ok", "problem" or "skipped"."""

    check: str
    status: str
    detail: str
    advice: str | None = None


class _ProblemError(Exception):
    """What is wrong, and what to do."""


def _attempt(check: str, probe: Callable[[], str], advice: str) -> Finding:
    try:
        return Finding(check, "ok", probe())
    except _ProblemError as problem:
        return Finding(check, "problem", *problem.args)
    except ToolchainError as error:
        return Finding(check, "problem", error.problem, f"{error.remedy[0].upper()}{error.remedy[1:]}.")
    except Exception as error:  # whatever a broken installation raises is the finding
        return Finding(check, "problem", first_line(error), advice)


def examine() -> Iterator[Finding]:
    """Runs each check of the installation.

    torch is imported only inside the probes, so that a broken one is reported too.
    """
    yield Finding("specialized-decode", "ok", f"{__version__} on Python {platform.python_version()}")
    for name, floor in _FLOORS.items():
        upgrade = f"pip install --upgrade '{name}>={floor[0]}.{floor[1]}'"
        yield _attempt(
            name, partial(_version, name, floor), _GET_TORCH if name in _PINNED_BY_TORCH else upgrade
        )
    yield (gpu := _attempt("GPU", _gpu, "Reinstall torch."))
    yield _attempt("compile", lambda: _compile(gpu.status == "ok"), _GET_TORCH)
    for check, probe in (("CUDA kernels", _run_cuda), ("Triton kernels", _run_triton)):
        yield (
            _attempt(check, probe, _GET_TORCH)
            if gpu.status == "ok"
            else Finding(check, "skipped", "needs a GPU")
        )
    yield _attempt(
        "cache",
        _cache,
        "Set SPECIALIZED_DECODE_CACHE to a folder that can be written; until then each run compiles "
        "and plans anew.",
    )
    if path := os.environ.get("SPECIALIZED_DECODE_PLAN"):
        yield _attempt(
            "plan",
            lambda: _plan(path, gpu.status == "ok"),
            "Unset SPECIALIZED_DECODE_PLAN, or run `specialized-decode plan` again.",
        )


def _version(name: str, floor: tuple[int, int]) -> str:
    version = importlib.metadata.version(name)
    if tuple(int("".join(filter(str.isdecimal, part)) or 0) for part in version.split(".")[:2]) < floor:
        raise ValueError(f"{version} is too old")
    return version


def _device() -> "torch.device":
    import torch

    return torch.device("cuda", torch.cuda.current_device())


def _gpu() -> str:
    import torch

    if torch.version.cuda is None:
        raise _ProblemError(
            f"torch {torch.__version__} is built without CUDA", "Install a CUDA build of torch."
        )
    if not torch.cuda.is_available():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        advice = f"Check that `nvidia-smi` works and that the driver supports CUDA {torch.version.cuda}."
        advice = advice if hidden is None else f"CUDA_VISIBLE_DEVICES is {hidden!r}; unset it. {advice}"
        raise _ProblemError("torch finds none, so models run on the CPU references", advice)
    from .. import jit
    from ..jit import bindings

    gpu = jit.gpu_of(_device())
    if gpu.capability < (8, 0):
        raise _ProblemError(
            f"{gpu.name} is {gpu.arch}",
            "The kernels need sm_80 (Ampere) or later; here every model stays stock.",
        )
    features = "with PDL and clusters" if gpu.pdl else "without PDL and clusters"
    driver = "" if bindings.IMPORT_FAULT else f"; driver for CUDA {jit.driver_version()}"
    return f"{gpu.name}, {gpu.arch}, {gpu.sms} SMs, {features}{driver}"


def _compile(has_gpu: bool) -> str:
    from .. import jit
    from ..ops import toolchain

    arch = jit.gpu_of(_device()).arch if has_gpu else "sm_90"
    toolchain.check_nvrtc(arch)
    return f"NVRTC {jit.nvrtc_version()} builds for {arch}"


def _run_cuda() -> str:
    import torch

    from ..operands import Projection
    from ..ops import toolchain
    from ..ops.projection import project
    from ..tactics import Skinny

    toolchain.check_cuda(_device())
    weight = torch.arange(64 * 256, device="cuda").remainder(3).view(64, 256).bfloat16()
    (out,) = project(weight[:1], Projection((weight,), (None,)), Skinny(8, 4, 2))
    if not torch.equal(out, (weight[:1].float() @ weight.float().T).bfloat16()):
        raise _ProblemError(
            "a projection gives a wrong result", "Do not use the package on this machine; report this output."
        )
    return "a projection runs and is right"


def _run_triton() -> str:
    from ..ops import toolchain

    toolchain.check_triton(_device())
    return "a norm runs and is right"


def _cache() -> str:
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(b"?")
    cubins, plans = (list((folder / name).glob("[!.]*")) for name in ("cubins", "plans"))
    size = sum(path.stat().st_size for path in (*cubins, *plans))
    return f"{folder}: {len(cubins)} cubins and {len(plans)} measurements, {size / 1e6:.1f} MB"


def _plan(path: str, has_gpu: bool) -> str:
    plan = Plan.load(path)
    if has_gpu:
        from ..planner.step_planning import is_current
        from .loading import default_device

        is_current(plan, default_device(), strict=True)
    return f"{path}: {plan!r}"
