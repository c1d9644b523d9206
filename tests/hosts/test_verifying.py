"""Verify steps: `Decoder.verify` and `accept`, and `generate` with drafts."""

import copy
import random

import pytest
import torch
from transformers import DynamicCache, GenerationConfig

import specialized_decode as sd
from specialized_decode.runtime import generating, speculating

from ..models import CONFIGS, VOCABULARY, assert_as_transformers, make_model, random_tokens
from ..quantized import as_gptq
from .calls import Collector, Pair, assert_same_cache, batch_of, cache_of, last_call

pytestmark = pytest.mark.filterwarnings("error:generate stays stock", "ignore:the step calls")


@pytest.fixture(autouse=True)
def _as_on_a_large_model(monkeypatch):
    monkeypatch.setitem(generating._IN_FLIGHT, "cpu", generating._IN_FLIGHT["cuda"])
    monkeypatch.setattr(speculating, "_ROUND_TRIP_BYTES", 0)
    monkeypatch.setattr(speculating, "_ALLOWANCE", 10)


@pytest.mark.parametrize("kind", [*CONFIGS, "gptq"])
def test_d6_any_number_of_drafts_can_be_accepted(place, kind, launches):
    model = as_gptq(make_model(**place)) if kind == "gptq" else make_model(kind, **place)
    decoder, history = sd.Decoder(model), random_tokens(58)
    decoder.prefill([slot := decoder.open()], [history])
    for count in range(5):
        logits = decoder.verify([slot], [draft := random_tokens(4)])
        assert_as_transformers(model, history + draft, logits[0])
        decoder.accept([slot], [count])
        history += draft[:count]
    assert_as_transformers(model, [*history, 5], decoder.step([slot], [5]))
    assert launches["gdn_accept"] == 4 * (place["device"] == "cuda" and kind in ("hybrid", "experts", "next", "gptq"))


@pytest.mark.parametrize("seed", range(3))
def test_sequences_verify_fork_step_and_leave_in_any_order(place, seed):
    model, draw = make_model(**place), random.Random(seed)
    decoder, held, drafts = sd.Decoder(model), {}, {}
    for _ in range(40):
        slots = draw.sample(sorted(held), draw.randint(min(1, len(held)), min(2, len(held))))
        action = draw.choice(["open", "fork", "close", "step", "verify", "verify", "accept", "accept"]) if held else "open"
        if action == "open" and len(held) < 4:
            held[slot := decoder.open()] = random_tokens(draw.choice([0, 1, 60, 63]))
            if held[slot]:
                decoder.prefill([slot], [held[slot]])
        elif action == "fork" and len(held) < 4:
            held[decoder.fork(slots[0])] = list(held[slots[0]])
        elif action == "close":
            decoder.close(slots[0]), held.pop(slots[0]), drafts.pop(slots[0], None)
        elif action == "step":
            held[slots[0]].append(7), drafts.pop(slots[0], None)
            assert_as_transformers(model, held[slots[0]], decoder.step(slots[:1], [7]))
        elif action == "verify":
            drafts = {slot: random_tokens(draw.randint(1, 8)) for slot in slots}
            for (slot, draft), logits in zip(drafts.items(), decoder.verify(slots, list(drafts.values())), strict=True):
                assert_as_transformers(model, held[slot] + draft, logits[: len(draft)])
                assert logits[len(draft) :].isnan().all()
        elif action == "accept" and drafts:
            slot, draft = drafts.popitem()
            decoder.accept([slot], [count := draw.randint(0, len(draft))])
            held[slot] += draft[:count]
    for slot, tokens in held.items():
        assert_as_transformers(model, [*tokens, 3], decoder.step([slot], [3]))


def test_bad_drafts_and_counts_change_nothing():
    model, tokens = make_model(), random_tokens(6)
    decoder = sd.Decoder(model, max_sequences=3, max_tokens=14)
    a, b = decoder.open(), decoder.open()
    decoder.verify([b], [[1]])
    decoder.verify([a], [tokens])
    for call, message in [
        (lambda: decoder.verify([a], [[1] * 9]), "at most 8"),
        (lambda: decoder.verify([a], [[]]), "drafts"),
        (lambda: decoder.verify([a], [[VOCABULARY]]), "outside the vocabulary"),
        (lambda: decoder.verify([a, b], [[1] * 8] * 2), "max_tokens is 14"),
        (lambda: decoder.accept([a], [7]), "a draft of 6 tokens"),
        (lambda: decoder.accept([a], [-1]), "cannot be accepted"),
        (lambda: decoder.accept([a, b], [1, 1]), "not in the latest verify"),
    ]:
        with pytest.raises(sd.Error, match=message):
            call()
    decoder.accept([a], [5])
    with pytest.raises(sd.InputError, match="has no draft"):
        decoder.accept([a], [1])
    assert_as_transformers(model, tokens, decoder.step([a], tokens[5:]))
    assert decoder.verify([], []).shape == (0, 0, VOCABULARY)


def drafted(pair, drafting, on_host=False, **options):
    """transformers is given our tokens, without the drafting that it refuses."""
    output = pair.ours.generate(**options, **drafting)
    call = last_call(pair.ours)
    assert call["drafted"] and ("on the host" in (call["reason"] or "")) == on_host
    plain = {name: value for name, value in options.items() if name not in ("past_key_values", "streamer")}
    return output, pair.replay(getattr(output, "sequences", output), **plain), call


def drafting_of(pair, way):
    """The assistant is the model with one matrix changed, so it is often right. Lookup needs a model that repeats itself."""
    if way == "lookup":
        for model in (pair.ours, pair.stock):
            rows = model.lm_head.weight.data
            rows[3:5], rows[5:] = -rows[1:3], 0
        return {"prompt_lookup_num_tokens": 5}
    assistant = copy.deepcopy(pair.stock)
    assistant.model.layers[-1].mlp.down_proj.weight.data *= 0.5
    return {"assistant_model": assistant}


@pytest.mark.parametrize("way", ["lookup", "assistant"])
@pytest.mark.parametrize("kind", ["hybrid", "mistral"])
@pytest.mark.parametrize(
    "options",
    [{}, {"repetition_penalty": 1.2, "min_new_tokens": 6, "eos_token_id": 400}, {"bad_words_ids": [[2, 2, 2]]}],
    ids=str,
)
def test_greedy_output_with_drafts_is_plain_greedy_output(place, way, kind, options):
    pair, streamer = Pair(place, kind), Collector()
    inputs = batch_of(20, device=pair.device) | options | {"max_new_tokens": 60, "streamer": streamer}
    output, _, call = drafted(pair, drafting_of(pair, way), "bad_words_ids" in options, **inputs)
    assert 0 < call["accepted"] < call["drafted"] and streamer.seen[1:] == [*output[:, 20:].T.tolist(), "end"]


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
    inputs, drafting = batch_of(9, device=pair.device) | {"max_new_tokens": 20}, {"assistant_model": copy.deepcopy(pair.stock)}
    free = pair.ours.generate(**inputs, **drafting)[0]
    for stop in free[11:15].tolist():
        cache, options = DynamicCache(config=pair.ours.config), inputs | {"eos_token_id": stop, "return_dict_in_generate": True}
        output, theirs, _ = drafted(pair, drafting, **options, past_key_values=cache)
        assert output.sequences[0, -1] == stop
        assert_same_cache(cache, cache_of(theirs), inputs["attention_mask"], pair.tolerance)


def test_drafts_that_keep_missing_back_off(monkeypatch):
    monkeypatch.setattr(speculating, "_ALLOWANCE", 0.05)
    model = sd.accelerate(make_model())
    model.generate(**batch_of(5), max_new_tokens=130, assistant_model=make_model(seed=1))
    assert 3 < last_call(model)["drafted"] <= 9 and "drafted tokens accepted" in str(sd.report(model))


def test_other_spellings_and_calls_that_get_no_drafts():
    pair = Pair({"device": "cpu", "dtype": torch.float32})
    drafting_of(pair, "lookup")
    config, inputs = GenerationConfig(prompt_lookup_num_tokens=3, max_new_tokens=30), batch_of(6)
    assert torch.equal(pair.ours.generate(**inputs, generation_config=config), pair.stock.generate(**inputs, max_new_tokens=30))
    assert last_call(pair.ours)["drafted"] and config.prompt_lookup_num_tokens == 3
    pair.ours.generate(**batch_of(6, 4), max_new_tokens=9, prompt_lookup_num_tokens=3)
    assert "nothing is drafted for a batch" in last_call(pair.ours)["reason"]
    with pytest.raises(sd.InputError, match="prompt_lookup_num_tokens must be"):
        pair.ours.generate(**inputs, prompt_lookup_num_tokens=0)
    model = sd.accelerate(make_model("llama"))
    with pytest.warns(sd.SlowPathWarning, match="assistant_model"):
        model.generate(**inputs, max_new_tokens=4, assistant_model=make_model("gemma"))
