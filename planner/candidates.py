"""The tactics worth timing for a shape."""

from ..jit import Gpu
from ..tactics import TACTICS, Shape, Tactic


def candidates(shape: Shape, tokens: int, gpu: Gpu) -> list[Tactic]:
    """The candidates of every kind of tactic. Stock comes first."""
    found = (tactic for kind in TACTICS.values() for tactic in kind.candidates(shape, tokens, gpu))
    return list(dict.fromkeys(found))
