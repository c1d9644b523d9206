"""Runs Python in a process whose memory and time are capped, so that a missing limit fails only its test."""

import os
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).parent.parent
_KIBIBYTES = 4 * 2**20
_SECONDS = 240


def python(*arguments, **options):
    """The finished process, without a GPU. Its output is captured unless `options` say otherwise."""
    shell = ["bash", "-c", f'ulimit -d {_KIBIBYTES} && exec "$@"', "capped"]
    environment = os.environ | {"PYTHONPATH": str(_ROOT), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    environment.pop("PYTHONUNBUFFERED", None)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    line = [*shell, sys.executable, *map(str, arguments)]
    return subprocess.run(
        line, cwd=_ROOT, env=environment, timeout=_SECONDS, text=True, check=False, **streams
    )


def command(*arguments, **options):
    return python("-m", "specialized_decode", *arguments, **options)
