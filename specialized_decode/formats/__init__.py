"""How weights are stored. A format is one class here, and the header of its name in csrc/formats.

Plans and the roofline load without torch, so a format imports it only to dequantize.
"""

from .base import PANEL_K, Format, Stored, Weight
from .bf16 import Bf16
from .packed import Packed12

__all__ = ["FORMATS", "PANEL_K", "Bf16", "Format", "Packed12", "Stored", "Weight"]

FORMATS: tuple[type[Format], ...] = (Bf16, Packed12)
