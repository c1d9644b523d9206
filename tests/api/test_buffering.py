"""Large steps write GDN state only now and then. Whatever comes between them must find it whole."""

import random
import weakref

import pytest
import torch

import specialized_decode as sd
from specialized_decode.cache.buffers import UpdateBuffers
from specialized_decode.cache.manager import CacheManager
from specialized_decode.engine.round_runner import RoundRunner
from specialized_decode.engine.rounds import Round
from specialized_decode.operands import UpdateBuffer
from specialized_decode.planner.step_planning import StepPlanning

from ..drafters import draft_option, few_words
from ..models import assert_as_transformers, make_model, random_tokens
from ..tensors import same_bits
from .calls import Pair, assert_same_cache, batch_of, cache_of
from .test_rollouts import arriving_together, planned  # noqa: F401
from .test_scheduler import assert_follows

STREAMED = {"linear_value_head_dim": 32}  # the batch kernel takes such heads
CROWD = 34

pytestmark = pytest.mark.usefixtures("planned")
flushes = pytest.mark.usefixtures("_some_updates_are_flushed")


@pytest.fixture
def _some_updates_are_flushed(monkeypatch):
    counts, flush = [], UpdateBuffers.flush

    def counting(buffers, slots):
        own = [*buffers.slots.intersection(slots)]
        counts.append(bool(own) and bool(buffers._all.counts[:, own].any()))
        flush(buffers, own)

    monkeypatch.setattr(UpdateBuffers, "flush", counting)
    yield
    assert any(counts)


def act(decoder, held, action, draw):
    """`held` has the tokens of each open slot. Gives the logits, if there are any."""
    slots, tokens = draw.sample(sorted(held), len(held)), [draw.randrange(1, 99) for _ in held]
    slot = slots[0]
    if action in ("crowd", "few"):
        count = draw.randint(CROWD - 1, len(held)) if action == "crowd" else 3
        for each, token in zip(slots[:count], tokens, strict=False):
            held[each] = [*held[each], token]
        return decoder.step(slots[:count], tokens[:count])
    if action == "prefill":
        held[slot] = held[slot] + tokens[:3]
        return decoder.prefill([slot], [tokens[:3]])
    if action == "verify":
        logits, held[slot] = decoder.verify([slot], [tokens[:3]]), held[slot] + tokens[:2]
        decoder.accept([slot], [2])
        return logits
    if action == "score":
        return decoder.score([slot], [[tokens[:2]]], [1, 2])[0]
    if action == "fork":  # which makes the pools grow, unless a slot is free
        held[decoder.fork(slot)] = held[slot]
    else:
        decoder.close(slot)
        del held[slot]
        held[decoder.open()] = []
    return torch.zeros(1)


@flushes
@pytest.mark.parametrize("seed", range(2))
def test_any_call_between_large_steps_gets_the_bits_that_it_would_without_a_buffer(place, seed, monkeypatch):
    def run():
        draw, decoder = random.Random(seed), sd.Decoder(model)
        held = {decoder.open(): [] for _ in range(CROWD)}
        others = draw.sample(["few", "prefill", "verify", "score", "fork", "fork", "reopen"], 7)
        actions = [each for other in others for each in (*["crowd"] * draw.randint(1, 3), other)]
        outputs = [act(decoder, held, action, draw) for action in actions]
        return held, [*outputs, decoder.step([*held], [1] * len(held))]

    model = make_model(**place, **STREAMED)
    held, outputs = run()
    for tokens, logits in [*zip(held.values(), outputs[-1], strict=True)][::11]:
        assert_as_transformers(model, [*tokens, 1], logits)
    monkeypatch.setattr(CacheManager, "can_buffer", lambda *_: False)
    assert all(map(same_bits, outputs, run()[1]))


@flushes
def test_a_large_batch_hands_back_its_whole_state(place):
    pair = Pair(place, **STREAMED)
    inputs = batch_of(*[3] * CROWD, device=pair.device) | {
        "max_new_tokens": 7,
        "return_dict_in_generate": True,
    }
    ours = pair.ours.generate(**inputs)
    theirs = pair.replay(ours.sequences, **inputs)
    assert_same_cache(cache_of(ours), cache_of(theirs), inputs["attention_mask"], pair.tolerance)


def serve_crowd(model, longest, **options):
    """Two of the requests go on after the others."""
    prompts = [random_tokens(3) for _ in range(CROWD)]
    params = [sd.SamplingParams(longest if row < 2 else 7, 0) for row in range(CROWD)]
    with sd.Scheduler(model, **options) as own:
        with arriving_together(own):
            requests = [*map(own.submit, prompts, params)]
        results = [each.result() for each in requests]
    for each in zip(prompts, params, results, strict=True):
        assert_follows(model, *each)


@flushes
def test_a_crowd_is_preempted(place, monkeypatch):
    swaps, swap_out = [], CacheManager.swap_out
    monkeypatch.setattr(CacheManager, "swap_out", lambda *args: swaps.append(1) or swap_out(*args))
    serve_crowd(make_model(**place, **STREAMED), 12, max_tokens=6 * CROWD)
    assert swaps


@flushes
def test_a_crowd_thins_out_into_rounds(place, tmp_path, monkeypatch):
    rounds, read = [], Round.read
    monkeypatch.setattr(Round, "read", lambda *args: rounds.append(1) or read(*args))
    monkeypatch.setattr(RoundRunner, "costs", lambda _, batch, pace: {1: 0.5} if batch <= 2 else {})
    monkeypatch.setattr(StepPlanning, "alone", lambda *_: {})
    model = few_words(make_model(**place, **STREAMED))
    serve_crowd(model, 16, draft=draft_option(model, "mtp", tmp_path))
    assert rounds


@flushes
def test_the_buffers_go_when_the_pools_grow_and_so_hold_no_old_pool(place):
    decoder = sd.Decoder(make_model(**place, **STREAMED))
    cache, slots = decoder._runner.cache, [decoder.open() for _ in range(CROWD)]
    decoder.step(slots, [1] * CROWD)
    buffers, size = weakref.ref(cache._buffers), cache.slot_count
    while cache.slot_count == size:
        decoder.open()
    assert buffers() is None


def test_without_memory_for_the_buffers_a_step_writes_the_state(place, monkeypatch):
    def refuse(*args):
        asked.append(args)
        raise torch.OutOfMemoryError

    model, asked = make_model(**place, **STREAMED), []
    monkeypatch.setattr(UpdateBuffer, "empty", refuse)
    decoder = sd.Decoder(model, max_sequences=CROWD, max_tokens=200)
    slots = [decoder.open() for _ in range(CROWD)]
    logits = [decoder.step(slots, [token] * CROWD)[-1] for token in (5, 6, 7)]
    assert_as_transformers(model, [5, 6, 7], torch.stack(logits))
    assert len(asked) == 1
