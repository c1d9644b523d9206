"""Which modules a `quantization_config` leaves unquantized."""

import fnmatch
import time
from collections.abc import Iterator, Mapping

import regex  # type: ignore[import-untyped]  # unlike re, it can give up on an expression that backtracks

from .. import limits
from ..errors import InputError
from .fields import Fields

_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "llm_int8_skip_modules")
_GLOB, _EXPRESSION = frozenset("*?["), frozenset("\\(|^$+")


def _entries(config: Fields) -> Iterator[str]:
    """The modules that a quantization config leaves out. Each method has its own key for them."""
    for key in _KEYS:
        yield from config.listed(key, str)
    if not isinstance(rules := config.get("dynamic", {}), Mapping):
        raise InputError(f"cannot count the stored size of weights with the dynamic rules {rules!r:.40}")
    for rule, changes in rules.items():
        if rule.startswith("-:"):
            yield f"re:{rule[2:]}"
        elif changes:
            raise InputError(f"cannot count the stored size of weights with the dynamic rule {rule:.60}")


def _runs_of_parts(name: str) -> Iterator[str]:
    """Each run of a dotted name's parts. For a.b: a, a.b and b."""
    parts = name.split(".")
    for start in range(len(parts)):
        yield from (".".join(parts[start:end]) for end in range(start + 1, len(parts) + 1))


def _written_out(expression: str) -> int:
    """Bounds an expression's length once its counted repeats are unrolled, as compiling it does."""
    length = len(expression)
    for count in regex.findall(r"\{\s*0*([1-9]\d{0,17})", expression):
        if (length := length * int(count)) > limits.SKIP_TEXT.most:
            break
    return length


class Exclusions:
    """The modules that a checkpoint does not quantize. An entry is a name, a glob or an expression.

    It takes a module and all below it, by whole parts of its name: `mlp.gate` is not `mlp.gate_proj`.
    """

    def __init__(self, config: Fields) -> None:
        self._names, expressions = set[str](), set[str]()
        for entry in _entries(config):
            name = entry.strip(".").removesuffix(".weight")
            if entry.startswith("re:"):
                expressions.add(entry[3:])
            elif _EXPRESSION.intersection(entry):  # transformers takes one without a prefix
                expressions.add(rf"(?:{entry})(?:(?<=\.)|\.|$)")
            elif _GLOB.intersection(name):
                expressions.add(rf"(?:.*\.)?(?:{fnmatch.translate(name)}|{fnmatch.translate(f'{name}.*')})")
            else:
                self._names.add(name)
        limits.SKIP_PATTERNS.check(len(expressions), "the quantization_config's list of skipped modules")
        limits.SKIP_TEXT.check(sum(map(_written_out, expressions)), "the text of the skipped modules")
        self._seconds_left = float(limits.SKIP_MATCHING.most)
        try:
            self._patterns = [*map(regex.compile, expressions)]
        except (regex.error, RecursionError, OverflowError) as error:
            raise InputError(f"the quantization_config has a broken expression: {error}") from None

    def __contains__(self, name: str) -> bool:
        if not self._names.isdisjoint(_runs_of_parts(name)):
            return True
        start = time.process_time()
        try:
            return any(pattern.match(name, timeout=self._time_left(start)) for pattern in self._patterns)
        except TimeoutError:
            raise limits.SKIP_MATCHING.error("the time to match the skipped modules") from None
        finally:
            self._seconds_left = self._time_left(start)

    def _time_left(self, start: float) -> float:
        return max(0.0, self._seconds_left - (time.process_time() - start))
