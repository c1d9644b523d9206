"""The command line. Results go to standard output; progress, warnings and errors to standard error."""

import os
import sys
import traceback
import warnings

import typer

from .. import __version__
from ..errors import Error, InputError, PlanError, first_line, is_out_of_memory
from .bench import bench
from .chat import chat
from .doctor import doctor
from .dump import dump
from .generate import generate
from .plan import plan
from .roofline import roofline
from .score import score
from .serve import serve
from .terminal import OutputError, guarded, say

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command()(generate)
app.command()(chat)
app.command()(serve)
app.command()(score)
app.command()(plan)
app.command()(bench)
app.command()(dump)
app.command()(doctor)
app.command()(roofline)


@app.callback(invoke_without_command=True)
def _root(version: bool = typer.Option(False, "--version", help="Show the version.")) -> None:
    """Low-latency LLM decoding on NVIDIA GPUs."""
    if version:
        print(__version__)
        raise typer.Exit


def _explained(error: Exception) -> tuple[list[str], int]:
    """The lines to show for an error, and the exit status."""
    if isinstance(error, OutputError):
        return [f"error: cannot write to standard output: {error}"], 1
    if isinstance(error, InputError | PlanError):  # a line break in these is part of a name
        return [f"error: {error}"], 1
    if isinstance(error, Error):
        return [f"error: {first_line(error)}"], 1
    if is_out_of_memory(error):
        return [f"error: {first_line(error).split('. If ')[0] if str(error) else 'out of memory'}"], 1
    if hasattr(error, "format_message"):  # click's usage errors; typer may bring its own copy of click
        message = error.format_message()
        is_help = message.startswith("Usage:")  # for want of arguments
        return (message.split("\n"), 1) if is_help else ([f"error: {message}"], 2)
    return "".join(traceback.format_exception(error)).rstrip().split("\n"), 1


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: say(*f"warning: {message}".split("\n"))
    if sys.stderr is None or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with guarded():
            sys.exit(app(prog_name="specialized-decode", standalone_mode=False))
    except (typer.Abort, KeyboardInterrupt):
        lines, status = ["error: interrupted"], 130
    except Exception as error:
        lines, status = _explained(error)
    say(*lines)
    sys.exit(status)
