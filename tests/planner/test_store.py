import dataclasses
import os
import signal
import subprocess
import sys

import pytest

import specialized_decode as sd
from specialized_decode import jit
from specialized_decode.formats import Int4
from specialized_decode.plan import Choice
from specialized_decode.planner import step_planning
from specialized_decode.planner.candidates import candidates
from specialized_decode.planner.store import Store
from specialized_decode.tactics import Shape, SplitK, Wide

from ..emulator import GPU
from .plans import ENVIRONMENT, SHAPE, make_up


def with_tactic(tactic):
    return sd.Plan(ENVIRONMENT, [Choice(SHAPE, 32, tactic, ())])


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


def test_a_choice_made_without_the_wide_tactic_is_a_miss_once_it_can_be_built(empty_cache, monkeypatch):
    store = Store(ENVIRONMENT, GPU)
    with monkeypatch.context() as patch:
        patch.setattr(jit, "cutlass_fault", lambda: "no headers")
        store.put("few", make_up())
        store.put("many", with_tactic(SplitK(16, 1, 1, 1, 2)))
        assert store.get("many", [SHAPE], 32) is not None
    assert store.get("many", [SHAPE], 32) is None and store.get("few", [SHAPE], 1) is not None


@pytest.mark.parametrize("tokens", range(1, 18))
def test_the_cache_tells_cutlass_apart_wherever_a_candidate_needs_it(tokens, monkeypatch):
    store, names = Store(ENVIRONMENT, GPU), set()
    for fault in (None, "no headers"):
        monkeypatch.setattr(jit, "cutlass_fault", lambda fault=fault: fault)
        names.add(store._name("key", tokens))
    shapes = Shape((2560,), 4096), Shape((2560,), 4096, quantized=Int4())
    found = [tactic for shape in shapes for tactic in candidates(shape, tokens, GPU)]
    assert (len(names) == 2) == any(tactic.needs_cutlass for tactic in found)


def test_a_named_plan_whose_wide_tactic_cannot_be_built_is_planned_again(monkeypatch):
    monkeypatch.setattr(step_planning, "environment_of", lambda device: ENVIRONMENT)
    assert step_planning.is_current(plan := with_tactic(Wide(16, 1, 2)), None)
    monkeypatch.setattr(jit, "cutlass_fault", lambda: "no headers")
    with pytest.warns(sd.SlowPathWarning, match="no headers"):
        assert not step_planning.is_current(plan, None)
