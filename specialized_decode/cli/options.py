"""What the commands share. Each imports torch only when it runs, so that `--help` is quick."""

import sys
from typing import Annotated

import typer

from ..errors import InputError

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub name, a folder, a config.json or a preset such as qwen3.5-4b.")
]
RandomWeights = Annotated[bool, typer.Option("--random-weights", help="Run at full size with random weights and no download.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Let the model run its own Python code.")]
Json = Annotated[bool, typer.Option("--json", help="Write the result as JSON.")]


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def parse_counts(text: str, option: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{option} takes integers with commas between them, such as 1,2,4, not {text!r}") from None
