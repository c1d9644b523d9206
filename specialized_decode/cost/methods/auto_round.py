"""AutoRound's own format, whose `extra_config` changes the fields of the modules that it names."""

import re

from ..encodings import NVFP4, Grouped, group_size, uncountable
from ..fields import Fields
from ..matching import Expressions, Matcher, Names
from ..modules import EMBEDDING, Module
from .scheme import Scheme

_BLOCKS = "block_name_to_quantize"
_NAME = re.compile(r"(?=.*\.\d)[\w.]+")  # of one module. Any other key is an expression


def _encoding(config: Fields) -> Grouped | None:
    bits, kind = config.size("bits"), str(config.get("data_type", "int"))
    if bits >= 16:
        return None
    if kind == "int":  # its zero points are stored even where they are all alike
        return Grouped(bits, 16 + bits, group_size(config, 128))
    if kind.startswith("mx_fp"):
        return Grouped(bits, 8, group_size(config, 32))
    if kind.startswith("nv_fp") and bits == 4:
        return NVFP4
    raise uncountable(f"AutoRound's data_type {kind:.40} at {bits} bits")


def _blocks(config: Fields) -> tuple[str, ...]:
    """The beginnings of the names that are quantized without an entry of their own."""
    text = config.get(_BLOCKS)
    blocks = text.split(",") if isinstance(text, str) else config.listed(_BLOCKS, str)
    return tuple(f"{block.strip().rstrip('.')}." for block in blocks)


def auto_round(config: Fields, matcher: Matcher) -> Scheme:
    """A module's name comes first, then the first expression that is found in it."""
    entries, blocks = config.named("extra_config"), _blocks(config)
    plain = Fields({key: config.get(key) for key in ("bits", "group_size", "data_type")})
    base = _encoding(config)
    names = Names({key: key for key in entries if _NAME.fullmatch(key)}, matcher)
    patterns = Expressions({key: key for key in entries if not _NAME.fullmatch(key)}, matcher, anywhere=True)

    def of_entry(key: str) -> Grouped | None:
        return _encoding(plain.changed(entries[key], f"{key:.80} in extra_config"))

    def encoding(module: Module) -> Grouped | None:
        if module.is_head:  # outside the layers, only a module's own entry takes it
            return next((of_entry(key) for key in entries if module.last_part in key), None)
        if key := names.find(module):
            return of_entry(key)
        if blocks and not any(name.startswith(blocks) for name in module.names):
            return None
        return of_entry(key) if (key := patterns.find(module)) else base

    if key := next((name for name in EMBEDDING.names if name in entries and of_entry(name)), None):
        raise uncountable(f"a quantized embedding table, {key}")
    return Scheme(encoding, _BLOCKS if blocks else None)
