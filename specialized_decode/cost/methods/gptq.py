"""GPTQ, whose `dynamic` rules change the bits or the group of the modules that they match."""

from typing import Any

from ...errors import InputError
from ..encodings import Grouped, group_size
from ..fields import Fields
from ..matching import Expressions, Matcher, Names
from ..modules import Module
from .scheme import Scheme

_LISTED = "modules_in_block_to_quantize"


def _encoding(config: Fields) -> Grouped:
    bits = config.size("bits")
    return Grouped(bits, 16 + bits, group_size(config, 128), column_bits=32)


def _listed(config: Fields) -> list[str]:
    """The modules of each layer that are quantized, if not all. Most writers give a list of lists."""
    entries = config.listed(_LISTED, object)
    names: list[Any] = [
        name for entry in entries for name in (entry if isinstance(entry, list | tuple) else [entry])
    ]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"the quantization_config's {_LISTED} must hold names, not {entries!r:.40}")
    return names


def gptq(config: Fields, matcher: Matcher) -> Scheme:
    """The first rule that matches holds. Those with `-:` are exclusions, which come before all."""
    base, listed = _encoding(config), _listed(config)
    chosen = Names(dict.fromkeys(listed, True), matcher)
    plain = Fields({key: config.get(key) for key in ("bits", "group_size")})
    encodings: dict[str, Grouped] = {}
    for rule, changes in config.named("dynamic").items():
        if not rule.startswith("-:"):
            changed = plain.changed(changes or {}, f"the dynamic rule {rule:.60}")
            encodings.setdefault(rule.removeprefix("+:"), _encoding(changed))
    rules = Expressions(encodings, matcher)

    def encoding(module: Module) -> Grouped | None:
        is_quantized = config.flag("lm_head") if module.is_head else not listed or chosen.find(module)
        return (rules.find(module) or base) if is_quantized else None

    return Scheme(encoding, _LISTED if listed else None)
