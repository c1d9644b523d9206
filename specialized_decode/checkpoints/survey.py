"""Finds a place in a model for each of a checkpoint's tensors, from the files' headers alone."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..errors import InputError, UnsupportedError
from ..formats import Int4, Stored
from .layouts import Layout
from .schemes import Scheme, is_symmetric
from .shards import Header

INDEX_ROLES = ("g_idx", "weight_g_idx")
EXPERT_ROLES = ("gate_proj", "up_proj", "down_proj")
# Those of activations and of the KV cache, which keep 16 bits here.
_UNUSED = re.compile(r"(input|output|activation|q|k|v|kv|prob)_(global_)?(scale|zero_point)")
_QUANTIZED = re.compile(r"qweight|qzeros|scales|g_idx|weight_(packed|g_idx|zero_point)|.*_scale(_inv|_2)?")
_MATRIX = re.compile(r"(weight|_proj)$")  # masks and positions may be integers
_NUMBERED = re.compile(r"(.*\.layers\.\d+)\.(?:(.*\.experts)\.\d+\.)?")
OUTSIDE_TEXT = re.compile(r"(model\.)?(mtp|visual)\.")
WIDE = ("float16", "bfloat16", "float32", "float64")
_TEXT_PREFIX = "model.language_model."


@dataclass(frozen=True)
class Part:
    """One quantized matrix of a file."""

    name: str  # of its module, in the file
    layout: Layout
    outputs: int
    inputs: int
    others: tuple[str, ...]  # the roles of its tensors beside the layout's
    symmetric: bool


@dataclass
class Survey:
    """`linears` and `experts` go by the names of the model's modules, and the rest by those in the file."""

    prefix: str  # what the file has for "model."
    linears: dict[str, Part] = field(default_factory=dict)
    experts: dict[str, tuple[list[Part], list[Part]]] = field(default_factory=dict)  # gate and up; down
    plain: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)

    def in_file(self, name: str) -> str:
        return self.prefix + name.removeprefix("model.") if name.startswith("model.") else name


def check_unquantized(headers: Mapping[str, Header]) -> None:
    """Checks the files of a checkpoint whose config names no quantization."""
    for name, header in headers.items():
        is_packed = name.endswith((".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv"))
        if (is_packed or _holds_codes(name, header)) and not OUTSIDE_TEXT.match(name):
            raise InputError(
                f"{name} ({header}) belongs to a quantized weight, but the config has no quantization_config"
            )


def is_unused_scale(name: str) -> bool:
    return bool(_UNUSED.fullmatch(name.rpartition(".")[2]))


def no_place(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} has no place in the model that the config describes, and may change its values"
    )


def survey(outline: Any, headers: Mapping[str, Header], schemes: Sequence[Scheme]) -> Survey:
    """Raises for a tensor that is missing, is misshapen or has no place. `outline` is the plain model."""
    modules = dict(outline.named_modules())
    is_prefixed = _TEXT_PREFIX[:-1] not in modules and any(name.startswith(_TEXT_PREFIX) for name in headers)
    found = Survey(_TEXT_PREFIX if is_prefixed else "model.")
    left = by_module({name: header for name, header in headers.items() if not OUTSIDE_TEXT.match(name)})

    def part(name: str, outputs: int, inputs: int, has_bias: bool = False) -> Part:
        return take_part(name, left[name], outputs, inputs, schemes, has_bias)

    for name, module in modules.items():
        stored = found.in_file(name)
        if type(module) is nn.Linear and is_quantized(left[stored]):
            found.linears[name] = part(
                stored, module.out_features, module.in_features, module.bias is not None
            )
        elif has_experts(module):
            count, hidden, inner = module.down_proj.shape
            names = [[f"{stored}.{index}.{role}" for role in EXPERT_ROLES] for index in range(count)]
            if any(is_quantized(left[each]) for three in names for each in three):
                gate_up = [part(each, inner, hidden) for three in names for each in three[:2]]
                down = [part(three[2], hidden, inner) for three in names]
                found.experts[name] = alike(gate_up), alike(down)
    _sort_the_rest(found, left, {*map(found.in_file, outline.state_dict())})
    return found


def by_module(headers: Mapping[str, Header]) -> defaultdict[str, dict[str, Header]]:
    """The tensors by their module and their role."""
    found = defaultdict[str, dict[str, Header]](dict)
    for name, header in headers.items():
        module, _, role = name.rpartition(".")
        found[module][role] = header
    return found


def take_part(
    name: str,
    tensors: dict[str, Header],
    outputs: int,
    inputs: int,
    schemes: Sequence[Scheme],
    has_bias: bool = False,
) -> Part:
    """Takes a quantized matrix out of its module's `tensors`."""
    layout = _layout(name, tensors, outputs, inputs, schemes)
    others = _take(name, tensors, layout, has_bias)
    return Part(name, layout, outputs, inputs, others, is_symmetric(name, schemes))


def has_experts(module: Any) -> bool:
    """Whether a module holds routed experts that compute what `QuantizedExperts` does."""
    gating = getattr(type(module), "_apply_gate", None)
    return (
        getattr(gating, "__name__", None) == "_default_apply_gate"
        and {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"}
        and not getattr(module, "is_transposed", False)
        and getattr(module, "is_concatenated", True)
    )


def _holds_codes(name: str, header: Header) -> bool:
    is_matrix = bool(_MATRIX.search(name))
    return header.dtype.startswith(("float8", "f8")) or (is_matrix and header.dtype not in WIDE)


def is_quantized(tensors: Mapping[str, Header]) -> bool:
    narrow = "weight" in tensors and tensors["weight"].dtype not in WIDE
    return narrow or any(_QUANTIZED.fullmatch(role) and not _UNUSED.fullmatch(role) for role in tensors)


def _take(name: str, tensors: dict[str, Header], layout: Layout, has_bias: bool) -> tuple[str, ...]:
    """Takes a matrix's tensors out of `tensors`, and gives the roles of those beside the layout's.

    Their values are checked when they are read. Early GPTQ files have a bias of zeros where there is none.
    """
    others = [role for role in tensors if role not in layout.roles and not (has_bias and role == "bias")]
    for role in others:
        if role not in (*INDEX_ROLES, "weight_shape", "weight_zero_point", "bias") and not _UNUSED.fullmatch(
            role
        ):
            raise UnsupportedError(f"{name}.{role} is no part of {layout.format}, and may change its values")
    for role in (*layout.roles, *others):
        del tensors[role]
    return tuple(others)


def _layout(
    name: str, tensors: Mapping[str, Header], outputs: int, inputs: int, schemes: Sequence[Scheme]
) -> Layout:
    """The declared layout that the tensors fit. Otherwise raises the fault of the one that comes closest."""
    if not schemes:
        raise InputError(f"{name} is quantized, but the quantization_config describes no quantized weights")
    faults = {}
    for declared in dict.fromkeys(scheme.layout for scheme in _for_module(name, schemes)):
        layout = declared.with_scales(tensors.get(declared.roles[1]))
        stored = layout.stored(outputs, inputs)
        found = [_fault(name, each, tensors.get(each.name), layout) for each in stored]
        faults[layout] = bool(found[0]), [*filter(None, found)]
    best = min(faults, key=lambda each: (faults[each][0], len(faults[each][1]), -len(each.roles)))
    if faults[best][1]:
        raise InputError(faults[best][1][0])
    try:
        best.check_size(outputs, inputs)
    except UnsupportedError as error:
        raise UnsupportedError(f"{name} cannot be loaded as {best.format}: {error}") from None
    return best


def _for_module(name: str, schemes: Sequence[Scheme]) -> Collection[Scheme]:
    """Where only some schemes have zero points, the tensors cannot show that a module's are missing."""
    if len({each.layout.format.zeros for each in schemes if isinstance(each.layout.format, Int4)}) < 2:
        return schemes
    by_class = [scheme for scheme in schemes if "Linear" in scheme.targets]
    return [scheme for scheme in schemes if scheme.names(name)] or by_class or schemes


def _fault(module: str, stored: Stored, header: Header | None, layout: Layout) -> str | None:
    name, (rows, columns) = f"{module}.{stored.name}", stored.size
    if header is None:
        return f"the checkpoint lacks {name}, which {layout.format} needs"
    # A single value may be a scalar, a column may be flat, and ModelOpt keeps two axes within a block.
    sizes = (*header.size, 1, 1)[: max(2, len(header.size))]
    if header.dtype != stored.dtype or sizes not in ((rows, columns), (rows, 1, columns, 1)):
        return f"{name} must be {Header(stored.size, stored.dtype)} for {layout.format}, not {header}"
    return None


def alike(parts: list[Part]) -> list[Part]:
    first = parts[0]
    if other := next((part for part in parts if part.layout != first.layout), None):
        raise UnsupportedError(
            f"{other.name} is not stored as {first.name} is, and a layer's experts must have one format"
        )
    try:
        first.layout.stacked(first.outputs)
    except UnsupportedError as error:
        raise UnsupportedError(f"{first.name} cannot be loaded: {error}") from None
    return parts


def _sort_the_rest(
    found: Survey, left: Mapping[str, Mapping[str, Header]], expected: Collection[str]
) -> None:
    """`expected` has the names of the model's own tensors, some of which may sound like scales."""
    quantized = {part.name for part in found.linears.values()}
    for module, tensors in left.items():
        for role, header in tensors.items():
            name = f"{module}.{role}" if module else role
            if name in expected and header.dtype in WIDE:
                found.plain.append(name)
            elif _UNUSED.fullmatch(role):
                found.unused.append(name)
            elif is_quantized({role: header}) or _holds_codes(name, header):
                if _is_surplus(name, found, expected):
                    raise no_place(name)
                raise UnsupportedError(
                    f"{name} ({header}) is quantized, and only linear layers and experts that are stored one "
                    "by one can be"
                )
            elif module.rpartition(".")[0] in quantized:
                raise UnsupportedError(f"{name} is no part of a quantized weight, and may change its values")
            else:
                found.plain.append(name)


def _is_surplus(name: str, found: Survey, expected: Collection[str]) -> bool:
    """Whether a tensor that is left over is of a layer or an expert beyond the config's last."""
    if not (match := _NUMBERED.match(name)):
        return False
    has_layer = any(each.startswith(f"{match[1]}.") for each in expected)
    return not has_layer or f"{match[1]}.{match[2]}" in map(found.in_file, found.experts)
