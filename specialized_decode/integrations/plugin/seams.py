"""Wraps an engine's functions: all of them or none, and only where each still takes the arguments that we know."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from ...errors import UnsupportedError

Function = Callable[..., Any]
_MARK = "_specialized_decode"


class Seam(NamedTuple):
    owner: str  # module, or module:Class
    name: str
    parameters: str  # all of them, in order; or the first ones and "..."
    wrap: Callable[[Function], Function]


def find(seams: Iterable[Seam]) -> Callable[[], None]:
    """Gives what wraps them. Raises `UnsupportedError` if one has moved."""
    found = [(_owner_of(seam), seam) for seam in seams]
    return partial(_wrap, found)


def _owner_of(seam: Seam) -> Any:
    try:
        owner = pkgutil.resolve_name(seam.owner)
        function = getattr(owner, seam.name)
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(f"{seam.owner}.{seam.name} has moved ({error})") from None
    known, taken = seam.parameters.split(), list(inspect.signature(function).parameters)
    if not hasattr(function, _MARK) and (taken[: len(known) - 1] != known[:-1] if "..." in known else taken != known):
        raise UnsupportedError(f"{seam.owner}.{seam.name} now takes ({', '.join(taken)})")
    return owner


def _wrap(found: list[tuple[Any, Seam]]) -> None:
    for owner, seam in found:
        if not hasattr(function := getattr(owner, seam.name), _MARK):  # a draft model loads into the same process
            setattr(wrapped := seam.wrap(function), _MARK, True)
            setattr(owner, seam.name, wrapped)
