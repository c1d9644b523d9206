"""What a quantized module shows for its weight, to code that expects a parameter."""

from typing import Any, NoReturn

from ...errors import UnsupportedError
from ...matrices import QuantizedMatrix

_WHY = (
    "a quantized weight is no tensor, so merging an adapter, DoRA, PiSSA and the like need the plain "
    "checkpoint; dequantize() gives a copy of its values"
)


class NoTensorError(UnsupportedError, AttributeError):
    """An `AttributeError` too, so that `hasattr` works."""


class _Explained(type):
    def __repr__(cls) -> str:
        """peft's DoRA asks a weight for nothing, and puts its type in an error."""
        return f"<class '{cls.__name__}': {_WHY}>"


class QuantizedWeight(QuantizedMatrix, metaclass=_Explained):
    """Has a shape and a device, and can `dequantize`. It is no tensor, so no write to it gets lost."""

    def __getattr__(self, name: str) -> NoReturn:
        raise NoTensorError(f"cannot read {name}: {_WHY}")

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise NoTensorError(f"cannot set {name}: {_WHY}")
