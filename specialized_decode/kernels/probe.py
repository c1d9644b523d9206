"""Launches csrc/common/probe.cu."""

import ctypes

from torch import Tensor

from ..jit.driver import launch
from ._launching import address, describe, fields


class _Params(ctypes.Structure):
    _fields_ = (*fields(ctypes.c_void_p, "out"), *fields(ctypes.c_int, "value"))


PROBE = describe("probe", _Params, threads=1)


def write(out: Tensor, value: int) -> None:
    """Sets the first element of the int32 `out`."""
    launch(PROBE, _Params(address(out), value), (1,), out.device, overlap=False)
