"""How much more memory a GPU can give."""

import contextlib
from pathlib import Path

import torch

from .driver import gpu_of

_MEMINFO = Path("/proc/meminfo")


def free_bytes(device: torch.device) -> int:
    """The free memory, without what torch has reserved.

    On unified memory the driver counts the page cache as used, though Linux gives it up on demand. Reading a
    checkpoint fills that cache.
    """
    free = torch.cuda.mem_get_info(device)[0]
    if gpu_of(device).unified_memory:
        with contextlib.suppress(OSError, KeyError):
            sizes = dict(line.split()[:2] for line in _MEMINFO.read_text().splitlines())
            return max(free, int(sizes["MemAvailable:"]) * 1024)
    return free


def allocatable_bytes(device: torch.device) -> int:
    """For new tensors: the free memory, and what torch has reserved but does not use."""
    return free_bytes(device) + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
