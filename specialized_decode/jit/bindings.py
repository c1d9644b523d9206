"""The CUDA driver's API, from cuda-bindings 12 or 13. Without that package, each use raises `KernelError`."""

from typing import Any

from ..errors import KernelError, first_line

__all__ = ["IMPORT_FAULT", "driver"]


class _Absent:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise KernelError(IMPORT_FAULT)


IMPORT_FAULT: str | None = None
try:
    from cuda.bindings import driver
except Exception as error:  # a broken installation may raise anything
    IMPORT_FAULT = f"cuda-bindings cannot be imported ({first_line(error)})"
    driver = _Absent()
