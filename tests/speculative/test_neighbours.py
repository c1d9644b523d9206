"""A call's drafts beside other calls."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import specialized_decode as sd
from specialized_decode.scheduler.scheduler import Scheduler

from ..api.calls import Changing, Pair, assert_same_cache, batch_of, cache_of, last_call
from ..drafters import draft_option, few_words
from .test_rounds import ALWAYS, drafted

pytestmark = pytest.mark.filterwarnings("error:generate stays stock", "ignore:`past_key_values`")


@pytest.fixture
def pair(place, tmp_path):
    made = Pair(place, "hybrid", few_words)
    sd.accelerate(made.ours, draft=draft_option(made.ours, "mtp", tmp_path))
    return made


def wait_until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.001)


@contextlib.contextmanager
def stalled_in_a_round(pair):
    """Gives what lets the call go on. Its text and its cache must be transformers'."""
    has_stalled, goes_on = threading.Event(), threading.Event()
    streamer = Changing(lambda: has_stalled.set() or goes_on.wait(120), 4)
    inputs = batch_of(20, device=pair.device) | {"max_new_tokens": 12, "return_dict_in_generate": True}
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(pair.ours.generate, **inputs, **ALWAYS, streamer=streamer)
        try:
            assert has_stalled.wait(120)
            yield goes_on.set
        finally:
            goes_on.set()
    theirs = pair.replay((ours := call.result()).sequences, **inputs)
    assert_same_cache(cache_of(ours), cache_of(theirs), inputs["attention_mask"], pair.tolerance)


def test_a_streamer_that_stalls_in_a_round_leaves_the_others_their_drafts(pair):
    with stalled_in_a_round(pair):
        *_, call = drafted(pair, **batch_of(7, device=pair.device), max_new_tokens=20)
    assert call["rounds"] + call["accepted"] == 19


def test_a_streamer_that_returns_while_another_thread_picks_the_next_batch(pair, monkeypatch):
    def decode_once_it_is_seen(scheduler, running):
        for request in (each for each in running if each.has_open_draft and not met):
            met.append(go_on())
            wait_until(lambda request=request: request.is_seen)
        return decode(scheduler, running)

    decode, met = Scheduler._decode, []
    with stalled_in_a_round(pair) as go_on:
        monkeypatch.setattr(Scheduler, "_decode", decode_once_it_is_seen)
        drafted(pair, {"use_mtp": False}, **batch_of(7, device=pair.device), max_new_tokens=6)
    assert met


def test_a_call_without_drafts_that_joins_leaves_the_others_theirs(pair, monkeypatch):
    def join_after_the_first_round(scheduler):
        if not joined and any(each.received > 1 for each in scheduler.requests):
            joined.append(pool.submit(pair.ours.generate, **inputs, max_new_tokens=60, use_mtp=False))
            wait_until(lambda: scheduler._arrivals)
        return step(scheduler)

    step, joined, inputs = Scheduler.step, [], batch_of(7, device=pair.device)
    monkeypatch.setattr(Scheduler, "step", join_after_the_first_round)
    with ThreadPoolExecutor(1) as pool:
        pair.ours.generate(**inputs, max_new_tokens=30, **ALWAYS)
    joined[0].result()
    (call,) = (each for each in sd.report(pair.ours).to_dict()["calls"] if each["new_tokens"] == 30)
    assert call["rounds"] + call["accepted"] >= 28 and not last_call(pair.ours)["drafted"]
