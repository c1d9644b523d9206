"""Holds a config's fields to the limits before transformers, which loops over some of them, sees it."""

import numbers
import re
from collections.abc import Mapping
from typing import Any

from .. import limits

# Families have their own names for one size, so a field is known by how its name ends. The first match
# counts.
_LIMITS = {
    r"(?!max_).*(layers?|depths?|num_blocks|n_blocks)|attention_types": limits.LAYERS,
    r".*experts?": limits.EXPERTS,
    r".*heads|n_head": limits.HEADS,
    r".*(labels|classes)": limits.LABELS,
    r".*vocab_size(_per_layer_input)?": limits.VOCABULARY,
    r".*((hidden|intermediate|head|state)_size|_dim)|d_model|d_ff|n_embd|n_inner": limits.FEATURES,
    r"(num|n)_(?!.*(param|tokens|samples|steps)).*": limits.OTHER_COUNT,
}
_WORD_MAPS = ("2id", "_to_id")  # such as label2id, whose keys are no fields


def _limit_of(field: str) -> limits.Limit | None:
    return next((limit for name, limit in _LIMITS.items() if re.fullmatch(name, field)), None)


def check_sizes(fields: Mapping[str, Any]) -> None:
    """Checks every value, in nested configs and lists too.

    A dict that holds itself ends at the depth limit.
    """
    seen = 0

    def visit(value: Any, path: str, limit: limits.Limit | None, depth: int) -> None:
        nonlocal seen
        limits.CONFIG_DEPTH.check(depth, "the config's nesting")
        if isinstance(value, Mapping | list | tuple | range):
            seen += len(value)
            limits.CONFIG_VALUES.check(seen, "the config")
        if isinstance(value, Mapping):
            for key, item in value.items():
                field = str(key)[-100:]
                own = None if path.endswith(_WORD_MAPS) else _limit_of(field)
                visit(item, f"{path}.{field}" if path else field, own, depth + 1)
        elif isinstance(value, list | tuple):
            if path.endswith("layer_types"):
                limits.LAYERS.check(len(value), f"the config's {path}")
            for item in value:
                visit(item, path, limit, depth + 1)
        elif limit is not None and isinstance(value, numbers.Integral):
            limit.check(int(value), f"the config's {path}")

    visit(fields, "", None, 0)
