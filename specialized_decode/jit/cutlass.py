"""Finds the headers of the `cutlass` extra. The package itself is never imported."""

import functools
from importlib import metadata
from pathlib import Path

from ..errors import KernelError

_ADVICE = "install the cutlass extra"


@functools.cache
def version() -> str | None:
    try:
        return metadata.version("nvidia-cutlass")
    except metadata.PackageNotFoundError:
        return None


@functools.cache
def include_folders() -> tuple[str, ...]:
    if version() is None:
        raise KernelError(f"CUTLASS is missing; {_ADVICE}")
    from cuda import pathfinder

    found = [str(metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source/include"))]
    for name in ("cudart", "cccl"):
        if (folder := pathfinder.find_nvidia_header_directory(name)) is None:
            raise KernelError(f"CUTLASS needs the headers of {name}; {_ADVICE}")
        found.append(folder)
    return (*found, str(Path(found[-1]).parent))  # it includes both <cuda/std/...> and <cccl/cuda/std/...>
