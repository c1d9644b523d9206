"""The command line. Results go to standard output; progress, warnings and errors to standard error."""

import os
import sys
import warnings

import typer

from .. import __version__
from ..errors import Error, first_line
from .bench import bench
from .doctor import doctor
from .dump import dump
from .generate import generate
from .options import say
from .plan import plan
from .roofline import roofline
from .score import score

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(generate)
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


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        sys.exit(app(prog_name="specialized-decode", standalone_mode=False))
    except Error as error:
        message, status = first_line(error), 1
    except (typer.Abort, KeyboardInterrupt):
        message, status = "interrupted", 130
    except Exception as error:
        if hasattr(error, "format_message"):  # click's usage errors; typer may bring its own copy of click
            if "\n" in error.format_message():  # the help, for want of arguments
                sys.exit(error.format_message())
            message, status = error.format_message(), 2
        elif type(error).__name__ == "OutOfMemoryError":
            message, status = first_line(error).split(". If ")[0], 1
        else:
            raise
    say(f"error: {message}")
    sys.exit(status)
