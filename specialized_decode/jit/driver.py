"""Loads cubins into torch's context and launches them on torch's current stream."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import KernelError
from .bindings import driver
from .compiler import Kernel, compile_all, cubin_of
from .streams import stream_handle


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    sms: int
    l2_bytes: int
    shared_per_sm: int
    shared_per_block: int
    pdl: bool
    clusters: bool
    unified_memory: bool = False  # it shares the CPU's

    @property
    def arch(self) -> str:
        return "sm_{}{}".format(*self.capability)

    @property
    def tma(self) -> bool:
        """Whether the tactics on the copy engine and wgmma are offered.

        Later GPUs have the engine too, but are untried.
        """
        return self.clusters and self.capability == (9, 0)


def check_all(result: tuple[Any, ...], doing: str) -> list[Any]:
    """What a driver call gave, after its status."""
    status, *values = result
    if status != driver.CUresult.CUDA_SUCCESS:
        raise KernelError(f"{doing} failed with {status.name}")
    return values


def check(result: tuple[Any, ...], doing: str) -> Any:
    return values[0] if (values := check_all(result, doing)) else None


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    found: Any = torch.cuda.get_device_properties(device)
    return Gpu(
        name=found.name,
        capability=(found.major, found.minor),
        sms=found.multi_processor_count,
        l2_bytes=found.L2_cache_size,
        shared_per_sm=found.shared_memory_per_multiprocessor,
        shared_per_block=found.shared_memory_per_block_optin,
        pdl=found.major >= 9,
        clusters=found.major >= 9,
        unified_memory=bool(found.is_integrated),
    )


def driver_version() -> str:
    version = check(driver.cuDriverGetVersion(), "asking for the driver's version")
    return f"{version // 1000}.{version % 1000 // 10}"


@functools.cache
def _primary_context(device: torch.device) -> Any:
    torch.cuda.init()
    handle = check(driver.cuDeviceGet(device.index), f"opening {device}")
    return check(driver.cuDevicePrimaryCtxRetain(handle), f"opening {device}")


class Context:
    """Enters a device's. A new thread has no current context, and the current one may be another GPU's."""

    def __init__(self, device: torch.device) -> None:
        self._handle = _primary_context(device)

    def __enter__(self) -> None:
        check(driver.cuCtxPushCurrent(self._handle), "entering a GPU's context")

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()


def tensor_map(matrix: torch.Tensor, rows: int, panels: int, line_bytes: int = 128) -> bytes:
    """Describes a matrix to the copy engine, in swizzled boxes of `panels` times `rows` by `line_bytes`."""
    size, pitch = matrix.shape[1] * matrix.itemsize, matrix.stride(0) * matrix.itemsize
    sizes = line_bytes, len(matrix), size // line_bytes
    strides = pitch if len(matrix) > 1 else size, line_bytes
    with Context(matrix.device):
        result = driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            3,
            matrix.data_ptr(),
            [*map(driver.cuuint64_t, sizes)],
            [*map(driver.cuuint64_t, strides)],
            [*map(driver.cuuint32_t, (line_bytes, rows, panels))],
            [*map(driver.cuuint32_t, (1, 1, 1))],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{line_bytes}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(check(result, "describing a matrix to the copy engine").getPtr(), 128)


def create_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream that nobody else has: torch hands out the same 32 in turn. It is never destroyed."""
    with Context(device):
        handle = check(
            driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING), "creating a stream"
        )
    return torch.cuda.ExternalStream(int(handle), device)


@functools.cache
def load(kernel: Kernel, device: torch.device) -> Any:
    """The kernel's function. Its module is never unloaded, since any graph may hold it."""
    gpu, doing = gpu_of(device), f"loading {kernel.entry}"
    cubin, attribute = cubin_of(kernel, gpu.arch), driver.CUfunction_attribute
    with Context(device):
        module = check(driver.cuModuleLoadData(cubin), doing)
        function = check(driver.cuModuleGetFunction(module, kernel.entry.encode()), doing)
        for name, value in [
            (attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, gpu.shared_per_block),
            # Kernels that divide an SM's memory differently between L1 and shared cannot overlap on it.
            (attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
        ]:
            check(driver.cuFuncSetAttribute(function, name, value), doing)
    return function


@functools.cache
def _attributes(overlaps: bool, cluster: int) -> list[Any]:
    attributes = []
    if overlaps:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    if cluster > 1:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
    return attributes


class _Gathered(threading.local):
    kernels: set[Kernel] | None = None


_gathered = _Gathered()


@contextlib.contextmanager
def compiling(device: torch.device) -> Iterator[None]:
    """What this thread launches inside is not run, but compiled on every core at the end."""
    _gathered.kernels = kernels = set[Kernel]()
    try:
        yield
    finally:
        _gathered.kernels = None
    compile_all(kernels, gpu_of(device).arch)


def launch(
    kernel: Kernel,
    params: ctypes.Structure,
    grid: tuple[int, ...],
    device: torch.device,
    *,
    overlap: bool = True,
    footprint: int = 0,
) -> None:
    """`overlap` lets the kernel start before the previous one ends, by PDL.

    `footprint` pads its shared memory.
    """
    if _gathered.kernels is not None:
        _gathered.kernels.add(kernel)
        return
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes = max(kernel.shared_bytes, footprint)
    attributes = _attributes(overlap and gpu_of(device).pdl, kernel.cluster)
    config.hStream = driver.CUstream(stream_handle(device))
    config.attrs, config.numAttrs = attributes, len(attributes)
    function, arguments = load(kernel, device), (ctypes.c_void_p * 1)(ctypes.addressof(params))
    with Context(device):
        check(
            driver.cuLaunchKernelEx(config, function, ctypes.addressof(arguments), 0),
            f"launching {kernel.entry}",
        )
