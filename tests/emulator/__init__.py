"""Runs the CUDA kernels on a CPU, behind the real launchers, so that CI checks their logic. See ptx.cuh."""

import ctypes
import functools
import struct
import subprocess
import tempfile
from pathlib import Path

from specialized_decode import jit
from specialized_decode.jit.compiler import source_folder

# Few SMs, so that small inputs already make blocks take several tiles.
GPU = jit.Gpu("emulator", (9, 0), 8, 2**20, 228 * 1024, 227 * 1024, pdl=True, clusters=True)

_ENTRY = """
static Params params;
extern "C" int run(const void* p, unsigned x, unsigned y, unsigned z, unsigned cluster) {
  memcpy(&params, p, sizeof params);
  return emulator::run([] { %s(params); }, {x, y, z}, kThreads, cluster, kSharedBytes);
}
"""


@functools.cache
def _build(kernel):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernel.so"
        flags = [
            "-std=c++17",
            "-O1",
            "-w",
            "-shared",
            "-fPIC",
            "-fno-strict-aliasing",
            "-fno-gnu-unique",
            "-Wl,-Bsymbolic",
        ]
        checks = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
        command = [
            "g++",
            *flags,
            *checks,
            "-I",
            Path(__file__).parent,
            "-I",
            source_folder(),
            "-xc++",
            "-",
            "-o",
            library,
        ]
        built = subprocess.run(
            command, input=kernel.source + _ENTRY % kernel.entry, text=True, capture_output=True, check=False
        )
        assert built.returncode == 0, built.stderr
        return ctypes.CDLL(str(library))


def tensor_map(matrix, rows, panels, line_bytes=128):
    size, pitch = matrix.shape[1] * matrix.itemsize, matrix.stride(0) * matrix.itemsize
    return struct.pack(
        "7q72x", matrix.data_ptr(), len(matrix), size // line_bytes, pitch, rows, panels, line_bytes
    )


def launch(kernel, params, grid, device, *, overlap=True, footprint=0):
    status = _build(kernel).run(ctypes.byref(params), *(*grid, 1, 1)[:3], kernel.cluster)
    assert status == 0, f"{kernel.entry}: {'deadlock' if status == 1 else 'misaligned copy'}"
