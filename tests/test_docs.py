import ast
import json
import re

import pytest

from bench import pages, tables


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_of_the_results(page):
    text = page.read_text()
    assert text.count("<!-- table:") == text.count("<!-- end -->") > 0
    assert text == pages.rewritten(text), "run python -m bench.tables"


def test_a_table_follows_the_cards_and_cases_of_its_files(tmp_path):
    def write(name, gpu, *ways):
        rows = [dict(zip(("way", "batch", "us"), way, strict=True)) for way in ways]
        run = {"environment": {"gpu": gpu}, "model": "qwen3.5-4b", "ways": rows}
        (tmp_path / name).write_text(json.dumps(run))

    write("a-sampling.json", "B", ("greedy", 1, 200), ("greedy", 8, 400), ("with bans", 8, 500))
    write("a-sampling-more.json", "C", ("greedy", 2, 100))
    write("a-other-sampling.json", "D", ("greedy", 1, 100))
    page = pages.rewritten("Before\n<!-- table: sampling -->\nStale\n<!-- end -->\nAfter", tmp_path)
    assert [line for line in page.splitlines() if line and "--" not in line] == [
        "Before",
        "Qwen3.5-4B on one B:",
        "| Case | Batch 1 | Batch 8 |",
        "| Greedy | 1.00x | 1.00x |",
        "| With bans |  | 1.25x |",
        "Qwen3.5-4B on one C:",
        "| Case | Batch 2 |",
        "| Greedy | 1.00x |",
        "After",
    ]


def test_a_joined_table_keeps_each_ratio_within_its_file(tmp_path):
    def write(name, **times):
        runs = [
            {"model": "m", "format": kind, "steps": [{"batch": 1, "us": us, "share": 0.5}]}
            for kind, us in times.items()
        ]
        (tmp_path / name).write_text(json.dumps({"environment": {"gpu": "B"}, "runs": runs}))

    write("a-quantized-1.json", bf16=200, fp8=100)
    write("a-quantized-2.json", bf16=300, int4=100)
    page = pages.rewritten("<!-- table: quantized_steps -->\n<!-- end -->", tmp_path)
    assert page.count("On the B:") == 1 and "| M, batch 1 | 2.00x (50%) | 3.00x (50%) |" in page


def test_a_table_without_results_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"CARD-sampling\.json"):
        pages.rewritten("<!-- table: sampling -->\n<!-- end -->", tmp_path)


def test_the_messages_on_the_troubleshooting_page_are_in_the_source():
    strings = "\n".join(
        node.value
        for package in ("specialized_decode", "planner")
        for path in (pages.ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    page = (pages.ROOT / "docs/troubleshooting.md").read_text()
    first_cells = " ".join(re.findall(r"^(?:\||##) (`[^|\n]*)", page, re.MULTILINE))
    quotes = re.findall("`(.*?)`", first_cells)
    missing = [quote for quote in quotes if any(part.strip() not in strings for part in quote.split("..."))]
    assert quotes and not missing
