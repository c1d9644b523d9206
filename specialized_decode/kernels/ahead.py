"""Launches Triton kernels.

Left to itself, Triton compiles them one after another, each at its first launch. Its `AsyncCompileMode` does
not do: it leaves the launchers to the first launch, and a failed compile stays in the kernel's cache.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ..errors import KernelError, first_line


class _Diverted(threading.local):
    to: Callable[..., None] | None = None


_diverted = _Diverted()


def launch(function: Any, grid: tuple[int, ...], *args: Any, **options: int) -> None:
    if _diverted.to is not None:
        _diverted.to(function, args, options)
        return
    try:
        function[grid](*args, **options)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's own errors, its compilers' and the file system's
        raise KernelError(f"Triton cannot run a kernel: {first_line(error)}") from error


@contextlib.contextmanager
def compiling(device: torch.device) -> Iterator[None]:
    """What this thread launches inside is not run, but compiled side by side.

    A failure is left to the real launch.
    """
    seen = set()

    def build(function: Any, args: tuple[Any, ...], options: dict[str, int]) -> None:
        with torch.cuda.device(device):
            function.warmup(*args, grid=(1, 1, 1), **options)[
                1, 1, 1
            ]  # the subscript builds its launcher, with a C compiler

    def submit(function: Any, args: tuple[Any, ...], options: dict[str, int]) -> None:
        if (
            key := (function, *(each.dtype if isinstance(each, Tensor) else each for each in args))
        ) not in seen:
            seen.add(key)
            pool.submit(build, function, args, options)

    with ThreadPoolExecutor(16) as pool:
        _diverted.to = submit
        try:
            yield
        finally:
            _diverted.to = None
