"""What the commands share. Each imports torch only when it runs, so that `--help` is quick."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table

from .. import limits
from ..cost.methods.assumed import FORMATS
from ..errors import InputError, printable
from ..sampling_params import SamplingParams
from .terminal import Output

_SAMPLING = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "seed"


def _known_format(name: str | None) -> str | None:
    if name not in (None, *FORMATS):
        raise InputError(f"--format must be one of {', '.join(FORMATS)}, not {name!r:.40}")
    return name


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A hub name, a model's or a LoRA's folder, a config.json, or a preset such as qwen3.5-4b.",
    ),
]
RandomWeights = Annotated[
    bool, typer.Option("--random-weights", help="Run at full size with random weights and no download.")
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Let the model run its own Python code.")
]
PlanFile = Annotated[Path | None, typer.Option("--plan", help="A saved plan.")]
Context = Annotated[int, typer.Option("--context", min=1, help="The tokens that each sequence holds.")]
PackWeights = Annotated[
    bool, typer.Option("--pack-weights", help="Decode from a lossless 12-bit copy of the weights.")
]
WeightFormat = Annotated[
    str | None,
    typer.Option(
        "--format", help=f"Draw the random weights in one of {', '.join(FORMATS)}.", callback=_known_format
    ),
]
Verify = Annotated[
    int,
    typer.Option(
        "--verify", help="Take a verify step, of 2, 4, 8 or 16 tokens for each sequence.", show_default=False
    ),
]
Draft = Annotated[
    str,
    typer.Option(
        "--draft",
        metavar="auto|mtp|none|FOLDER_OR_NAME",
        help="Who drafts tokens: the model's MTP head, nobody, or a DFlash drafter.",
    ),
]
DraftTokens = Annotated[
    int | None, typer.Option("--draft-tokens", min=1, max=15, help="The drafts of each round.")
]
System = Annotated[str | None, typer.Option("--system", help="A system prompt.")]
Thinking = Annotated[
    bool | None, typer.Option("--thinking/--no-thinking", help="By default, as the chat template has it.")
]
Temperature = Annotated[float | None, typer.Option("--temperature", help="0 is greedy.")]
TopK = Annotated[int | None, typer.Option("--top-k", help="Sample among so many tokens; 0 keeps all.")]
TopP = Annotated[float | None, typer.Option("--top-p", help="Sample among this share of the probability.")]
MinP = Annotated[float | None, typer.Option("--min-p", help="Leave out tokens below this share of the best.")]
RepetitionPenalty = Annotated[
    float | None, typer.Option("--repetition-penalty", help="Above 1, on tokens that have occurred.")
]
PresencePenalty = Annotated[
    float | None, typer.Option("--presence-penalty", help="Taken from the logits of generated tokens.")
]
Seed = Annotated[int | None, typer.Option("--seed", min=0, max=2**63 - 1, help="Repeats a sampled text.")]
Json = Annotated[bool, typer.Option("--json", help="Write the result as JSON.")]


def as_text(content: bytes, what: str) -> str:
    limits.SEQUENCE_TEXT.check(len(content), what)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{what} is not valid UTF-8") from None


def opening_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": as_text(os.fsencode(system), "--system")}]


def parse_sampling(*values: float | None) -> dict[str, Any]:
    """Those of `_SAMPLING` that are given, once they are known to be valid."""
    given: dict[str, Any] = {name: x for name, x in zip(_SAMPLING, values, strict=True) if x is not None}
    SamplingParams(**given)
    return given


def parse_counts(text: str, option: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise InputError(
            f"{option} takes integers with commas between them, such as 1,2,4, not {text!r}"
        ) from None


def parse_width(verify: int) -> int:
    """The tokens of each sequence."""
    if verify not in (0, 2, 4, 8, 16):
        raise InputError(f"--verify must be 2, 4, 8 or 16, not {verify}")
    return verify or 1


def parse_draft(draft: str, depth: int | None, beside: Mapping[str, object] | None = None) -> str | None:
    """None for no drafter. `beside` has the values of the options that cannot go with one."""
    if not draft:
        raise InputError("--draft takes auto, mtp, none, or a DFlash drafter's folder or name")
    if draft == "none":
        if depth is not None:
            raise InputError("--draft-tokens needs a drafter: add --draft mtp, or name a DFlash drafter")
        return None
    if given := [option for option, value in (beside or {}).items() if value]:
        raise InputError(f"--draft takes a whole round, which {given[0]} does not apply to")
    return draft


class _TextTable(Table):
    """A table whose cells stay text. Only its styles are escape codes."""

    def add_row(self, *cells: Any, **options: Any) -> None:
        super().add_row(*(printable(cell or "") for cell in cells), **options)


def new_table(*names: str, figures: tuple[str, ...]) -> Table:
    columns = (Column(name, justify="right") for name in figures)
    return _TextTable(*names, *columns, box=None, pad_edge=False)


def show(table: Table) -> None:
    """Prints a table at its full width, whatever the terminal's: a wrapped line is better than a figure cut
    short.
    """
    text, styled = io.StringIO(), sys.stdout.isatty()
    console = Console(file=text, force_terminal=styled, width=400, markup=False, emoji=False, highlight=False)
    console.print(table, crop=False)
    write = sys.stdout.write_styled if isinstance(sys.stdout, Output) else sys.stdout.write
    write(text.getvalue())


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
