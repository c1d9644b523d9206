"""What every method is read into."""

from collections.abc import Callable
from dataclasses import dataclass

from ..encodings import Encoding
from ..modules import Module


@dataclass(frozen=True)
class Scheme:
    """The encoding of each module that is not excluded. None is the model's dtype.

    `chosen_by` is the config's key that lists the modules to quantize, if one does. It must take some.
    """

    encoding: Callable[[Module], Encoding | None]
    chosen_by: str | None = None


def in_layers(encoding: Encoding) -> Scheme:
    """One encoding for every projection but the head."""
    return Scheme(lambda module: None if module.is_head else encoding)
