import csv
import dataclasses
import io
import itertools
import json
import random
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from specialized_decode.dump import formats
from specialized_decode.dump.folding import folds
from specialized_decode.dump.records import Node

from .dumps import HOSTILE, make_up


def random_timeline(seed):
    draw = random.Random(seed)
    starts = [0, *(draw.randrange(100) for _ in range(draw.randrange(30)))]
    return dataclasses.replace(
        make_up(), nodes=tuple(Node("memcpy", start_us=at, end_us=at + draw.randint(1, 20)) for at in starts)
    )


def test_format_version_1_keeps_every_key_and_value():
    def within(old, new):
        if isinstance(old, dict):
            return all(key in new and within(value, new[key]) for key, value in old.items())
        return len(old) == len(new) and all(map(within, old, new)) if isinstance(old, list) else old == new

    assert within(
        json.loads(Path(__file__).with_name("dump-v1.json").read_text()),
        json.loads(formats.to_json(make_up())),
    )


def test_layers_that_launch_the_same_fold():
    dump = make_up()
    found = folds(dump)
    assert [fold.title for fold in found] == ["embedding", "layers 0-1, 3", "layer 2", "memcpy"]
    assert found[1].typical(0, dump.spans()) == pytest.approx((1.5, 0, (10 + 11 + 13) / 3))
    assert found[3].typical(0, dump.spans()) == (0, 3, 1)


@pytest.mark.parametrize("seed", range(20))
def test_gaps_and_own_times_add_up_to_the_step_and_tracks_never_overlap(seed):
    dump = random_timeline(seed)
    assert sum(span.gap_us + span.own_us for span in dump.spans().values()) == dump.step_us
    slices = [event for event in json.loads(formats.to_trace(dump))["traceEvents"] if event["ph"] == "X"]
    assert sorted((each["ts"], each["ts"] + each["dur"]) for each in slices) == sorted(
        times[1:] for times in dump.timed()
    )
    assert all(
        a["tid"] != b["tid"] or a["ts"] + a["dur"] < b["ts"] for a, b in itertools.combinations(slices, 2)
    )


def test_a_name_is_text_in_csv():
    rows = list(csv.DictReader(io.StringIO(formats.to_table(make_up(name=HOSTILE)), newline="")))
    assert len(rows) == 10 and rows[2]["modules"] == f"'{HOSTILE}.0.mixer" and rows[2]["own_us"] == "4"


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_every_node_and_a_name_is_text():
    svg = subprocess.run(
        ["dot", "-Tsvg"],
        input=formats.to_dot(make_up(name=HOSTILE)).encode(),
        capture_output=True,
        check=True,
    )
    tree = ElementTree.fromstring(svg.stdout)
    kinds = [group.get("class") for group in tree.iterfind(".//{*}g")]
    assert (kinds.count("node"), kinds.count("edge"), svg.stdout.count(b"stroke-dasharray")) == (11, 9, 8)
    assert HOSTILE.replace("\n", " ") + ".0.mixer" in [text.text for text in tree.iterfind(".//{*}text")]


@pytest.mark.parametrize("timed", [False, True])
def test_only_a_timed_dump_has_a_trace(tmp_path, timed):
    written = formats.write(make_up(timed), tmp_path / "new folder", "step")
    assert sorted(written) == sorted((tmp_path / "new folder").iterdir())
    assert {path.name for path in written} == {
        "step.json",
        "step.dot",
        "step.csv",
        "step.html",
        *["step.trace.json"] * timed,
    }
