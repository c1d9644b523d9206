"""Which modules a `quantization_config` leaves unquantized."""

import fnmatch
import re
from collections.abc import Iterator

from .fields import Fields
from .matching import Expressions, Matcher, Names
from .modules import Module

_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "llm_int8_skip_modules")
_GLOB, _EXPRESSION = frozenset("*?["), frozenset("\\(|^$+")


def _entries(config: Fields) -> Iterator[str]:
    """The modules that a quantization config leaves out. Each method has its own key for them."""
    for key in _KEYS:
        yield from config.listed(key, str)
    yield from (f"re:{rule[2:]}" for rule in config.named("dynamic") if rule.startswith("-:"))


class Exclusions:
    """The modules that a checkpoint does not quantize. An entry is a name, a glob or an expression.

    It takes a module and all below it, by whole parts of its name: `mlp.gate` is not `mlp.gate_proj`.
    """

    def __init__(self, config: Fields, matcher: Matcher) -> None:
        names, expressions = set[str](), set[str]()
        required: dict[str, str] = {}
        for entry in _entries(config):
            name = entry.strip(".").removesuffix(".weight")
            if entry.startswith("re:"):
                expressions.add(entry[3:])
            elif _EXPRESSION.intersection(entry):  # transformers takes one without a prefix
                expressions.add(rf"(?:{entry})(?:(?<=\.)|\.|$)")
            elif _GLOB.intersection(name):
                expression = rf"(?:.*\.|)(?:{fnmatch.translate(name)}|{fnmatch.translate(f'{name}.*')})"
                expressions.add(expression)
                required[expression] = max(re.split(r"[*?]", name.partition("[")[0]), key=len)
                matcher.tells_experts_apart |= "?" in name  # which may stand for one digit
            else:
                names.add(name)
        self._names = Names(dict.fromkeys(names, True), matcher)
        self._expressions = Expressions(dict.fromkeys(expressions, True), matcher, required=required)

    def __contains__(self, module: Module) -> bool:
        return bool(self._names.find(module) or self._expressions.find(module))
