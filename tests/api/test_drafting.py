"""`generate` with drafts, by lookup and from an assistant."""

import copy
import gc
import threading
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from transformers import DynamicCache, GenerationConfig

import specialized_decode as sd
from specialized_decode.engine.round_runner import Pace, RoundRunner
from specialized_decode.engine.tactic_table import TacticTable
from specialized_decode.models.model import Model
from specialized_decode.scheduler import pipeline
from specialized_decode.speculative.proposers import Assistant, Lookup

from ..models import VOCABULARY, make_model
from ..quantized import as_gptq
from .calls import Changing, Collector, Pair, assert_same_cache, batch_of, cache_of, last_call
from .changes import negate_in_place

CPU = {"device": "cpu", "dtype": torch.float32}
ALWAYS = {"num_assistant_tokens_schedule": "constant"}  # on models so small, no draft pays

pytestmark = pytest.mark.filterwarnings("error:generate stays stock", "ignore:the step calls")


@pytest.fixture(autouse=True)
def _queued_ahead(monkeypatch):
    monkeypatch.setitem(pipeline.DEPTH, "cpu", pipeline.DEPTH["cuda"])


@pytest.fixture
def large(monkeypatch):
    """The hybrid reads as much as an 8B does, and any other model a twentieth of that."""
    monkeypatch.setattr(Model, "step_bytes", lambda model, tokens=1: 16e9 if len(model.layers) == 3 else 8e8)


def drafted(pair, drafting, on_host=False, **options):
    """transformers is given our tokens, without the drafting."""
    output = pair.ours.generate(**options, **drafting | ALWAYS)
    call = last_call(pair.ours)
    assert call["drafted"] and ("chosen on the CPU" in (call["reason"] or "")) == on_host
    plain = {name: value for name, value in options.items() if name not in ("past_key_values", "streamer")}
    return output, pair.replay(getattr(output, "sequences", output), **plain), call


def drafting_of(pair, way):
    """The assistant is the model with one matrix changed, so it is often right.

    Lookup needs a model that repeats itself.
    """
    if way == "lookup":
        for model in (pair.ours, pair.stock):
            rows = model.lm_head.weight.data
            rows[3:5], rows[5:] = -rows[1:3], 0
        return {"prompt_lookup_num_tokens": 5} | ALWAYS
    assistant = copy.deepcopy(pair.stock)
    assistant.model.layers[-1].mlp.down_proj.weight.data *= 0.5
    return {"assistant_model": assistant} | ALWAYS


@pytest.mark.parametrize("way", ["lookup", "assistant"])
@pytest.mark.parametrize("kind", ["hybrid", "mistral"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.2, "min_new_tokens": 6, "eos_token_id": 400},
        {"bad_words_ids": [[2, 2, 2]]},
    ],
    ids=str,
)
def test_greedy_output_with_drafts_is_plain_greedy_output(place, way, kind, options):
    pair, streamer = Pair(place, kind), Collector()
    inputs = batch_of(20, device=pair.device) | options | {"max_new_tokens": 60, "streamer": streamer}
    output, _, call = drafted(pair, drafting_of(pair, way), "bad_words_ids" in options, **inputs)
    assert 0 < call["accepted"] < call["drafted"] and streamer.seen[1:] == [*output[:, 20:].T.tolist(), "end"]


@pytest.mark.parametrize("way", ["lookup", "assistant"])
@pytest.mark.parametrize("after", range(11, 16))
def test_a_streamers_change_counts_in_the_middle_of_a_draft(place, way, after):
    def streamer(model):
        return Changing(lambda: negate_in_place(model), after)

    pair = Pair(place)
    inputs = batch_of(20, device=pair.device) | {"max_new_tokens": 22, "return_dict_in_generate": True}
    ours = pair.ours.generate(**inputs, **drafting_of(pair, way), streamer=streamer(pair.ours))
    theirs = pair.replay(ours.sequences, **inputs, streamer=streamer(pair.stock))
    assert last_call(pair.ours)["accepted"]
    assert_same_cache(cache_of(ours), cache_of(theirs), inputs["attention_mask"], pair.tolerance)


@pytest.mark.parametrize("way", ["lookup", "assistant"])
def test_a_streamer_finds_the_cache_at_its_token_between_plain_steps_and_drafts(way, monkeypatch):
    proposer = Lookup if way == "lookup" else Assistant
    offers = proposer.offers
    monkeypatch.setattr(
        proposer, "offers", lambda own, tokens, **more: len(tokens) % 7 < 2 and offers(own, tokens, **more)
    )
    pair = Pair(CPU)
    drafting, inputs = drafting_of(pair, way), batch_of(20) | {"return_dict_in_generate": True}
    for after in range(14, 20):
        cache, streamer = DynamicCache(config=pair.ours.config), Changing(lambda: 1 / 0, after)
        with pytest.raises(ZeroDivisionError):
            pair.ours.generate(
                **inputs, **drafting, max_new_tokens=30, streamer=streamer, past_key_values=cache
            )
        theirs = pair.stock.generate(**inputs, max_new_tokens=after)
        assert_same_cache(cache, cache_of(theirs), inputs["attention_mask"], pair.tolerance)
    assert {key.width > 1 for key in pair.ours.generate.runners.own._steps} == {False, True}


@pytest.mark.parametrize("way", ["lookup", "assistant"])
def test_a_seed_samples_the_same_tokens_with_drafts_and_without(place, way):
    """In BF16 a draw near an edge may part the two, so most runs must agree."""
    pair, same, accepted = Pair(place), 0, 0
    drafting, options = (
        drafting_of(pair, way),
        {"do_sample": True, "top_k": 2, "temperature": 0.4, "repetition_penalty": 1.1, "max_new_tokens": 16},
    )
    for seed in range(10):
        inputs, outputs = batch_of(6, device=pair.device) | options, []
        for more in ({}, drafting):
            torch.manual_seed(seed)
            outputs.append(pair.ours.generate(**inputs, **more))
        same, accepted = same + torch.equal(*outputs), accepted + last_call(pair.ours)["accepted"]
    assert same >= (6 if pair.device == "cuda" else 10) and accepted > 10


def test_a_stop_token_inside_a_draft_ends_the_call_and_the_cache_there(place):
    pair = Pair(place)
    inputs, drafting = (
        batch_of(9, device=pair.device) | {"max_new_tokens": 20},
        {"assistant_model": copy.deepcopy(pair.stock)} | ALWAYS,
    )
    free = pair.ours.generate(**inputs, **drafting)[0]
    for stop in free[11:15].tolist():
        cache, options = (
            DynamicCache(config=pair.ours.config),
            inputs | {"eos_token_id": stop, "return_dict_in_generate": True},
        )
        output, theirs, _ = drafted(pair, drafting, **options, past_key_values=cache)
        assert output.sequences[0, -1] == stop
        assert_same_cache(cache, cache_of(theirs), inputs["attention_mask"], pair.tolerance)


def test_drafts_that_keep_missing_back_off(large):
    model = sd.accelerate(make_model())
    model.generate(**batch_of(5), max_new_tokens=130, assistant_model=make_model("llama"))
    assert 3 < last_call(model)["drafted"] <= 25 and "drafted tokens accepted" in str(sd.report(model))
    assert "drafting paused for" in last_call(model)["reason"]


def test_other_spellings_and_calls_that_get_no_drafts(large):
    pair = Pair(CPU)
    drafting_of(pair, "lookup")
    config, inputs = GenerationConfig(prompt_lookup_num_tokens=3, max_new_tokens=30), batch_of(6)
    assert torch.equal(
        pair.ours.generate(**inputs, generation_config=config),
        pair.stock.generate(**inputs, max_new_tokens=30),
    )
    assert last_call(pair.ours)["drafted"] and config.prompt_lookup_num_tokens == 3
    pair.ours.generate(**batch_of(6, 4), max_new_tokens=9, assistant_model=make_model())
    assert "nothing is drafted: an assistant serves no batch" in last_call(pair.ours)["reason"]
    with pytest.raises(sd.InputError, match="prompt_lookup_num_tokens must be"):
        pair.ours.generate(**inputs, prompt_lookup_num_tokens=0)
    model = sd.accelerate(make_model("llama"))
    with pytest.warns(sd.SlowPathWarning, match="assistant_model"):
        model.generate(**inputs, max_new_tokens=4, assistant_model=make_model("gemma"))


def test_tokens_are_drafted_while_stop_tokens_are_banned(place):
    pair = Pair(place)
    inputs, drafting = (
        batch_of(9, device=pair.device) | {"max_new_tokens": 30},
        {"assistant_model": copy.deepcopy(pair.stock)} | ALWAYS,
    )
    stops = pair.ours.generate(**inputs)[0, 11:30:3].tolist()
    for least in (12, 13, 14, 30):
        _, _, call = drafted(pair, drafting, **inputs, min_new_tokens=least, eos_token_id=stops)
        assert call["accepted"] >= 4


def test_the_length_of_a_draft_is_read_wherever_it_is_set():
    def longest(**options):
        model.generate(**batch_of(5), max_new_tokens=9, assistant_model=assistant, **options, **ALWAYS)
        return {4: 1, 6: 3, 7: 7}[last_call(model)["drafted"]]  # eight tokens, and every draft is right

    model, assistant = sd.accelerate(make_model()), make_model()
    assert (longest(), longest(num_assistant_tokens=np.int64(1))) == (3, 1)
    assistant.generation_config.num_assistant_tokens = 20
    assert (longest(), longest(generation_config=GenerationConfig(num_assistant_tokens=1))) == (7, 1)
    with pytest.raises(sd.InputError, match="num_assistant_tokens must be 1 or more, not 0"):
        longest(num_assistant_tokens=0)


def hooked(model):
    model.model.layers[0].register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("change", "assistant", "cause"),
    [
        (hooked, lambda _: make_model("llama"), "the model has hooks"),
        (None, lambda _: hooked(make_model("llama")), "the assistant has hooks"),
        (None, lambda _: make_model("gemma"), "the assistant has no planned step"),
        (
            None,
            lambda _: make_model("llama", vocab_size=VOCABULARY + 5),
            "the assistant has another vocabulary",
        ),
        (None, lambda model: model, "the assistant is the model itself"),
    ],
)
def test_drafts_that_stay_stock_name_the_cause(change, assistant, cause):
    model = sd.accelerate(change(make_model("llama")) if change else make_model("llama"))
    with pytest.raises(sd.SlowPathWarning, match=f"it uses assistant_model, and {cause}"):
        model.generate(**batch_of(5), max_new_tokens=4, assistant_model=assistant(model))


def test_an_assistant_as_large_as_the_model_is_not_asked():
    model = sd.accelerate(make_model())
    model.generate(**batch_of(5), max_new_tokens=9, assistant_model=make_model())
    assert last_call(model)["drafted"] == 0 and "would cost more than it gives" in last_call(model)["reason"]


def test_lookup_serves_a_padded_batch(place):
    pair = Pair(place)
    inputs = batch_of(20, 7, 11, device=pair.device) | {"max_new_tokens": 40, "return_dict_in_generate": True}
    output, theirs, call = drafted(pair, drafting_of(pair, "lookup"), **inputs)
    assert 0 < call["accepted"] < call["drafted"]
    assert_same_cache(cache_of(output), cache_of(theirs), inputs["attention_mask"], pair.tolerance)


@pytest.mark.parametrize("way", ["lookup", "assistant"])
def test_the_policy_prices_a_proposers_rounds(place, way):
    pair = Pair(place)
    options = {name: value for name, value in drafting_of(pair, way).items() if name not in ALWAYS}
    inputs = batch_of(20, device=pair.device) | {"max_new_tokens": 20}
    pair.replay(pair.ours.generate(**inputs, **options), **inputs)
    costs = pair.ours.generate.runners.drivers.scheduler.backend.rounds.costs(1, Pace.GIVEN)
    assert [*costs] == ([1, 3, 7] if way == "lookup" else [1, 3]) and min(costs.values()) > 0


def test_lookup_is_priced_with_the_checks_where_the_callers_code_sees_each_token(place):
    pair = Pair(place)
    inputs = batch_of(20, device=pair.device) | {"max_new_tokens": 20}
    options = {"prompt_lookup_num_tokens": 3, "stopping_criteria": [lambda *_, **__: False]}
    pair.replay(pair.ours.generate(**inputs, **options), **inputs)
    rounds = pair.ours.generate.runners.drivers.scheduler.backend.rounds
    assert [*rounds.costs(1, Pace.GIVEN_AWAITED)] == [1, 3] and not rounds.costs(1, Pace.GIVEN)


def test_a_wider_round_of_a_call_costs_no_other_step_its_graph(place):
    pair = Pair(place)
    ids = torch.arange(pair.ours.config.vocab_size, device=pair.device)[None]  # so any token has a match
    generate = partial(pair.ours.generate, ids, attention_mask=torch.ones_like(ids), eos_token_id=None)
    generate(max_new_tokens=2, prompt_lookup_num_tokens=15)
    runner = pair.ours.generate.runners.own
    before = dict(runner._steps)
    assert before and max(key.rows for key in before) < 16
    generate(max_new_tokens=20, prompt_lookup_num_tokens=15, **ALWAYS)
    assert max(key.rows for key in runner._steps) == 16 and before.items() <= runner._steps.items()


def test_a_lookup_that_finds_nothing_says_so(large):
    model = sd.accelerate(make_model())
    model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=6, prompt_lookup_num_tokens=3)
    assert last_call(model)["drafted"] == 0 and "no match" in last_call(model)["reason"]


def test_the_cost_of_a_draft_counts_called_modules_and_more_experts():
    plain, quantized, experts = (
        sd.Decoder(model)._runner.model
        for model in (make_model(), as_gptq(make_model()), make_model("experts"))
    )
    assert plain.step_bytes(8) == plain.step_bytes() and experts.step_bytes(8) > experts.step_bytes()
    assert quantized.step_bytes() > sum(site.projection.shape.weight_bytes for site in quantized.linears())


@pytest.mark.parametrize("way", ["lookup", "assistant"])
def test_every_count_is_planned_before_the_first_token(way, monkeypatch):
    def tactics_for(table, batch):
        assert not streamer.seen[1:] or table.rows_for(batch) in table.used
        return plan(table, batch)

    pair, streamer, plan = Pair(CPU), Collector(), TacticTable.for_batch
    monkeypatch.setattr(TacticTable, "for_batch", tactics_for)
    drafted(pair, drafting_of(pair, way), **batch_of(20), max_new_tokens=40, streamer=streamer)


@pytest.mark.parametrize("options", [{}, {"bad_words_ids": [[2, 2, 2]]}], ids=str)
@pytest.mark.parametrize("failing", ["prepare", "step"])
def test_a_verify_step_that_cannot_run_leaves_plain_steps(failing, options, monkeypatch):
    def fail(*_, **__):
        raise sd.KernelError("no such kernel")

    pair, inputs = Pair(CPU), batch_of(9) | options | {"max_new_tokens": 12}
    monkeypatch.setattr(RoundRunner, failing, fail)
    assert torch.equal(
        pair.ours.generate(**inputs, assistant_model=make_model(), **ALWAYS), pair.stock.generate(**inputs)
    )
    assert "no such kernel" in last_call(pair.ours)["reason"]


def test_an_assistant_is_followed_and_not_kept_alive():
    model, assistant = sd.accelerate(make_model()), make_model(seed=1)
    model.generate(**batch_of(5), max_new_tokens=9, assistant_model=assistant, **ALWAYS)
    assert last_call(model)["accepted"] < last_call(model)["drafted"]
    assistant.model, assistant.lm_head = copy.deepcopy((model.model, model.lm_head))
    model.generate(**batch_of(5), max_new_tokens=9, assistant_model=assistant, **ALWAYS)
    assert last_call(model)["accepted"] == last_call(model)["drafted"]
    weight = weakref.ref(assistant.lm_head.weight)
    del assistant
    gc.collect()
    assert weight() is None


def test_two_models_can_assist_each_other_from_two_threads():
    def meet(ids, scores):
        if ids.shape[1] < 7:  # both are running
            barrier.wait()
        return scores

    def run(model, assistant):
        outputs.append(model.generate(**inputs, assistant_model=assistant, logits_processor=[meet], **ALWAYS))

    models, inputs = [sd.accelerate(make_model()) for _ in "ab"], batch_of(5) | {"max_new_tokens": 8}
    barrier, outputs = threading.Barrier(2, timeout=60), []
    threads = [threading.Thread(target=run, args=pair, daemon=True) for pair in (models, models[::-1])]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(90)
    assert [each.tolist() for each in outputs] == [make_model().generate(**inputs).tolist()] * 2
    assert all(last_call(model)["accepted"] for model in models)


def test_an_assistant_drafts_for_one_call_at_a_time():
    def nested():
        model.generate(**inputs)
        reasons.append(last_call(model)["reason"])

    model, reasons = sd.accelerate(make_model()), []
    inputs = batch_of(5) | {"max_new_tokens": 8, "assistant_model": make_model()} | ALWAYS
    assert torch.equal(model.generate(**inputs, streamer=Changing(nested, 3)), model.generate(**inputs))
    assert "another call is using the assistant" in reasons[0]
