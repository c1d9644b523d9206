"""How the stages of our own chain share an SM's shared memory.

With PDL two stages are resident: one runs while the next loads its weights. Each must have one block on every
SM, or the SMs that got two hold the stage up. With equal halves that does not last: two blocks that once
share an SM end together, and are replaced by two of the next stage. So large and small stages alternate. Two
large blocks do not fit an SM, and nor do three small ones.

A block that takes most of the registers has no neighbour. The mixer after it starts late, and each SM that
comes free would take two of its small blocks. So such a mixer is large, or has two blocks for every SM.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..jit import Gpu

_KIB = 1024
_SPARE = 6 * _KIB  # for the driver's 1 KiB a block, and for a small kernel between the two


def least(gpu: "Gpu", *, large: bool) -> int:
    """What a block is padded to."""
    if not gpu.pdl:
        return 0
    return gpu.shared_per_sm // 2 + 2 * _KIB if large else gpu.shared_per_sm // 3 + 2 * _KIB


def room(gpu: "Gpu", *, large: bool) -> int:
    """What a block may take, whatever its neighbour takes of its own room."""
    if not gpu.pdl:
        return min(gpu.shared_per_block, 112 * _KIB)
    return least(gpu, large=True) if large else gpu.shared_per_sm - _SPARE - least(gpu, large=True)


def most(gpu: "Gpu") -> int:
    """What a large block may take beside a small one that takes the least."""
    return gpu.shared_per_sm - _SPARE - least(gpu, large=False) if gpu.pdl else room(gpu, large=True)
