"""`sd.Scheduler(prefix_cache=True)`, against transformers."""

import random

import pytest
import torch

import specialized_decode as sd
from specialized_decode.engine.model_runner import ModelRunner
from specialized_decode.scheduler import prefix_cache
from specialized_decode.scheduler import scheduler as loop

from ..models import make_model, random_tokens
from .test_failures import assert_no_page_is_lost
from .test_scheduler import _queued_ahead, assert_follows  # noqa: F401

PARAMS = sd.SamplingParams(4, 0, logprobs=3, stop_token_ids=())


def cached(scheduler, prompt):
    """The tokens that were, once the answer is known to be transformers'."""
    result = scheduler.submit(prompt, PARAMS).result()
    assert_follows(scheduler._model, prompt, PARAMS, result)
    return result.cached_tokens


def assert_all_is_given_back(scheduler):
    """Once it is closed."""
    assert_no_page_is_lost(scheduler._runner.cache)


@pytest.mark.parametrize("kind", ["hybrid", "next", "llama", "mistral", "qwen2"])
def test_a_second_turn_hits_although_the_first_prompts_end_is_dropped(place, kind, monkeypatch):
    monkeypatch.setattr(loop, "MAX_PREFILL", loop.MAX_PREFILL._replace(tokens=100))
    computed, prefill = [], ModelRunner.prefill
    monkeypatch.setattr(ModelRunner, "prefill", lambda *a: computed.extend(map(len, a[2])) or prefill(*a))
    first = random_tokens(258)
    with sd.Scheduler(make_model(kind, **place), prefix_cache=True) as scheduler:
        assert cached(scheduler, first) == 0 and sum(computed) == 258
        assert cached(scheduler, first[:-4] + random_tokens(90)) == 192 and sum(computed) == 258 + 344 - 192
    assert_all_is_given_back(scheduler)


def test_a_repeated_prompt_of_a_hybrid_gives_the_same_bits(place):
    prompt = random_tokens(150)
    with sd.Scheduler(make_model(**place), prefix_cache=True) as scheduler:
        miss, hit = (scheduler.submit(prompt, PARAMS).result() for _ in range(2))
    assert (miss.cached_tokens, hit.cached_tokens) == (0, 128) and miss.top_logprobs == hit.top_logprobs


@pytest.mark.parametrize(("kind", "hits"), [("hybrid", [0, 0, 128, 128]), ("llama", [0, 128, 128, 128])])
def test_a_shared_system_prompt_hits(place, kind, hits):
    system = random_tokens(140)
    with sd.Scheduler(make_model(kind, **place), prefix_cache=True) as scheduler:
        assert [cached(scheduler, system + random_tokens(80)) for _ in hits] == hits


def test_short_turns_keep_no_state_until_they_add_up():
    text = random_tokens(600)
    with sd.Scheduler(make_model(), prefix_cache=True) as scheduler:
        assert [cached(scheduler, text[:end]) for end in (100, 200, 300, 400, 500)] == [0, 64, 64, 64, 384]


def test_a_long_prompt_keeps_state_at_intervals_and_a_whole_page_is_never_all_of_a_prompt(monkeypatch):
    monkeypatch.setattr(prefix_cache, "_INTERVAL", 2)
    text = random_tokens(400)
    with sd.Scheduler(make_model(), prefix_cache=True) as scheduler:
        assert [cached(scheduler, text[:length]) for length in (400, 330, 256, 1)] == [0, 256, 128, 0]


@pytest.mark.parametrize("way", ["mtp", "dflash"])
def test_a_hit_drafts_as_a_miss_does(place, way, tmp_path):
    from ..drafters import draft_option  # it needs dflash

    model, prompt = make_model(**place), random_tokens(140)
    option, params = draft_option(model, way, tmp_path), sd.SamplingParams(12, 0)
    model.generation_config.update(num_assistant_tokens=3, num_assistant_tokens_schedule="constant")
    with sd.Scheduler(model, prefix_cache=True, draft=option) as scheduler:
        miss, hit = (scheduler.submit(prompt, params).result() for _ in range(2))
    assert hit.cached_tokens == 128 and hit.drafted > 0
    assert (hit.token_ids, hit.drafted, hit.accepted) == (miss.token_ids, miss.drafted, miss.accepted)


def test_the_least_recent_prompt_goes_first():
    model, prompts = make_model(), [random_tokens(140) for _ in range(3)]
    cache = sd.Scheduler(model)._runner.cache
    size = 2 * (cache.slot_bytes + 2 * cache.page_bytes)
    with sd.Scheduler(model, prefix_cache=True, prefix_cache_bytes=size) as scheduler:
        assert [cached(scheduler, prompts[each]) for each in (0, 1, 0, 2, 0, 1)] == [0, 0, 128, 0, 128, 0]
        assert scheduler._backend.prefixes.nbytes == size


def test_a_prompt_that_is_larger_than_the_cache_keeps_its_start():
    model, prompt = make_model(), random_tokens(500)
    cache = sd.Scheduler(model)._runner.cache
    size = cache.slot_bytes + 3 * cache.page_bytes
    with sd.Scheduler(model, prefix_cache=True, prefix_cache_bytes=size) as scheduler:
        assert [cached(scheduler, prompt) for _ in "abc"] == [0, 192, 192]


def test_it_is_off_by_default_and_emptied_by_a_reset_and_by_a_change_of_the_model(place):
    model, prompt = make_model(**place), random_tokens(100)
    with sd.Scheduler(model) as scheduler:
        assert [cached(scheduler, prompt) for _ in "ab"] == [0, 0]
    with sd.Scheduler(model, prefix_cache=True) as scheduler:
        assert [cached(scheduler, prompt) for _ in "ab"] == [0, 64]
        weight = model.model.layers[0].mlp.down_proj.weight
        weight.data.neg_()
        scheduler.reset_prefix_cache()
        assert [cached(scheduler, prompt) for _ in "ab"] == [0, 64]
        weight.data = -weight.data
        assert [cached(scheduler, prompt) for _ in "ab"] == [0, 64]
    assert_all_is_given_back(scheduler)


def test_it_gives_way_when_memory_runs_out(monkeypatch):
    def prefill(*arguments):
        if scheduler._backend.prefixes.nbytes and failures:
            raise failures.pop()
        return stock(*arguments)

    stock, failures, first = ModelRunner.prefill, [], random_tokens(100)
    monkeypatch.setattr(ModelRunner, "prefill", prefill)
    with sd.Scheduler(make_model(), prefix_cache=True) as scheduler:
        cached(scheduler, first)
        failures.append(torch.OutOfMemoryError())
        assert cached(scheduler, random_tokens(100)) == cached(scheduler, first) == 0 and not failures


@pytest.mark.parametrize(
    "options", [{"prefix_cache_bytes": 5}, {"prefix_cache": True, "prefix_cache_bytes": 0.5}], ids=str
)
def test_a_bad_size_is_refused(options):
    with pytest.raises(sd.InputError, match="prefix_cache_bytes"):
        sd.Scheduler(make_model("llama"), **options)


@pytest.mark.parametrize("seed", range(3))
def test_random_branches_and_cancellations_in_a_small_pool_and_a_small_cache(place, seed, monkeypatch):
    monkeypatch.setattr(loop, "CHUNK_TOKENS", 48)
    draw, model = random.Random(seed), make_model(["hybrid", "mistral", "llama"][seed], **place)
    prompts, submitted, size = [random_tokens(200) for _ in range(3)], [], [500_000, 10**9, 10**9][seed]
    with sd.Scheduler(model, 3, 450, True, prefix_cache_bytes=size) as scheduler:
        pages = scheduler._runner.cache.page_counts[0]
        for _ in range(24):
            kept = draw.choice(prompts[-4:])[: draw.choice([0, 70, 140, 200])]
            prompts.append(kept + random_tokens(draw.randint(1, 80)))
            for _ in range(draw.choice([1, 1, 2])):
                submitted.append((prompts[-1], request := scheduler.submit(prompts[-1], PARAMS)))
            if draw.random() < 0.2:
                request.cancel()
            elif draw.random() < 0.3:
                request.result()
                with scheduler._runner.lock:
                    assert scheduler._backend.prefixes.nbytes <= size
    for prompt, request in submitted:
        assert_follows(model, prompt, PARAMS, request.result())
    assert any(request.result().cached_tokens for _, request in submitted)
    assert scheduler._runner.cache.page_counts[0] == pages
    assert_all_is_given_back(scheduler)
