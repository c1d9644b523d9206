"""How weights are stored. A format is one class here, and the header of its name in csrc/formats.

Plans and the roofline load without torch, so a format imports it only to dequantize.
"""

from .base import PANEL_K, Format, Stored, Weight, check_stored
from .bf16 import Bf16
from .fp8 import Fp8
from .int4 import Int4
from .nvfp4 import Nvfp4
from .packed import Packed12
from .quantized import Quantized

__all__ = [
    "FORMATS",
    "PANEL_K",
    "Bf16",
    "Format",
    "Fp8",
    "Int4",
    "Nvfp4",
    "Packed12",
    "Quantized",
    "Stored",
    "Weight",
    "check_stored",
]

FORMATS: tuple[type[Format], ...] = (Bf16, Packed12, Fp8, Int4, Nvfp4)
