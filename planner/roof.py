"""The memory roof: the fastest that this GPU reads 4 GiB once, or half of its free memory if that is less."""

import torch

from .. import jit
from ..kernels._triton import tl, triton
from .timing import Stopwatch


@triton.jit
def _read(data: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    block = tl.program_id(0).to(tl.int64)
    total = tl.sum(tl.load(data + block * BLOCK + tl.arange(0, BLOCK), eviction_policy="evict_first"))
    tl.store(sums, total, total == 1)  # almost never


def roof_gb_per_s(device: torch.device) -> float:
    stopwatch, generator = Stopwatch(device), torch.Generator(device).manual_seed(0)
    words = min(2**30, max(1, jit.free_bytes(device) // 2**29) * 2**26)
    data = torch.randint(2**31 - 1, (words,), generator=generator, dtype=torch.int32, device=device)
    sums, times = data.new_zeros(1), []
    for block, warps in ((4096, 4), (8192, 8)):

        def read(block: int = block, warps: int = warps) -> None:
            _read[(len(data) // block,)](data, sums, block, num_warps=warps)

        read()
        times.append(stopwatch.time(read).us)
    return data.nbytes / min(times) / 1e3
