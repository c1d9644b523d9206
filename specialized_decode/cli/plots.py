"""Draws `bench`'s result: for each operation, time against token count, above the time at the roof."""

import importlib.util
import io
from pathlib import Path
from typing import Any

from .._files import write_atomically
from ..errors import InputError
from .options import writing


def check(path: Path) -> None:
    """Checks that a plot can be written there, before anything is measured."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot takes a .png, .svg or .pdf file, not {path}")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: its folder does not exist")
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("--plot needs matplotlib: pip install matplotlib")


def draw(result: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in result["rows"] if row["planned"] and row["us"]]
    operations = list(dict.fromkeys(row["operation"] for row in rows))
    columns = min(3, len(operations))
    lines = -(-len(operations) // columns)
    figure = Figure(figsize=(max(6, 3.6 * columns), 0.6 + 2.6 * lines), layout="constrained")
    figure.suptitle(f"{result['title']} on {result['environment']['gpu']}", parse_math=False)
    for index, operation in enumerate(operations):
        own, axes = (
            [row for row in rows if row["operation"] == operation],
            figure.add_subplot(lines, columns, index + 1),
        )
        counts = [str(row["tokens"]) for row in own]
        if own[0]["stock_us"]:
            axes.plot(counts, [row["stock_us"] for row in own], "s-", color="#e69f00", label="stock")
        axes.plot(counts, [row["us"] for row in own], "o-", color="#0072b2", label="planned")
        axes.plot(
            counts,
            [row["bytes"] / result["roof_gb_per_s"] / 1e3 for row in own],
            "_--",
            color="grey",
            label="at the roof",
        )
        axes.set(title=operation, xlabel="tokens", ylabel="µs", ylim=(0, axes.get_ylim()[1] * 1.1))
    figure.axes[0].legend(frameon=False)
    figure.savefig(image := io.BytesIO(), format=path.suffix[1:].lower(), dpi=110)
    with writing(path):
        write_atomically(path, image.getvalue())
