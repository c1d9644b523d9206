"""Checks what transformers says it has made of a checkpoint's plain tensors."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import InputError
from .shards import Header
from .survey import is_unused_scale, no_place

# Other towers and the draft head, where the model that was built has none.
_BESIDE = re.compile(r"(model\.)?(mtp|visual|vision_\w+|audio_\w+|multi_modal_projector)\.")
_EXPERT = re.compile(r"\.experts\.\d+\.")
# With these, `from_pretrained` tells of a misshapen tensor by name, and leaves the refusal to us.
REPORTING = {"output_loading_info": True, "ignore_mismatched_sizes": True}


def check_outcome(info: Mapping[str, Any], source: str, *, extra_tensors: bool = False) -> None:
    """`info` leaves out what transformers knows to be harmless. `extra_tensors` may be left unread."""
    if misshapen := sorted(info["mismatched_keys"]):
        name, stored, wanted = misshapen[0]
        raise InputError(f"{name} must be {list(wanted)}, as the config has it, not {list(stored)}")
    if missing := sorted(info["missing_keys"]):
        raise InputError(f"{source} lacks {len(missing)} weights, the first being {missing[0]}")
    extra = [name for name in info["unexpected_keys"] if not (_BESIDE.match(name) or is_unused_scale(name))]
    if extra and not extra_tensors:
        raise no_place(min(extra))


@contextlib.contextmanager
def naming_odd_experts(headers: Mapping[str, Header]) -> Iterator[None]:
    """transformers' error names no tensor when it cannot stack a layer's experts."""
    try:
        yield
    except RuntimeError as error:
        stacks = defaultdict[str, list[str]](list)
        for name in filter(_EXPERT.search, headers):
            stacks[_EXPERT.sub(".", name)].append(name)
        for names in stacks.values():
            usual = Counter(headers[name].size for name in names).most_common(1)[0][0]
            if odd := next((name for name in names if headers[name].size != usual), None):
                raise InputError(
                    f"{odd} must be {list(usual)}, as in the other experts, not {list(headers[odd].size)}"
                ) from error
        raise
