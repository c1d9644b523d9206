"""Datasheet peaks: memory bandwidth, and dense BF16 tensor FLOPs with FP32 sums."""

import numbers
import re
from dataclasses import dataclass

from .. import limits
from ..errors import InputError
from .fields import shown


@dataclass(frozen=True)
class Gpu:
    name: str
    gbps: float
    tflops: float


# Each GPU, and the names that the driver gives it.
_TABLE = {
    Gpu("a100-40gb", 1555, 312): ("A100-SXM4-40GB", "A100-PCIE-40GB"),
    Gpu("a100-80gb-pcie", 1935, 312): (),
    Gpu("a100-80gb-sxm", 2039, 312): ("A100-SXM4-80GB",),
    Gpu("h100-pcie", 2000, 756): (),
    Gpu("h100-sxm", 3350, 989): ("H100", "H100 80GB HBM3"),
    Gpu("h200-sxm", 4800, 989): ("H200",),
    Gpu("l4", 300, 121): (),
    Gpu("l40s", 864, 362): (),
    Gpu("rtx-4090", 1008, 165): (),
}
NAMES = tuple(gpu.name for gpu in _TABLE)


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|[\W_]", "", name.lower())


def checked_amount(value: object, what: str) -> float:
    most = limits.FIGURE.most
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not value <= most or value <= 1e-9:
        raise InputError(f"{what} must be a number above 0, up to the limit of {most:,}, not {shown(value)}")
    return float(value)


def find_gpu(gpu: object) -> Gpu | None:
    """Finds a GPU by name, or from (GB/s, TFLOP/s).

    A name must match whole: an H100 NVL is not an H100 SXM.
    """
    if gpu is None:
        return None
    if isinstance(gpu, str):
        return next(
            (known for known, names in _TABLE.items() if _key(gpu) in map(_key, (known.name, *names))), None
        )
    if not isinstance(gpu, tuple | list) or len(gpu) != 2:
        raise InputError(f"gpu must be a name, or its peak GB/s and TFLOP/s, not {gpu!r:.40}")
    return Gpu(
        "custom", checked_amount(gpu[0], "the GPU's GB/s"), checked_amount(gpu[1], "the GPU's TFLOP/s")
    )
