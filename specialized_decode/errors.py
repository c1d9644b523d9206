"""What the package raises and warns with."""

import re
import warnings
from collections.abc import Callable
from typing import ParamSpec

P = ParamSpec("P")

# Control codes, what breaks or reorders a line, and surrogates, which stand for bytes that were not text.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Error(Exception):
    """Base of every error that this package raises on purpose. Its message is safe to print."""

    def __str__(self) -> str:
        return printable(super().__str__(), keep="\n\t")


class InputError(Error, ValueError):
    """An argument is wrong. Nothing was changed."""


class CapacityError(Error, RuntimeError):
    """A call needs more than a `Decoder`'s limits allow. Nothing was changed."""


class PlanError(Error, ValueError):
    """A plan cannot be read, made or applied."""


class UnsupportedError(Error, RuntimeError):
    """Something would stay stock where that is not allowed. `reasons` holds every cause."""

    def __init__(self, *reasons: str) -> None:
        super().__init__(*reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        return printable("; ".join(self.reasons), keep="\n\t")


class KernelError(Error, RuntimeError):
    """A kernel could not be compiled, loaded or launched."""


class SamplingError(Error, RuntimeError):
    """A call cannot sample, because the logits of a row are NaN or infinite."""


class SlowPathWarning(UserWarning):
    """The result is right but comes the slow way: something stayed stock, or a cache or a plan could not be
    used.
    """


def unsupported_reason(check: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> str | None:
    """Runs a check, and gives the reason that it raises, or None. For callers that gather reasons."""
    try:
        check(*args, **kwargs)
    except UnsupportedError as error:
        return "; ".join(error.reasons)
    return None


def printable(text: str, keep: str = "") -> str:
    """Spells out the characters that a terminal would obey, but for those in `keep`."""
    return _UNPRINTABLE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def warn(message: str) -> None:
    warnings.warn(printable(message, keep="\n\t"), SlowPathWarning, stacklevel=2)


def first_line(error: BaseException) -> str:
    """Someone else's exception, short enough to be a reason."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python or torch could not allocate. On a CPU, torch raises a plain `RuntimeError`."""
    on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
