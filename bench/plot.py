"""Draws the results of bench.step against the roof: python -m bench.plot RESULTS.json PICTURE.png."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter


def draw(results: Path, picture: Path) -> None:
    data = json.loads(results.read_text())
    rows = [(name, step) for name, model in data["models"].items() for step in model["steps"]]
    figure = Figure(figsize=(8, 1.2 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for offset, label, prefix, colour, ink in (
        (-0.2, "planned step", "", "#1f6feb", "white"),
        (0.2, "stock graph", "stock_", "#b4bac2", "black"),
    ):
        places, shares = (
            [index + offset for index in range(len(rows))],
            [step[f"{prefix}share"] for _, step in rows],
        )
        bars = axes.barh(places, shares, 0.38, label=label, color=colour)
        times = [f"{step[f'{prefix}us']:,.0f} us" for _, step in rows]
        axes.bar_label(bars, times, label_type="center", color=ink, fontsize=8)
    axes.set_yticks(
        range(len(rows)),
        [f"{name}, batch {step['batch']}, context {step['context']:,}" for name, step in rows],
    )
    axes.set(
        xlim=(0, 1),
        xlabel=f"Share of the roof: {data['roof_gb_per_s']:,} GB/s on {data['environment']['gpu']}",
    )
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    draw(**vars(parser.parse_args()))
