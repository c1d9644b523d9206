"""compressed-tensors, each of whose `config_groups` gives an encoding to its `targets`."""

import re

from ..encodings import WHOLE, Grouped, block_size, group_size, uncountable
from ..exclusions import Exclusions
from ..fields import Fields
from ..matching import Expressions, Matcher
from ..modules import EMBEDDING, Module
from .scheme import Scheme

_CLASS = re.compile(r"[A-Z]\w*")
_CLASSES = ("Linear", "Embedding")


def _encoding(weights: Fields) -> Grouped:
    bits, strategy = weights.size("num_bits"), weights.get("strategy")
    is_microscaled = weights.get("type") == "float" and (bits == 4 or weights.get("group_size") == 32)
    scale = (8 if is_microscaled else 16) + (0 if weights.flag("symmetric", True) else bits)
    if strategy == "block":
        return Grouped(bits, scale, *block_size(weights, "block_structure"))
    rows, overall = WHOLE if strategy == "tensor" else 1, 32 if strategy == "tensor_group" else 0
    return Grouped(bits, scale, group_size(weights, -1), rows, matrix_bits=overall)


def _targets(config: Fields) -> dict[str, Grouped | None]:
    """The encoding of each target, from the last group that has it. A group may quantize no weights."""
    if not (groups := config.named("config_groups")):
        raise uncountable("compressed-tensors but no config_groups")
    targets: dict[str, Grouped | None] = {}
    for name, described in groups.items():
        group = Fields(described, what := f"the config group {name:.40}")
        weights = group.get("weights")
        encoding = None if weights is None else _encoding(Fields(weights, f"{what}'s weights"))
        for target in group.listed("targets", str):
            if encoding and _CLASS.fullmatch(target) and target not in _CLASSES:
                raise uncountable(f"the class {target:.40} among the targets of {what}: only Linear is known")
            targets[target] = encoding
    return targets


def compressed_tensors(config: Fields, matcher: Matcher) -> Scheme:
    """As in the library, a whole name comes first, then the expressions in sorted order, then the class."""
    if "sparse" in str(Fields(config.get("sparsity_config", {}), "the sparsity_config").get("format")):
        raise uncountable("compressed-tensors' sparsity")
    targets = _targets(config)
    matcher.note_names(targets)
    patterns = Expressions({each[3:]: each for each in sorted(targets) if each.startswith("re:")}, matcher)

    def encoding(module: Module, kind: str = "Linear") -> Grouped | None:
        named = next((name for name in module.names if name in targets), None)
        return targets.get(named or patterns.find(module) or kind)

    if encoding(EMBEDDING, "Embedding") and EMBEDDING not in Exclusions(config, matcher):
        raise uncountable("a quantized embedding table, which the config_groups take")
    return Scheme(encoding, None if targets.get("Linear") else "config_groups")
