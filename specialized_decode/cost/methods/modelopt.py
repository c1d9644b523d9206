"""ModelOpt: one `quant_algo`, or with `MIXED_PRECISION` one for each of its `quantized_layers`."""

import re

from ..encodings import MXFP4, NVFP4, WHOLE, Grouped, uncountable
from ..fields import Fields
from ..matching import Matcher, Names
from ..modules import EMBEDDING, Module
from .scheme import Scheme, in_layers

_ALGORITHMS = {
    "FP8": Grouped(8, 32, WHOLE, WHOLE),
    "FP8_PER_CHANNEL_PER_TOKEN": Grouped(8, 32),
    "FP8_PB_WO": Grouped(8, 32, 128, 128),
    "MXFP8": Grouped(8, 8, 32),
    "MXFP4": MXFP4,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+\.")


def _encoding(config: Fields, where: str = "") -> Grouped:
    if (algorithm := str(config.get("quant_algo")).upper()) not in _ALGORITHMS:
        known = ", ".join(_ALGORITHMS)
        raise uncountable(f"modelopt's quant_algo {algorithm:.40}{where}: the known ones are {known}")
    return _ALGORITHMS[algorithm]


def _fused(module: Module) -> Module:
    """An expert's projection as a part of the tensor that holds it for all experts."""
    names = [_EXPERT_NUMBER.sub("", name) for name in module.names]
    return Module((*names, *(re.sub(r"(gate|up)_proj$", "gate_up_proj", name) for name in names)))


def modelopt(config: Fields, matcher: Matcher) -> Scheme:
    """An entry is read only if it takes a module, so those of a vision tower or a draft head may be any."""
    if str(config.get("quant_algo")).upper() != "MIXED_PRECISION":
        return in_layers(_encoding(config))
    if not (entries := config.named("quantized_layers")):
        raise uncountable("modelopt's MIXED_PRECISION but no quantized_layers")
    names = Names({name: name for name in entries}, matcher)
    if name := names.find(EMBEDDING):
        raise uncountable(f"a quantized embedding table, {name:.80}")

    def encoding(module: Module) -> Grouped | None:
        name = names.find(module) or (names.find(_fused(module)) if module.is_expert else None)
        if name is None:
            return None
        return _encoding(Fields(entries[name], f"{name:.80} in quantized_layers"), f" for {name:.80}")

    return Scheme(encoding, "quantized_layers")
