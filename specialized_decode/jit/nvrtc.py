"""One call of NVRTC, here or in a helper process. Threads would gain little: its front end takes a process-wide lock.

A helper runs this file as a script, so it imports nothing of the package, and no torch.
"""

import contextlib
import io
import json
import os
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions


class Job(NamedTuple):
    source: str
    arch: str
    include_folders: list[str]


def version() -> str:
    _, major, minor = nvrtc.nvrtcVersion()
    return f"{major}.{minor}"


def build(job: Job) -> tuple[bytes, str]:
    """The cubin, and the assembler's report of registers and spills."""
    options = ProgramOptions(
        arch=job.arch,
        std="c++17",
        include_path=job.include_folders,
        device_as_default_execution_space=True,
        ptxas_options=["-v"],
        no_cache=True,  # a hit in NVRTC's own cache would leave the log empty
    )
    log = io.StringIO()
    return bytes(Program(job.source, "c++", options).compile("cubin", logs=log).code), log.getvalue()


@contextlib.contextmanager
def helper() -> Iterator[Callable[[Job], bytes | None]]:
    """Builds in a process of its own. A job gives None if it fails, and so does every job if there can be no such process."""
    process = None
    if Path(sys.executable or "").name.startswith("python"):  # an application may embed Python
        with contextlib.suppress(OSError):
            process = subprocess.Popen(
                [sys.executable, "-P", __file__, version()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
            )

    def ask(job: Job) -> bytes | None:
        if process is None or process.stdin is None or process.stdout is None:
            return None
        tag = uuid.uuid4().hex.encode()  # whatever else the process prints must not pass for this job's answer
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
    """A line for each line. The caller's NVRTC may be one that it loaded itself, so the versions must agree."""
    for line in sys.stdin if version() == sys.argv[1] else ():
        (tag, job), cubin = line.split(" ", 1), b""
        with contextlib.suppress(Exception):
            cubin, _ = build(Job(*json.loads(job)))
        print(f"\n{tag} {cubin.hex()} {tag}", flush=True)


if __name__ == "__main__":
    _serve()
