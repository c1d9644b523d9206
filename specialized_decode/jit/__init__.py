"""From csrc to a launch: NVRTC, the cubin cache and the driver. No other package imports `cuda`.

cuda-core has a launch configuration, tensor maps and a program cache, but its release 1.3 refuses to import
beside cuda-bindings older than 12.9.8 or 13.5. torch 2.10 pins 12.9.4, and installing must replace neither.
"""

from .compiler import Kernel, Struct, compile_all, nvrtc_version, source_digest, source_of
from .driver import Gpu, compiling, create_stream, driver_version, gpu_of, launch, load, tensor_map
from .memory import allocatable_bytes, free_bytes

__all__ = [
    "Gpu",
    "Kernel",
    "Struct",
    "allocatable_bytes",
    "compile_all",
    "compiling",
    "create_stream",
    "driver_version",
    "free_bytes",
    "gpu_of",
    "launch",
    "load",
    "nvrtc_version",
    "source_digest",
    "source_of",
    "tensor_map",
]
