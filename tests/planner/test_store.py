import dataclasses
import os
import signal
import subprocess
import sys

import pytest

import specialized_decode as sd
from specialized_decode.planner.store import Store

from ..emulator import GPU
from .plans import ENVIRONMENT, SHAPE, make_up


@pytest.fixture
def store(empty_cache):
    store = Store(ENVIRONMENT, GPU)
    store.put((SHAPE, 1), make_up())
    assert store.get((SHAPE, 1), [SHAPE], 1) == make_up()
    return store


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(ENVIRONMENT)])
def test_another_environment_is_a_miss(store, field):
    other = dataclasses.replace(ENVIRONMENT, **{field: getattr(ENVIRONMENT, field) * 2})
    assert Store(other, GPU).get((SHAPE, 1), [SHAPE], 1) is None


@pytest.mark.parametrize("change", [{"dtype": "float16"}, {"bias": True}, {"inputs": 2048}])
def test_another_shape_is_a_miss(store, change):
    shape = dataclasses.replace(SHAPE, **change)
    assert store.get((shape, 1), [shape], 1) is None and store.get((SHAPE, 1), [shape], 1) is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:200],
        lambda text: text.replace("skinny", "warp_drive"),
        lambda text: text.replace('"warps": 8', '"warps": 999'),
    ],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(store, empty_cache, damage):
    (entry,) = (empty_cache / "plans").iterdir()
    entry.write_text(damage(entry.read_text()))
    assert store.get((SHAPE, 1), [SHAPE], 1) is None
    store.put((SHAPE, 1), make_up())
    assert store.get((SHAPE, 1), [SHAPE], 1) == make_up()


def test_eight_writers_and_one_killed_midway(store, empty_cache):
    (entry,) = (empty_cache / "plans").iterdir()
    writer = """
import os, sys
from specialized_decode._files import write_cached
from tests.planner.plans import make_up
for turn in range(30):
    if sys.argv[1] == "8" and turn == 10:
        os.fsync = lambda _: os.kill(os.getpid(), 9)
    write_cached(sys.argv[2], make_up()._to_bytes())
    write_cached("plans/own-" + sys.argv[1], make_up(tokens=int(sys.argv[1]))._to_bytes())
"""
    writers = [
        subprocess.Popen([sys.executable, "-c", writer, str(i), f"plans/{entry.name}"]) for i in range(1, 9)
    ]
    while any(each.poll() is None for each in writers):
        assert store.get((SHAPE, 1), [SHAPE], 1) == make_up()
    assert [each.returncode for each in writers] == [0] * 7 + [-signal.SIGKILL]
    assert all(sd.Plan.load(entry.with_name(f"own-{i}")) == make_up(tokens=i) for i in range(1, 9))


@pytest.mark.parametrize("fault", ["full", "not a folder"])
def test_a_cache_that_cannot_be_written_warns_once(empty_cache, monkeypatch, fault):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full) if fault == "full" else empty_cache.touch()
    store = Store(ENVIRONMENT, GPU)
    with pytest.warns(sd.SlowPathWarning, match="cannot write to the cache") as caught:
        store.put(1, make_up()), store.put(2, make_up())
    assert len(caught) == 1 and store.get(1, [SHAPE], 1) is None
