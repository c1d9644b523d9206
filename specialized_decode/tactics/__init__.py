"""The ways to run a projection. A tactic is one class here, with its kernel in csrc/gemm.

Plans load without torch, so a tactic describes its launch, and `kernels/projection.py` carries it out.
"""

from .base import MAX_SKINNY_TOKENS, MAX_TOKENS, Stock, Tactic, Tiled
from .mixed import Mixed, MixedWide
from .shape import Shape
from .skinny import Packed, Skinny
from .split_k import SplitK
from .stream import Stream
from .wide import Wide

__all__ = [
    "MAX_SKINNY_TOKENS",
    "MAX_TOKENS",
    "TACTICS",
    "Mixed",
    "MixedWide",
    "Packed",
    "Shape",
    "Skinny",
    "SplitK",
    "Stock",
    "Stream",
    "Tactic",
    "Tiled",
    "Wide",
]

# By the names that plans are stored with, in the order in which their candidates are timed.
TACTICS: dict[str, type[Tactic]] = {
    "stock": Stock,
    "skinny": Skinny,
    "split_k": SplitK,
    "stream": Stream,
    "wide": Wide,
    "packed": Packed,
    "mixed": Mixed,
    "mixed_wide": MixedWide,
}
