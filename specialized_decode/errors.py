"""What the package raises and warns with."""

import warnings


class Error(Exception):
    """Base of every error that this package raises on purpose."""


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
        return "; ".join(self.reasons)


class KernelError(Error, RuntimeError):
    """A kernel could not be compiled, loaded or launched."""


class SlowPathWarning(UserWarning):
    """The result is right but comes the slow way: something stayed stock, or a cache or a plan could not be used."""


def warn(message: str) -> None:
    warnings.warn(message, SlowPathWarning, stacklevel=2)


def first_line(error: BaseException) -> str:
    """Someone else's exception, short enough to be a reason."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
