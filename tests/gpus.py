"""`GPUS` has one of each architecture that the kernels must compile for.

The others lend their limits to tests.
"""

from specialized_decode.jit import Gpu

KIB, MIB = 2**10, 2**20
H100 = Gpu("H100", (9, 0), 132, 50 * MIB, 228 * KIB, 227 * KIB, pdl=True, clusters=True)
RTX_5090 = Gpu("RTX 5090", (12, 0), 170, 96 * MIB, 100 * KIB, 99 * KIB, pdl=True, clusters=True)
GPUS = [
    Gpu("A100", (8, 0), 108, 40 * MIB, 164 * KIB, 163 * KIB, pdl=False, clusters=False),
    Gpu("RTX 4090", (8, 9), 128, 72 * MIB, 100 * KIB, 99 * KIB, pdl=False, clusters=False),
    H100,
    RTX_5090,
]

RTX_5070 = Gpu("RTX 5070", (12, 0), 48, 48 * MIB, 100 * KIB, 99 * KIB, pdl=True, clusters=True)
RTX_5080 = Gpu("RTX 5080", (12, 0), 84, 64 * MIB, 100 * KIB, 99 * KIB, pdl=True, clusters=True)
SPARK = Gpu("GB10", (12, 1), 48, 24 * MIB, 100 * KIB, 99 * KIB, pdl=True, clusters=True, unified_memory=True)
B200 = Gpu("B200", (10, 0), 148, 126 * MIB, 228 * KIB, 227 * KIB, pdl=True, clusters=True)
