"""Triton, which comes with a CUDA build of torch.

Without it our Triton kernels can be defined, but not run.
"""

from typing import Any

from ..errors import KernelError, first_line

__all__ = ["IMPORT_FAULT", "tl", "triton"]


class _Absent:
    """Stands for the decorator, for the kernels that it gives, and for the types that annotate them."""

    __version__ = "none"

    def __getattr__(self, name: str) -> "_Absent":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Absent":
        return self

    def __getitem__(self, grid: object) -> Any:
        raise KernelError(IMPORT_FAULT)


IMPORT_FAULT: str | None = None
try:
    import triton
    import triton.language as tl
except Exception as error:  # a broken installation may raise anything
    IMPORT_FAULT = f"Triton cannot be imported ({first_line(error)})"
    triton = tl = _Absent()
