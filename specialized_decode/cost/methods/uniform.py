"""The methods that have one encoding for the whole model."""

from ..encodings import MXFP4, WHOLE, Grouped, block_size, group_size
from ..fields import Fields
from ..matching import Matcher
from ..modules import Module
from .scheme import Scheme, in_layers

SEPARATE_EXPERTS = "separate_experts"  # our own flag in a quantization_config: each expert is a module


def fp8(config: Fields, _: Matcher) -> Scheme:
    block = block_size(config, "weight_block_size") if config.get("weight_block_size") else (WHOLE, WHOLE)
    return in_layers(Grouped(8, 32, *block))


def awq(config: Fields, _: Matcher) -> Scheme:
    bits = config.size("bits", 4)
    return in_layers(Grouped(bits, 16 + bits, group_size(config, 128)))


def mxfp4(config: Fields, _: Matcher) -> Scheme:
    return Scheme(lambda module: MXFP4 if module.is_expert else None)


def bitsandbytes(config: Fields, _: Matcher) -> Scheme:
    """bitsandbytes replaces `nn.Linear` alone, which fused experts are not.

    A skip list replaces the default one, the head.
    """
    scale_bits = 8 + 32 / 256 if config.flag("bnb_4bit_use_double_quant") else 32
    stored = Grouped(8, 32) if config.flag("load_in_8bit") else Grouped(4, scale_bits, 64)

    def encoding(module: Module) -> Grouped | None:
        if module.is_head and config.get("llm_int8_skip_modules") is None:
            return None
        return None if module.is_expert and not config.flag(SEPARATE_EXPERTS) else stored

    return Scheme(encoding)
