"""Reads a `quantization_config` into the encoding of each module. A method is one entry here."""

from collections.abc import Callable

from ..encodings import uncountable
from ..fields import Fields
from ..matching import Matcher
from . import uniform
from .auto_round import auto_round
from .compressed_tensors import compressed_tensors
from .gptq import gptq
from .modelopt import modelopt
from .scheme import Scheme

_METHODS: dict[str, Callable[[Fields, Matcher], Scheme]] = {
    "auto-round": auto_round,
    "awq": uniform.awq,
    "bitsandbytes": uniform.bitsandbytes,
    "compressed-tensors": compressed_tensors,
    "fp8": uniform.fp8,
    "gptq": gptq,
    "modelopt": modelopt,
    "mxfp4": uniform.mxfp4,
}


def read_scheme(config: Fields, matcher: Matcher) -> Scheme:
    if (method := str(config.get("quant_method")).lower()) not in _METHODS:
        raise uncountable(f"the quant_method {method:.40}: the known ones are {', '.join(_METHODS)}")
    return _METHODS[method](config, matcher)
