"""Wraps an engine's functions: all of them or none, and only where each still takes the arguments that we
know.
"""

import contextlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from ...errors import UnsupportedError
from ...models.proof.source import identity_of, package_of

Function = Callable[..., Any]
_MARK = "_specialized_decode"  # on a wrapper of ours: the function that it wraps


class PatchPoint(NamedTuple):
    owner: str  # module, or module:Class
    name: str
    parameters: str  # all of them, in order; or the first ones and "..."
    wrap: Callable[[Function], Function]


def find(patch_points: Iterable[PatchPoint]) -> Callable[[], None]:
    """Finds the patch points, and gives what wraps them. Raises `UnsupportedError` if one has moved."""
    found = [(_owner_of(patch_point), patch_point) for patch_point in patch_points]
    return partial(_wrap, found)


def stock_of(function: Any) -> Any:
    """What a wrapper of ours wraps, or else the function itself. `functools.wraps` copies the mark."""
    is_ours = hasattr(function, _MARK) and identity_of(function, package_of(__name__))
    return getattr(function, _MARK) if is_ours else function


@contextlib.contextmanager
def replacing(owner: Any, name: str, function: Function) -> Iterator[None]:
    """Inside, an object or a class has this function in the place of its own or its inherited one."""
    own = vars(owner).get(name)
    setattr(owner, name, function)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


def _owner_of(patch_point: PatchPoint) -> Any:
    try:
        owner = pkgutil.resolve_name(patch_point.owner)
        function = getattr(owner, patch_point.name)
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(f"{patch_point.owner}.{patch_point.name} has moved ({error})") from None
    known, taken = patch_point.parameters.split(), list(inspect.signature(function).parameters)
    if not hasattr(function, _MARK) and (
        taken[: len(known) - 1] != known[:-1] if "..." in known else taken != known
    ):
        raise UnsupportedError(f"{patch_point.owner}.{patch_point.name} now takes ({', '.join(taken)})")
    return owner


def _wrap(found: list[tuple[Any, PatchPoint]]) -> None:
    for owner, patch_point in found:
        if not hasattr(
            function := getattr(owner, patch_point.name), _MARK
        ):  # a draft model loads into the same process
            setattr(wrapped := patch_point.wrap(function), _MARK, function)
            setattr(owner, patch_point.name, wrapped)
