"""Matches modules against the names and expressions of a `quantization_config`, in bounded time."""

import time
from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

import regex  # type: ignore[import-untyped]  # unlike re, it can give up on an expression that backtracks

from .. import limits
from ..errors import InputError
from .modules import Module

_T = TypeVar("_T")
_EXPERT = regex.compile(r"(?:^|\.)experts\.\d|^\d")
# What cannot tell one expert from another: a layer's number, any number at all, and digits in a word.
_NO_EXPERT = regex.compile(
    r"(?:layers|blocks)(?:\\d|[^a-zA-Z*])*|(?:\\d|\[0-9\])[+*]|\(\?|\*\?|(?<!\\)[a-z_]\d"
)
_NUMBER = regex.compile(r"[\d?\[]|\\d")
_PLAIN = regex.compile(r"(?:\w|\\\.|\.\*?|[$^])*+")  # literal text, dots and `.*`


def _required_text(expression: str) -> str:
    """Text that is in every name that an expression matches. Empty unless the expression is plain."""
    pieces = regex.findall(r"(?:\w|\\\.)+", expression) if _PLAIN.fullmatch(expression) else []
    return max(pieces, key=len, default="").replace("\\", "")


def _written_out(expression: str) -> int:
    """Bounds an expression's length once its counted repeats are unrolled, as compiling it does."""
    length = len(expression)
    for count in regex.findall(r"\{\s*0*([1-9]\d{0,17})", expression):
        if (length := length * int(count)) > limits.SKIP_TEXT.most:
            break
    return length


class Matcher:
    """What all the rules of one config share: the limits on their size and on their time.

    It also notes whether any rule may treat a layer's experts differently. If none does, one stands for all.
    """

    def __init__(self) -> None:
        self.tells_experts_apart = False
        self._count = self._characters = 0
        self._deadline = time.process_time() + limits.SKIP_MATCHING.most

    def note_names(self, names: Iterable[str]) -> None:
        self.tells_experts_apart |= any(map(_EXPERT.search, names))

    def compile(self, expressions: list[str]) -> list[regex.Pattern]:
        self._count += len(expressions)
        limits.SKIP_PATTERNS.check(self._count, "the quantization_config's list of skipped or chosen modules")
        self._characters += sum(map(_written_out, expressions))
        limits.SKIP_TEXT.check(self._characters, "the text of the skipped or chosen modules")
        self.tells_experts_apart |= any(_NUMBER.search(_NO_EXPERT.sub("", each)) for each in expressions)
        try:
            return [*map(regex.compile, expressions)]
        except (regex.error, RecursionError, OverflowError) as error:
            raise InputError(f"the quantization_config has a broken expression: {error}") from None

    def seconds_left(self) -> float:
        """Raises the limit's error if there are none."""
        if (seconds := self._deadline - time.process_time()) <= 0:
            raise out_of_time()
        return seconds


def out_of_time() -> InputError:
    return limits.SKIP_MATCHING.error("the time to match the skipped modules and the chosen ones")


class Names(Generic[_T]):
    """Values by name. A name takes a module and all below it, by whole parts: `mlp.gate` is not
    `mlp.gate_proj`. Its first parts may be left out.
    """

    def __init__(self, values: Mapping[str, _T], matcher: Matcher) -> None:
        matcher.note_names(values)
        self._values = values
        self._last_parts = {name.rpartition(".")[2] for name in values}

    def find(self, module: Module) -> _T | None:
        """The value of the name that lies closest to the module."""
        for name in module.names:
            parts = name.split(".")
            for end in range(len(parts), 0, -1):
                for start in range(end if parts[end - 1] in self._last_parts else 0):
                    if (run := ".".join(parts[start:end])) in self._values:
                        return self._values[run]
        return None


class Expressions(Generic[_T]):
    """Values by regular expression. Each matches from the start of a name, or else `anywhere` in it.

    An expression is tried only on names that hold its `required` text, since writers list hundreds of them
    and a large model has 100,000 projections of experts.
    """

    def __init__(
        self,
        values: Mapping[str, _T],
        matcher: Matcher,
        *,
        anywhere: bool = False,
        required: Mapping[str, str] | None = None,
    ) -> None:
        self._matcher = matcher
        tests = [each.search if anywhere else each.match for each in matcher.compile([*values])]
        texts = [(required or {}).get(each) or _required_text(each) for each in values]
        self._rules = [*zip(texts, tests, values.values(), strict=True)]

    def find(self, module: Module) -> _T | None:
        """The value of the first expression that matches."""
        names = " ".join(module.names)
        try:
            for _, test, value in [rule for rule in self._rules if rule[0] in names]:
                seconds = self._matcher.seconds_left()
                for name in module.names:
                    if test(name, timeout=seconds / len(module.names)):
                        return value
        except TimeoutError:
            raise out_of_time() from None
        return None
