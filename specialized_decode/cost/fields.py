"""A config's fields, checked as they are read."""

from collections.abc import Mapping
from typing import Any, TypeVar

from .. import limits
from ..errors import InputError

_T = TypeVar("_T")
_DTYPE_BYTES = {
    **dict.fromkeys(("float32", "fp32"), 4),
    **dict.fromkeys(("bfloat16", "bf16", "float16", "fp16"), 2),
    **dict.fromkeys(("fp8", "float8_e4m3fn", "float8_e5m2", "int8"), 1),
}


def dtype_bytes(dtype: object, what: str) -> int:
    """The bytes of one element, for a dtype's name or a torch dtype."""
    if (name := str(dtype).lower().removeprefix("torch.")) not in _DTYPE_BYTES:
        raise InputError(f"{what} must be one of {', '.join(_DTYPE_BYTES)}, not {dtype!r:.40}")
    return _DTYPE_BYTES[name]


def shown(value: object) -> str:
    """A value, short enough for a message. Python refuses to print a very long integer."""
    return (
        f"one of {value.bit_length()} bits"
        if isinstance(value, int) and abs(value) > 2**128
        else f"{value!r:.40}"
    )


def checked_count(value: object, what: str, least: int = 1, most: int = limits.COUNTED.most) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value.__index__() <= most:
        raise InputError(
            f"{what} must be an integer from {least} to the limit of {most:,}, not {shown(value)}"
        )
    return value.__index__()


class Fields:
    """A config's fields. Null counts as absent."""

    def __init__(self, values: object, name: str = "the config") -> None:
        if not isinstance(values, Mapping):
            raise InputError(f"{name} must be an object, not {values!r:.40}")
        self._values, self._name = values, name

    def get(self, key: str, default: Any = None) -> Any:
        return default if self._values.get(key) is None else self._values[key]

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        if (value := self.get(key, default)) is None:
            raise InputError(f"{self._name} has no {key}")
        return checked_count(value, f"{self._name}'s {key}", least)

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.get(key, default))

    def listed(self, key: str, kind: type[_T]) -> list[_T]:
        value = self.get(key, [])
        if not isinstance(value, list | tuple) or not all(isinstance(item, kind) for item in value):
            raise InputError(f"{self._name}'s {key} must be a list of {kind.__name__}, not {value!r:.40}")
        return list(value)

    def named(self, key: str) -> Mapping[str, Any]:
        value = self.get(key, {})
        if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
            raise InputError(f"{self._name}'s {key} must be an object, not {value!r:.40}")
        return value

    def changed(self, changes: object, name: str) -> "Fields":
        """These fields with `changes`, which errors call `name`."""
        given = Fields(changes, name)._values
        return Fields({**self._values, **{key: new for key, new in given.items() if new is not None}}, name)
