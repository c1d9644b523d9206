"""Reads a `quantization_config`: the layouts that its file may hold, or why we cannot run it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import regex  # type: ignore[import-untyped]  # unlike re, it can give up on an expression that backtracks

from ..errors import InputError
from ..formats import Fp8, Int4, Nvfp4
from .keys import Keys
from .layouts import Awq, Gptq, Layout

_BY_BLOCK, _BY_CHANNEL, _BY_TENSOR = Fp8(), Fp8(1, by_block=False), Fp8(None, by_block=False)
_SCALED = ("weight", "weight_scale")
_ACT_ORDER = "the columns are in act-order, which our kernels cannot run"
_MODELOPT = {
    "fp8": Layout(_BY_TENSOR, _SCALED),
    "fp8_per_channel_per_token": Layout(_BY_CHANNEL, _SCALED),
    "fp8_pb_wo": Layout(_BY_BLOCK, _SCALED),
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4"), Layout(Nvfp4(), (*_SCALED, "weight_scale_2"))),
}
_MATCHING_SECONDS = 1


@dataclass(frozen=True)
class Scheme:
    """A layout that a config declares, with the modules that it is for, if the config says."""

    layout: Layout
    targets: tuple[str, ...] = ()
    symmetric: bool = False  # the file has zero points, and the config says that each is 8

    def names(self, module: str) -> bool:
        """Whether a target singles the module out, as against naming its class."""
        try:
            return module in self.targets or any(
                regex.match(target[3:], module, timeout=_MATCHING_SECONDS)
                for target in self.targets
                if target.startswith("re:")
            )
        except (regex.error, TimeoutError) as error:
            raise InputError(f"the quantization_config's targets cannot be matched: {error}") from None


def is_symmetric(module: str, schemes: Sequence[Scheme]) -> bool:
    """Whether the config says that each of a module's stored zero points is 8."""
    if len({scheme.symmetric for scheme in schemes}) > 1:
        schemes = [scheme for scheme in schemes if scheme.names(module)] or schemes[:1]
    return all(scheme.symmetric for scheme in schemes)


def gptq_version(described: Any) -> str | None:
    """The version that a GPTQ config states, by either key. The two store their zero points differently."""
    return _version(Keys(described))


def is_own_method(described: Any) -> bool:
    return not isinstance(described, Mapping) or str(described.get("quant_method")).lower() in _METHODS


def read_schemes(described: Any) -> tuple[Scheme, ...]:
    """Raises `UnsupportedError`, with the key, for what our kernels cannot run."""
    keys = Keys(described)
    schemes = tuple(dict.fromkeys(_METHODS[keys.one_of("quant_method", _METHODS)](keys)))
    keys.finish()
    return schemes


def _fp8(keys: Keys) -> Iterator[Scheme]:
    keys.one_of("fmt", ["e4m3"], "e4m3")
    keys.one_of("scale_fmt", ["float", "ue8m0"], "float")  # the second only makes them powers of two
    keys.one_of("expert_dtype", ["fp8"], "fp8")
    rules = keys.members("extra_config").values()
    for rule in (keys, *rules):  # auto-round's own account, which the tensors bear out or not
        rule.one_of("bits", [8, 16, 32], 8)
        rule.skip("data_type", "group_size", "sym")
    for rule in rules:
        rule.finish()
    per_tensor = keys.get("weight_per_tensor")
    if keys.one_of("weight_block_size", [None, [128, 128]]) and not per_tensor:
        yield Scheme(Layout(_BY_BLOCK, ("weight", "weight_scale_inv")))
    else:
        for role in ("weight_scale", "weight_scale_inv"):
            yield from (Scheme(Layout(each, ("weight", role))) for each in (_BY_TENSOR, _BY_CHANNEL))


def _int4_schemes(keys: Keys, rules: str, layout: Gptq) -> Iterator[Scheme]:
    """The scheme that a config gives, and then those of its `rules` for single modules."""
    usual = keys.get("group_size"), keys.get("bits")
    for pattern, rule in [("", keys), *keys.members(rules).items()]:
        rule.skip("sym", "zero_point")  # the file has the zero points either way
        if rule is not keys and rule.get("bits") in (16, 32):
            rule.skip("data_type", "group_size")
            rule.finish()
            continue
        rule.one_of("bits", [4], usual[1])
        rule.one_of("data_type", ["int", "int_sym", "int_asym"], "int")
        if rule.get("desc_act") and not keys.get("static_groups"):  # with those, the columns stay in order
            raise rule.refusal("desc_act", _ACT_ORDER)
        stored_as = Int4(int(rule.one_of("group_size", Int4.GROUPS, usual[0])), zeros=True)
        targets = () if rule is keys else (pattern, f"re:{pattern.removeprefix('+:')}")
        # AWQ has one way to store zero points, so nothing in its config decides how they are read.
        symmetric = bool(rule.get("sym", keys.get("sym"))) and not isinstance(layout, Awq)
        yield Scheme(replace(layout, format=stored_as), targets, symmetric)
        if rule is not keys:
            rule.finish()


def _version(keys: Keys) -> str | None:
    first, second = (keys.one_of(key, [None, "gptq", "gptq_v2"]) for key in ("checkpoint_format", "format"))
    if first and second and first != second:
        raise InputError(
            f"the quantization_config's checkpoint_format is {first!r}, but its format is {second!r}"
        )
    return first or second


def _gptq(keys: Keys) -> Iterator[Scheme]:
    keys.one_of("pack_dtype", ["int32"], "int32")
    keys.one_of("method", ["gptq"], "gptq")
    layout = Gptq(Int4())
    if _version(keys) != "gptq_v2":
        borrows = "gptqmodel" in str(keys.inner("meta").get("quantizer")).lower()
        layout = replace(layout, less_one="borrowing" if borrows else "wrapping")
    return _int4_schemes(keys, "dynamic", layout)


def _awq(keys: Keys) -> Iterator[Scheme]:
    for key in ("version", "format", "checkpoint_format"):
        keys.one_of(key, ["gemm"], "gemm")
    keys.one_of("pack_dtype", ["int32"], "int32")
    keys.one_of("method", ["awq"], "awq")
    return _int4_schemes(keys, "dynamic", Awq(Int4()))


def _auto_round(keys: Keys) -> Iterator[Scheme]:
    layouts = {
        "auto_round:auto_gptq": Gptq(Int4(), less_one="wrapping"),
        "auto_round:auto_awq": Awq(Int4()),
    }
    layout = layouts[keys.one_of("packing_format", layouts)]
    return _int4_schemes(keys, "extra_config", layout)


def _compressed_tensors(keys: Keys) -> Iterator[Scheme]:
    keys.skip("version")
    keys.one_of("quantization_status", ["compressed", "frozen"], "compressed")
    if keys.inner("sparsity_config").get("format", "dense") != "dense":  # else it only counts zeros
        raise keys.refusal("sparsity_config", "the weights are sparse, which our kernels cannot run")
    overall = keys.get("format")
    for group in keys.members("config_groups").values():
        if group.get("weights"):
            layout, formats = _compressed_layout(group.inner("weights"))
            if group.get("format"):
                group.one_of("format", formats)
            elif overall != "mixed-precision":
                keys.one_of("format", formats)
            targets = group.get("targets", [])
            yield Scheme(layout, tuple(map(str, targets)) if isinstance(targets, list) else ())
        group.skip("format")
        group.finish()


def _compressed_layout(weights: Keys) -> tuple[Layout, list[str]]:
    """The layout for a group's `weights`, and the names that compressed-tensors has for it."""
    weights.one_of("actorder", [None, False, "weight", "static"], meaning=_ACT_ORDER)
    weights.one_of("dynamic", [False], False)
    if weights.one_of("type", ["int", "float"], "int") == "int":
        weights.one_of("num_bits", [4], 8)
        weights.one_of("strategy", ["group"], "group")
        group, zeros = int(weights.one_of("group_size", Int4.GROUPS)), not weights.get("symmetric", True)
        roles = ("weight_packed", "weight_scale", *["weight_zero_point"] * zeros)
        found = Layout(Int4(group, zeros), roles), ["pack-quantized"]
    elif weights.one_of("num_bits", [4, 8], 8) == 4:
        weights.one_of("symmetric", [True], True)
        weights.one_of("group_size", [16])
        weights.one_of("strategy", ["tensor_group"])
        roles = ("weight_packed", "weight_scale", "weight_global_scale")
        found = Layout(Nvfp4(divides=True), roles), ["nvfp4-pack-quantized"]
    else:
        formats = {"block": _BY_BLOCK, "channel": _BY_CHANNEL, "tensor": _BY_TENSOR}
        weights.one_of("symmetric", [True], True)
        strategy = weights.one_of("strategy", formats, "tensor")
        weights.one_of("group_size", [None, -1], meaning="FP8 in groups cannot be loaded")
        weights.one_of("block_structure", [[128, 128]] if strategy == "block" else [None])
        found = Layout(formats[strategy], _SCALED), ["float-quantized", "naive-quantized"]
    weights.finish()
    return found


def _modelopt(keys: Keys) -> Iterator[Scheme]:
    keys.skip("quantization", "config_groups", "group_size")  # the first two repeat the other keys
    mixed = keys.one_of("quant_algo", [*_MODELOPT, "mixed_precision"]) == "mixed_precision"
    layers = keys.members("quantized_layers")
    for rule in layers.values() if mixed else [keys]:
        layout = _MODELOPT[rule.one_of("quant_algo", _MODELOPT)]
        if layout.format != _BY_TENSOR and layout.format != _BY_CHANNEL:
            rule.one_of("group_size", [None, 128 if layout.format == _BY_BLOCK else 16])
        rule.skip("group_size")
        rule.finish()
        yield Scheme(layout)


_METHODS: dict[str, Callable[[Keys], Iterator[Scheme]]] = {
    "fp8": _fp8,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}
