"""One GPU of each architecture that the kernels must compile for."""

from specialized_decode.jit import Gpu

KIB, MIB = 2**10, 2**20
H100 = Gpu("H100", (9, 0), 132, 50 * MIB, 228 * KIB, 227 * KIB, pdl=True, clusters=True)
GPUS = [
    Gpu("A100", (8, 0), 108, 40 * MIB, 164 * KIB, 163 * KIB, pdl=False, clusters=False),
    Gpu("RTX 4090", (8, 9), 128, 72 * MIB, 100 * KIB, 99 * KIB, pdl=False, clusters=False),
    H100,
    Gpu("RTX 5090", (12, 0), 170, 96 * MIB, 100 * KIB, 99 * KIB, pdl=True, clusters=True),
]
