"""Says where a capture broke, from the exception's own traceback."""

import linecache
import traceback
from pathlib import Path

import torch
from torch import nn

from ..errors import first_line

_NOT_THE_HOSTS = tuple(f"{folder}/" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))


def blame(error: BaseException) -> str:
    """The innermost module, by its name in the outermost; the host's line that was running; and what went
    wrong.
    """
    frames = list(traceback.walk_tb(error.__traceback__))
    modules = [found for frame, _ in frames if isinstance(found := frame.f_locals.get("self"), nn.Module)]
    lines = [
        (frame.f_code.co_filename, line)
        for frame, line in frames
        if not frame.f_code.co_filename.startswith(_NOT_THE_HOSTS)
    ]
    place = []
    if modules:
        name = next((name for name, module in modules[0].named_modules() if module is modules[-1]), "")
        place.append(
            f"in {name} ({type(modules[-1]).__name__})" if name else f"in {type(modules[-1]).__name__}"
        )
    if lines:
        file, number = lines[-1]
        source = linecache.getline(file, number).strip()
        place.append(f"at {Path(file).name}:{number}" + (f", `{source}`" if source else ""))
    return f"{' '.join(place)}: {first_line(error)}" if place else f"as it ended: {first_line(error)}"
