"""What the benchmarks share: their command line, and JSON that says where it was measured."""

import argparse
import datetime
import json
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers

from specialized_decode.planner.store import environment_of

from .peers import FLA, VLLM


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--output", type=Path, help="where to write the JSON, instead of standard output")
    return made


def gpu() -> torch.device:
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a GPU")
    return torch.device("cuda", torch.cuda.current_device())


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def checked_distance(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Stops the benchmark if two steps disagree.

    BF16 rounding adds up over many random layers; unrelated logits are 1.4 apart.
    """
    if not (distance := float((logits - expected).norm() / expected.norm())) < 0.25:
        sys.exit(f"the two steps disagree: their logits are {distance:.3f} apart")
    return distance


class Clock:
    """A streamer that notes when each token arrives. The first time is the prompt's."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def shown(row: dict[str, Any]) -> dict[str, Any]:
    """Prints a row's figures as progress, and passes it on."""
    print(
        *(f"{key}={value}" for key, value in row.items() if not isinstance(value, dict | list)),
        file=sys.stderr,
        flush=True,
    )
    return row


def write(results: dict[str, Any], output: Path | None) -> None:
    versions = {"transformers": transformers.__version__, "vllm": VLLM, "fla": FLA}
    where = {
        "date": datetime.date.today().isoformat(),
        "environment": asdict(environment_of(gpu())) | versions,
    }
    text = json.dumps(where | results, indent=1) + "\n"
    output.write_text(text) if output else print(text, end="")
