"""What the kernels over `operands.PrefillMetadata` share.

From its tables, what scales an address comes back as 64 bits.
"""

from ._triton import tl, triton


@triton.jit
def chunk_of(chunks: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A chunk's segment, and its offset in it."""
    return tl.load(chunks + 2 * index), tl.load(chunks + 2 * index + 1)


@triton.jit
def segment_of(segments: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Start, length, position, read slot, write slot and first chunk."""
    row = segments + 6 * index
    return (
        tl.load(row).to(tl.int64),
        tl.load(row + 1),
        tl.load(row + 2),
        tl.load(row + 3).to(tl.int64),
        tl.load(row + 4).to(tl.int64),
        tl.load(row + 5).to(tl.int64),
    )
