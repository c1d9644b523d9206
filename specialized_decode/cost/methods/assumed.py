"""The formats that `--format` assumes for a model that is not quantized."""

from ...errors import InputError
from ...formats import Fp8, Int4, Nvfp4
from ..fields import shown
from .scheme import Scheme

FORMATS = {
    "fp8": Fp8(scale_rows=128, by_block=True, scale_dtype="float32"),
    "int4": Int4(group=128, zeros=False, scale_dtype="bfloat16"),
    "nvfp4": Nvfp4(),
}
# As in Qwen's FP8 releases. Convs, routers and the shared expert's gate are never counted as quantized.
_KEPT = ("lm_head", "in_proj_a", "in_proj_b", "in_proj_ba")


def assumed(name: object) -> Scheme:
    if not isinstance(name, str) or name not in FORMATS:
        raise InputError(f"format must be one of {', '.join(FORMATS)}, not {shown(name)}")
    encoding = FORMATS[name]
    return Scheme(lambda module: None if module.last_part in _KEPT else encoding)
