"""Helpers for describing a kernel and its parameters."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from ..jit import Kernel
from ..jit.compiler import Constant


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def is_aligned(tensor: Tensor, width: int) -> bool:
    """Whether the last axis can be moved `width` elements at a time."""
    strides = [stride for stride, size in zip(tensor.stride()[:-1], tensor.shape, strict=False) if size > 1]
    return (
        tensor.data_ptr() % (width * tensor.element_size()) == 0
        and (tensor.stride(-1) == 1 or tensor.shape[-1] == 1)
        and all(stride % width == 0 for stride in strides)
    )


def describe(
    stem: str,
    params: type[ctypes.Structure],
    *,
    threads: int,
    shared_bytes: int = 0,
    cluster: int = 1,
    arch_specific: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    **constants: Constant,
) -> Kernel:
    """`dtype` is that of the activations."""
    constants |= {"Element": dtype, "kFp16": dtype == torch.float16}
    return Kernel(
        stem, threads, shared_bytes, ctypes.sizeof(params), tuple(constants.items()), cluster, arch_specific
    )
