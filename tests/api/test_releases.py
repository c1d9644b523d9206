"""A release of transformers that we have not tested changes no answer and raises nothing.

Each test plants its change in a copy of the installed release, and runs a user's program on it.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from specialized_decode.models.families import known_class
from specialized_decode.models.proof import release, twin

from ..models import CONFIGS, make_model

PROGRAM = """
import json, subprocess, sys, warnings
import torch
import specialized_decode as sd
from tests.api.calls import batch_of, last_call
from tests.models import make_model, separately

run, children = subprocess.run, []
subprocess.run = lambda *args, **named: children.append(args) or run(*args, **named)
warnings.simplefilter("ignore")
found = {}
for kind in sys.argv[1:]:
    model, inputs = make_model(kind), batch_of(9, 4) | {"max_new_tokens": 12}
    expected = model.generate(**inputs)
    same = torch.equal(sd.accelerate(model).generate(**inputs), expected)
    scores = sd.score(model, [1, 2], [[3]], [4, 5]).log().double()
    same &= torch.allclose(scores, separately(model, [1, 2], [[3]], [4, 5])[0], atol=1e-4)
    found[kind] = last_call(model) | {"same": same}
print(json.dumps(found | {"comparisons": len(children)}))
"""


@pytest.fixture
def planted(tmp_path, empty_cache):
    """Gives a function that edits files of the copy, and one that runs the program."""
    installed, copy = Path(transformers.__file__).parent, tmp_path / "site" / "transformers"
    shutil.copytree(installed, copy, copy_function=os.symlink)

    def edit(file, old, new):
        text = (copy / file).read_text()
        assert old in text
        (copy / file).unlink()
        (copy / file).write_text(text.replace(old, new))

    def run(*kinds):
        paths = os.pathsep.join([str(copy.parent), str(Path(__file__).parents[2]), *filter(None, sys.path)])
        command = [sys.executable, "-B", "-c", PROGRAM, *kinds]
        done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return edit, run


def test_a_harmless_release_is_compared_once(planted, empty_cache):
    edit, run = planted
    edit("__init__.py", f'__version__ = "{transformers.__version__}"', '__version__ = "5.99.0"')
    first, second = run("llama"), run("llama")
    assert (
        first["llama"] == second["llama"]
        and first["llama"]["same"]
        and first["llama"]["path"] == "references"
    )
    assert (first["comparisons"], second["comparisons"]) == (1, 0)


def test_a_small_change_of_arithmetic_keeps_that_family_stock(planted):
    """The version stays as it was, as when someone edits an installed file."""
    edit, run = planted
    edit("models/qwen3_5/modeling_qwen3_5.py", "beta = b.sigmoid()", "beta = 0.99 * b.sigmoid()")
    found = run("hybrid", "llama")
    assert found["hybrid"]["same"] and found["hybrid"]["path"] == "stock"
    assert "is untested, and its logits differ from ours; install" in found["hybrid"]["reason"]
    assert found["llama"]["same"] and found["llama"]["path"] == "references"


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("generation/utils.py", "._prefill(", "._first_pass("),
        ("generation/utils.py", "_pad_token_tensor", "_padding_tensor"),
        ("cache_utils.py", "DynamicSlidingWindowLayer", "GrowingWindowLayer"),
    ],
)
def test_a_private_name_that_has_moved_keeps_generate_stock(planted, file, old, new):
    edit, run = planted
    edit(file, old, new)
    if old == "._prefill(":
        edit(file, "def _prefill(", "def _first_pass(")
    found = run("llama", "gemma")
    assert all(
        found[kind]["same"] and found[kind]["path"] == "stock" and found[kind]["reason"]
        for kind in ("llama", "gemma")
    )


@pytest.mark.parametrize("kind", [*CONFIGS, "multimodal experts", None])
def test_the_comparison_finds_no_fault_in_this_release(kind, monkeypatch):
    from specialized_decode.cli import release_comparison

    monkeypatch.setattr(release, "comparing", True)
    model = kind and make_model(kind)
    description = twin.twin_of(known_class(model), model.config) if kind else twin.OTHER_FAMILY
    assert release_comparison.compare(json.loads(json.dumps(description))) == (None, None)


def test_a_damaged_verdict_is_a_miss_and_a_failed_comparison_is_not_kept(empty_cache, monkeypatch):
    def verdict():
        release._verdict.cache_clear()
        return release._verdict("a release", "a twin")

    monkeypatch.setattr(sys, "executable", str(empty_cache / "no python"))
    assert "could not run" in verdict().step and not list(empty_cache.glob("releases/*"))
    monkeypatch.setattr(release, "_compare", lambda twin: b"[null, null]")
    assert verdict() == (None, None)
    (kept,) = empty_cache.glob("releases/*")
    monkeypatch.setattr(release, "_compare", lambda twin: b'[null, "its tokens differ"]')
    assert verdict() == (None, None)
    kept.write_text("[null,")
    assert "its tokens differ" in verdict().generate
