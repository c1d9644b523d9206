"""One call of NVRTC, here or in a helper process.

Threads would gain little: its front end takes a process-wide lock.

A helper runs this file as a script, so it imports nothing of the package, and no torch.
"""

import contextlib
import json
import os
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

_FIRST_WITH_A_CACHE = (12, 9)


class Job(NamedTuple):
    source: str
    arch: str
    include_folders: list[str]


def _api() -> Any:
    """NVRTC's API. It is imported at its first use, so that the package loads without cuda-bindings."""
    from cuda.bindings import nvrtc

    return nvrtc


def _call(name: str, *arguments: Any) -> list[Any]:
    """What a function of NVRTC gives, after its status."""
    status, *values = getattr(_api(), name)(*arguments)
    if status.value:
        raise RuntimeError(f"{name} failed with {status.name}")
    return values


def _read(what: str, program: Any) -> bytes:
    (size,) = _call(f"nvrtcGet{what}Size", program)
    _call(f"nvrtcGet{what}", program, content := bytearray(size))
    return bytes(content)


def version() -> str:
    return "{}.{}".format(*_call("nvrtcVersion"))


def architectures() -> list[str]:
    (numbers,) = _call("nvrtcGetSupportedArchs")
    return [f"sm_{number}" for number in numbers]


def build(job: Job) -> tuple[bytes, str]:
    """The cubin, and the assembler's report of registers and spills.

    A failure's `RuntimeError` holds the log.
    """
    options = [f"--gpu-architecture={job.arch}", "--std=c++17", "--device-as-default-execution-space"]
    options += ["--ptxas-options=-v", *(f"--include-path={folder}" for folder in job.include_folders)]
    if tuple(_call("nvrtcVersion")) >= _FIRST_WITH_A_CACHE:
        options.append("--no-cache")  # a hit in NVRTC's own cache would leave the log empty
    (program,) = _call("nvrtcCreateProgram", job.source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = _api().nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])
        log = _read("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
        if status.value:
            raise RuntimeError(f"{status.name}\n{log}")
        return _read("CUBIN", program), log
    finally:
        _call("nvrtcDestroyProgram", program)


@contextlib.contextmanager
def helper() -> Iterator[Callable[[Job], bytes | None]]:
    """Builds in a process of its own.

    A job gives None if it fails, and so does every job if there can be no such process.
    """
    process = None
    if Path(sys.executable or "").name.startswith("python"):  # an application may embed Python
        with contextlib.suppress(OSError):
            process = subprocess.Popen(
                [sys.executable, "-P", __file__, version()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
            )

    def ask(job: Job) -> bytes | None:
        if process is None or process.stdin is None or process.stdout is None:
            return None
        tag = (
            uuid.uuid4().hex.encode()
        )  # whatever else the process prints must not pass for this job's answer
        try:
            process.stdin.write(tag + b" " + json.dumps(job).encode() + b"\n")
            process.stdin.flush()
            answer = next((line.split() for line in process.stdout if line.startswith(tag)), [])
            return bytes.fromhex(answer[1].decode()) if answer[2:] == [tag] else None
        except (OSError, ValueError):
            return None

    try:
        yield ask
    finally:
        if process is not None:
            with contextlib.suppress(OSError), process:
                process.kill()


def _serve() -> None:
    """A line for each line.

    The caller's NVRTC may be one that it loaded itself, so the versions must agree.
    """
    for line in sys.stdin if version() == sys.argv[1] else ():
        (tag, job), cubin = line.split(" ", 1), b""
        with contextlib.suppress(Exception):
            cubin, _ = build(Job(*json.loads(job)))
        print(f"\n{tag} {cubin.hex()} {tag}", flush=True)


if __name__ == "__main__":
    _serve()
