"""The explicit state of a module that a graph calls: its attributes, with the containers and library objects
in them.
"""

from enum import Enum
from typing import Any

from torch import Tensor, nn

from ...formats import Format
from .code import LIBRARIES, is_training_only, prove
from .source import package_of
from .watch import Reads

_BOOKKEEPING = {*vars(nn.Module()), "_compiled_call_impl"} - {
    "training",
    "_parameters",
    "_buffers",
    "_modules",
}
# What trainers, `generate` and `accelerate` keep on a whole model, and no step reads.
_AROUND_STEPS = {"forward", "_original_forward", "generate", "generation_config", "rope_deltas"}
_AROUND_STEPS |= {"__reduce_ex__", "_replicate_for_data_parallel"}


def read_state(module: nn.Module, reads: Reads, seen: set[int]) -> dict[str, str]:
    """Gives the attributes that hold an object of no known library, each with that object's type."""
    unknown, attributes = {}, vars(module)
    reads.size(attributes)
    for name in attributes.keys() - _BOOKKEEPING - _AROUND_STEPS:
        if is_training_only(name) or name.startswith("_require_grads"):
            continue
        if found := _follow(reads.entry(attributes, name), reads, seen):
            unknown[name] = found
    return unknown


def _follow(value: Any, reads: Reads, seen: set[int]) -> str | None:
    kind = type(value)
    if id(value) in seen or isinstance(value, nn.Module | Enum | Format | type):
        return None
    if isinstance(value, Tensor):
        reads.layout(value)
    if kind in (Tensor, nn.Parameter):
        return None
    if isinstance(value, dict | list | set | tuple):
        members = value
    elif not hasattr(value, "__dict__") or (callable(value) and not isinstance(value, Tensor)):
        return None  # code is judged where it is called
    elif package_of(kind.__module__) in LIBRARIES:
        if hasattr(kind, "forward"):  # such as a variant of LoRA
            reads.update((proof := prove(kind, "forward")).reads)
            if proof.reason:
                return f"patched {kind.__name__}"
        members = vars(value)
    else:
        return kind.__name__
    seen.add(id(value))
    reads.members(members)
    found = [
        _follow(each, reads, seen) for each in (members.values() if isinstance(members, dict) else members)
    ]
    return next(filter(None, found), None)
