"""`generate` and `Scheduler` with a drafter, whose rounds run on the device."""

import copy
import math
import random
import threading

import pytest
import torch
import transformers

import specialized_decode as sd
from specialized_decode.engine.round_runner import RoundRunner
from specialized_decode.engine.rounds import Round
from specialized_decode.scheduler import pipeline

from ..api.calls import Changing, Collector, Pair, assert_same_cache, batch_of, cache_of, last_call
from ..api.changes import negate_in_place
from ..drafters import draft_option, few_words
from ..models import WHOLE_PANELS, make_model, random_tokens, word_tokenizer

CPU = {"device": "cpu", "dtype": torch.float32}
ALWAYS = {"num_assistant_tokens": 3, "num_assistant_tokens_schedule": "constant"}

pytestmark = pytest.mark.filterwarnings("error:generate stays stock", "ignore:`past_key_values`")
each_way = pytest.mark.parametrize("way", ["mtp", "dflash", "dflash2"])


@pytest.fixture(autouse=True)
def _queued_ahead(monkeypatch):
    monkeypatch.setitem(pipeline.DEPTH, "cpu", pipeline.DEPTH["cuda"])


@pytest.fixture
def pair_with(tmp_path):
    def make(place, way="mtp", kind="hybrid", **fields):
        pair = Pair(place, kind, few_words, **fields)
        sd.accelerate(pair.ours, draft=draft_option(pair.ours, way, tmp_path, kind, **fields))
        return pair

    return make


@pytest.fixture
def queued(monkeypatch):
    """For each round of the drafter, how many steps were still queued when it was launched."""
    found, launch = [], pipeline.Pipeline.launch

    def noting(own, batch, drafts):
        found.extend([len(own._queue)] * bool(drafts.depth and drafts.given is None))
        launch(own, batch, drafts)

    monkeypatch.setattr(pipeline.Pipeline, "launch", noting)
    return found


def drafted(pair, drafting=ALWAYS, **options):
    """transformers is given our tokens, without the drafting."""
    output, call = pair.ours.generate(**options, **drafting), last_call(pair.ours)
    plain = {name: value for name, value in options.items() if name not in ("past_key_values", "streamer")}
    return output, pair.replay(getattr(output, "sequences", output), **plain), call


@each_way
@pytest.mark.parametrize("lengths", [(20,), (9, 1, 66)], ids=str)
def test_greedy_text_is_transformers_with_rounds_queued_ahead(place, pair_with, way, lengths, queued):
    pair = pair_with(place, way, **WHOLE_PANELS)
    *_, call = drafted(pair, **batch_of(*lengths, device=pair.device), max_new_tokens=70)
    assert 0 < call["accepted"] < call["drafted"] and call["rounds"] + call["accepted"] == 69 * len(lengths)
    assert sum(queued) > 0.8 * len(queued) > 10
    assert "tokens a round" in str(sd.report(pair.ours))


@pytest.mark.parametrize("kind", ["experts", "multimodal"])
@pytest.mark.parametrize("depth", [1, 4, 15])
def test_any_depth_in_other_families(place, pair_with, kind, depth):
    pair = pair_with(place, kind=kind)
    if kind == "experts" and pair.device == "cuda":
        pair.tolerance *= 3  # BF16 may change a choice of expert, and `few_words` triples the logits
    inputs = batch_of(8, device=pair.device) | {"max_new_tokens": 30}
    *_, call = drafted(pair, ALWAYS | {"num_assistant_tokens": depth}, **inputs)
    assert depth * (call["rounds"] - depth) <= call["drafted"] <= depth * call["rounds"]


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.3},
        {"min_new_tokens": 11, "eos_token_id": [2, 3], "pad_token_id": 0},
        {"eos_token_id": [4, *range(100, 130)], "pad_token_id": 0, "suppress_tokens": [1]},
    ],
    ids=["penalty", "minimum", "many stops"],
)
def test_penalties_and_stop_tokens_hold_inside_a_round(place, pair_with, options):
    pair, streamer = pair_with(place), transformers.TextIteratorStreamer(word_tokenizer(), skip_prompt=True)
    *_, call = drafted(pair, **batch_of(5, 12, 7, 3, device=pair.device), **options, max_new_tokens=40)
    assert call["rounds"]
    output, *_ = drafted(
        pair, **batch_of(6, device=pair.device), **options, max_new_tokens=40, streamer=streamer
    )
    assert "".join(streamer).split() == [f"w{token}." for token in output[0, 6:].tolist()]


@each_way
def test_a_seed_samples_the_same_tokens_with_drafts_and_without(place, pair_with, way):
    """In BF16 a draw near an edge may part the two, so most runs must agree."""
    pair, same, accepted = pair_with(place, way, **WHOLE_PANELS), 0, 0
    options = {
        "do_sample": True,
        "top_k": 2,
        "temperature": 2.0,
        "frequency_penalty": 0.3,
        "max_new_tokens": 16,
    }
    for seed in range(8):
        inputs, outputs = batch_of(6, device=pair.device) | options, []
        for more in ({"use_mtp": False}, ALWAYS):
            torch.manual_seed(seed)
            outputs.append(pair.ours.generate(**inputs, **more))
        same, accepted = same + torch.equal(*outputs), accepted + last_call(pair.ours)["accepted"]
    assert same >= (5 if pair.device == "cuda" else 8) and accepted > 8


@pytest.mark.parametrize("way", ["mtp", "dflash"])
def test_a_draft_is_drawn_with_the_models_noise(place, pair_with, way):
    """At this temperature the noise alone decides."""
    pair = pair_with(place, way)
    options = {"do_sample": True, "top_k": 0, "temperature": 1e4, "max_new_tokens": 41}
    pair.ours.generate(**batch_of(6, device=pair.device), **options, **ALWAYS)
    assert last_call(pair.ours)["rounds"] <= 11


@pytest.mark.parametrize("stop", [1, 2, 3, 4])
def test_a_stop_token_ends_the_cache_there_though_a_round_is_queued(place, pair_with, stop, queued):
    pair = pair_with(place)
    inputs = batch_of(9, device=pair.device) | {
        "max_new_tokens": 30,
        "min_new_tokens": 8,
        "eos_token_id": stop,
    }
    ours, theirs, _ = drafted(pair, **inputs, return_dict_in_generate=True)
    assert_same_cache(cache_of(ours), cache_of(theirs), inputs["attention_mask"], pair.tolerance)
    assert any(queued)


def test_the_rows_of_a_batch_end_their_cache_at_the_length_whatever_the_depth(place, pair_with, monkeypatch):
    depths = iter(random.Random(0).choices([0, 0, 1, 3, 7], k=999))
    monkeypatch.setattr("specialized_decode.scheduler.rounds.best_depth", lambda *_: (next(depths), 1))
    pair = pair_with(place)
    inputs = batch_of(9, 9, 9, device=pair.device) | {"max_new_tokens": 25, "return_dict_in_generate": True}
    ours, theirs, call = drafted(pair, {}, **inputs)
    assert_same_cache(cache_of(ours), cache_of(theirs), inputs["attention_mask"], pair.tolerance)
    assert call["accepted"] and "drafting paused" in call["reason"]


@each_way
def test_a_later_turn_drafts_as_if_it_had_prefilled_everything(pair_with, way):
    pair, options = pair_with(CPU, way), ALWAYS | {"max_new_tokens": 30, "return_dict_in_generate": True}
    first = pair.ours.generate(**batch_of(40), **options)
    ids, calls = torch.cat([first.sequences, torch.tensor([random_tokens(2)])], 1), []
    for cache in (None, copy.deepcopy(cache_of(first))):
        output = pair.ours.generate(ids, **options, past_key_values=cache)
        calls.append((output.sequences.tolist(), last_call(pair.ours)))
    assert calls[0] == calls[1] and calls[0][1]["accepted"]


def test_a_prompt_that_the_drafter_has_not_seen_gets_plain_steps_and_a_reason(pair_with):
    pair, inputs = pair_with(CPU), batch_of(9) | {"max_new_tokens": 6}
    cache = transformers.DynamicCache(config=pair.ours.config)
    ids = pair.ours.generate(**inputs, past_key_values=cache)
    pair.ours(ids[:, -1:], past_key_values=cache)
    embeddings = pair.ours.get_input_embeddings()(ids)
    for given, cause in (
        ({"input_ids": torch.cat([ids, ids], 1), "past_key_values": cache}, "its cache was filled or cut"),
        ({"inputs_embeds": embeddings}, "transformers runs the prefill"),
    ):
        pair.ours.generate(**given, max_new_tokens=6, **ALWAYS)
        assert last_call(pair.ours)["drafted"] is None
        assert f"nothing is drafted: {cause}" in last_call(pair.ours)["reason"]


@pytest.mark.parametrize("after", range(11, 15))
def test_a_streamers_change_counts_in_the_middle_of_a_round(place, pair_with, after, queued):
    def streamer(model):
        return Changing(lambda: negate_in_place(model), after)

    pair = pair_with(place)
    inputs = batch_of(20, device=pair.device) | {"max_new_tokens": 22, "return_dict_in_generate": True}
    ours = pair.ours.generate(**inputs, **ALWAYS, streamer=streamer(pair.ours))
    theirs = pair.replay(ours.sequences, **inputs, streamer=streamer(pair.stock))
    assert last_call(pair.ours)["accepted"] and not queued
    assert_same_cache(cache_of(ours), cache_of(theirs), inputs["attention_mask"], pair.tolerance)


@pytest.mark.parametrize("after", range(6, 9))
@pytest.mark.parametrize("who", ["streamer", "stopping_criteria"])
def test_a_change_that_touches_no_tensor_counts_in_the_middle_of_a_round(place, after, who):
    def changing(model):
        norm = model.model.layers[0].post_attention_layernorm
        own = Changing(lambda: setattr(norm, "eps", 1e3), after)
        return {who: own if who == "streamer" else [lambda *_: own.tick() or False]}

    pair = Pair(place)
    inputs = batch_of(20, device=pair.device) | {"max_new_tokens": 12, "return_dict_in_generate": True}
    always_right = make_model(**place)
    ours = pair.ours.generate(**inputs, **ALWAYS, assistant_model=always_right, **changing(pair.ours))
    theirs = pair.replay(ours.sequences, **inputs, **changing(pair.stock))
    assert last_call(pair.ours)["accepted"]
    assert_same_cache(cache_of(ours), cache_of(theirs), inputs["attention_mask"], pair.tolerance)


def test_processors_criteria_and_a_batch_with_a_streamer(place, pair_with):
    def ends_at_17(ids, scores):
        return torch.full((len(ids),), ids.shape[1] >= 17, device=ids.device)

    pair = pair_with(place)
    inputs = batch_of(5, device=pair.device) | {"max_new_tokens": 30, "return_dict_in_generate": True}
    for options in ({"bad_words_ids": [[2, 2, 2]]}, {"stopping_criteria": [ends_at_17]}):
        ours, theirs, call = drafted(pair, **inputs, **options)
        assert_same_cache(cache_of(ours), cache_of(theirs), inputs["attention_mask"], pair.tolerance)
        assert call["rounds"]
    *_, call = drafted(pair, **batch_of(5, 3, device=pair.device), max_new_tokens=9, streamer=Collector())
    assert "it is a batch, and code on the CPU" in call["reason"]


def test_stop_strings_end_each_row_of_a_batch(place, pair_with):
    pair = pair_with(place)
    inputs = batch_of(5, 8, 3, device=pair.device) | {"max_new_tokens": 40, "presence_penalty": 30}
    inputs |= {"stop_strings": ["w15."], "tokenizer": word_tokenizer(), "eos_token_id": 99, "pad_token_id": 7}
    plain = pair.ours.generate(**inputs, use_mtp=False)
    assert torch.equal(pair.ours.generate(**inputs, **ALWAYS), plain) and last_call(pair.ours)["accepted"]
    assert 15 in plain[:, -1] and (plain == 15).any(1).all()


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_model_that_is_bound_again_while_rows_are_uneven(pair_with, goes_on, monkeypatch):
    def launch_then_rebind(own, batch, depth):
        launch(own, batch, depth)
        lengths = [len(each.tokens) for each in next(iter(batch)).sequences]
        if max(lengths) > min(lengths) + 2 and runner.model is first:
            if not goes_on:
                pair.ours.model.layers[0].register_forward_hook(lambda *_: None)
            runner.rebind()

    pair, launch = pair_with(CPU), pipeline.Pipeline.launch
    runner, inputs = pair.ours.generate.runners.own, batch_of(9, 9, 9) | {"max_new_tokens": 40}
    first = runner.model
    monkeypatch.setattr(pipeline.Pipeline, "launch", launch_then_rebind)
    with pytest.warns(sd.SlowPathWarning) if not goes_on else torch.no_grad():
        ours, theirs, call = drafted(pair, **inputs, return_dict_in_generate=True)
    assert runner.model is not first and (call["path"] != "stock") == goes_on
    assert_same_cache(cache_of(ours), cache_of(theirs), inputs["attention_mask"], pair.tolerance)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"num_assistant_tokens_schedule": "Constant"}, "must be one of constant, .*, not 'Constant'"),
        ({"num_assistant_tokens": torch.tensor([1, 2])}, "must be a number, not Tensor"),
        ({"num_assistant_tokens": -1}, "must be 0 or more, not -1"),
    ],
)
def test_a_bad_option_is_refused_by_name(pair_with, option, cause):
    with pytest.raises(sd.InputError, match=f"{next(iter(option))} {cause}"):
        pair_with(CPU).ours.generate(**batch_of(5), max_new_tokens=4, **option)


def test_a_lookup_takes_rounds_from_the_drafter(pair_with, queued):
    pair = pair_with(CPU)
    *_, call = drafted(pair, ALWAYS | {"prompt_lookup_num_tokens": 9}, **batch_of(5), max_new_tokens=300)
    assert 0 < len(queued) < call["rounds"]


def test_a_round_that_cannot_run_leaves_plain_steps(pair_with, monkeypatch):
    def fail(*_, **__):
        raise sd.KernelError("no such kernel")

    pair = pair_with(CPU)
    for owner, name in ((Round, "__init__"), (RoundRunner, "prepare")):
        monkeypatch.setattr(owner, name, fail)
        *_, call = drafted(pair, **batch_of(5), max_new_tokens=9)
        assert "drafting stopped: no such kernel" in call["reason"]


def test_logits_that_are_not_finite_raise_after_the_tokens_before_them(place, pair_with):
    pair = pair_with(place)
    options = batch_of(6, device=pair.device) | {"do_sample": True, "top_k": 1, "max_new_tokens": 40}
    free = pair.ours.generate(**options, **ALWAYS)[0, 6:].tolist()
    last = max(set(free) - {*options["input_ids"][0].tolist()}, key=free.index)
    pair.ours.get_input_embeddings().weight.data[last] = math.nan
    streamer = transformers.TextIteratorStreamer(word_tokenizer(), skip_prompt=True)
    with pytest.raises(sd.SamplingError):
        pair.ours.generate(**options, **ALWAYS, streamer=streamer)
    assert streamer.token_cache == free[: free.index(last) + 1]


def test_threads_with_and_without_drafts_share_a_batch(pair_with):
    def run(index):
        barrier.wait()
        outputs[index] = pair.ours.generate(**inputs[index], **extras[index])

    pair, barrier, outputs = pair_with(CPU), threading.Barrier(5), {}
    extras = [ALWAYS, {"use_mtp": False}, ALWAYS | {"num_assistant_tokens": 6}, {"streamer": Collector()}, {}]
    inputs = [batch_of(4 + 9 * index) | {"max_new_tokens": 40 - 8 * index} for index in range(5)]
    threads = [threading.Thread(target=run, args=(index,)) for index in range(5)]
    for action in (threading.Thread.start, threading.Thread.join):
        [*map(action, threads)]
    assert all(torch.equal(outputs[index], pair.stock.generate(**inputs[index])) for index in range(5))


@pytest.mark.parametrize(("seed", "way"), [(0, "mtp"), (1, "dflash"), (2, "mtp")])
def test_requests_join_and_leave_rounds_in_a_pool_that_is_too_small(place, tmp_path, seed, way, monkeypatch):
    """Against each request alone, without drafts. In BF16 a near-tie may part the two."""
    chance, depths, model = random.Random(seed), random.Random(seed), few_words(make_model(**place))

    def any_depth(costs, wishes, current):
        """A pause lasts one step, since this pool seldom has room for a round."""
        if not current:
            return depths.choice([1, 2, 5]), 1
        return current if depths.random() < 0.7 else depths.choice([0, 1, 2, 5]), 1

    monkeypatch.setattr("specialized_decode.scheduler.rounds.best_depth", any_depth)
    requests = [
        (
            random_tokens(chance.randint(1, 70)),
            sd.SamplingParams(
                chance.randint(1, 40),
                chance.choice([0, 1.5]),
                top_k=4,
                seed=index,
                presence_penalty=chance.choice([0, 2]),
                frequency_penalty=chance.choice([0, 0.2]),
                stop_token_ids=chance.choice([(), (3,)]),
                min_new_tokens=6,
                logprobs=chance.choice([None, 0, 2]),
            ),
        )
        for index in range(14)
    ]
    with sd.Scheduler(model, draft=None) as alone:
        expected = [alone.submit(*request).result() for request in requests]
    with sd.Scheduler(model, 5, 260, draft=draft_option(model, way, tmp_path)) as scheduler:
        handles = [scheduler.submit(*request) for request in requests]
        next(iter(handles[3])), handles[3].cancel()
    results = [handle.result() for handle in handles]
    same = [
        (ours, theirs)
        for ours, theirs in zip(results, expected, strict=True)
        if ours.token_ids == theirs.token_ids
    ]
    assert (
        len(same) >= (9 if place["device"] == "cuda" else 13) and sum(each.accepted for each in results) > 5
    )
    for ours, theirs in same:
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=0.3 if place["device"] == "cuda" else 1e-3)
        assert [*map(len, ours.top_logprobs or ())] == [*map(len, theirs.top_logprobs or ())]
    cache = scheduler._runner.cache
    assert not cache.lengths and len(cache._free_pages) == cache._page_count
