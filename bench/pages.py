"""Lays out registered tables in Markdown, and puts them between the marks of a page."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "bench/results"

Run = dict[str, Any]  # one result file
Rows = Iterable[dict[str, object]]  # cells by heading; a row may lack some
Table = Callable[[Run], Rows]

_TABLES: dict[str, tuple[str, Table, bool]] = {}
_BLOCK = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_CAPTION_FACTS = {
    "roof_gb_per_s": "with a memory roof of {:,} GB/s",
    "cpus": "with {} CPU cores",
    "one_look_us": "where one check takes {:,} us of the CPU",
}


def table(benchmark: str, *, joined: bool = False) -> Callable[[Table], Table]:
    """Registers a table, which is written once for each CARD-BENCHMARK.json and CARD-BENCHMARK-MORE.json.

    One that compares nothing across rows may be `joined`: a card's files then share it, and so do rows
    that begin alike.
    """

    def register(rows: Table) -> Table:
        _TABLES[rows.__name__] = benchmark, rows, joined
        return rows

    return register


def rewritten(page: str, results: Path = RESULTS) -> str:
    """Gives the text of a page with each of its tables written anew."""
    return _BLOCK.sub(lambda block: f"{block[1]}{_tables(block[2], results)}\n{block[3]}", page)


def _tables(name: str, results: Path) -> str:
    benchmark, rows, joined = _TABLES[name]
    paths = [path for path in results.glob("*.json") if re.fullmatch(rf"\w+-{benchmark}(-.+)?", path.stem)]
    if not paths:
        raise FileNotFoundError(f"the table {name} needs a CARD-{benchmark}.json in {results}")
    runs = (json.loads(path.read_text()) for path in sorted(paths, key=lambda path: path.stem))
    if not joined:
        return "\n".join(f"{_caption(run)}\n\n{_markdown(rows(run))}" for run in runs)
    cards: dict[str, list[dict[str, object]]] = {}
    for run in runs:
        cards.setdefault(run["environment"]["gpu"], []).extend(rows(run))
    return "\n".join(f"On the {card}:\n\n{_markdown(_joined(own))}" for card, own in cards.items() if own)


def _joined(rows: list[dict[str, object]]) -> Rows:
    heading = next(iter(rows[0]))
    return pivot(heading, ((row[heading], *cell) for row in rows for cell in row.items()))


def _caption(run: Run) -> str:
    subject = f"{title(run['model'])} on" if "model" in run else "On"
    facts = "".join(f", {text.format(run[key])}" for key, text in _CAPTION_FACTS.items() if key in run)
    return f"{subject} one {run['environment']['gpu']}{facts}:"


def _markdown(rows: Rows) -> str:
    """Lays rows out as a table. Numbers are rounded to whole ones, so a row formats any other itself."""
    rows = list(rows)
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    cells = [[_cell(row.get(heading, "")) for heading in headings] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in (headings, ["---"] * len(headings), *cells))


def _cell(value: object) -> str:
    return f"{value:,.0f}" if isinstance(value, int | float) else str(value)


def pivot(heading: str, cells: Iterable[tuple[object, str, object]]) -> Rows:
    """Gathers (row, column, value) into rows, whose names stand under `heading`."""
    rows: dict[object, dict[str, object]] = {}
    for row, column, value in cells:
        rows.setdefault(row, {heading: row})[column] = value
    return rows.values()


def title(preset: str) -> str:
    return preset.title().replace("Gpt", "GPT-").replace("+Mtp", " with MTP")
