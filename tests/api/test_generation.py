"""What `generate` offers beyond plain greedy decoding, against the same model unaccelerated."""

import warnings

import pytest
import torch
import transformers
from transformers import (
    DynamicCache,
    GenerationConfig,
    LogitsProcessorList,
    MaxTimeCriteria,
    StoppingCriteriaList,
)

import specialized_decode as sd
from specialized_decode.scheduler import backend, pipeline

from ..kernels.test_sample import assert_drawn_from
from ..models import IMAGE, VOCABULARY, forward, make_model, random_tokens, word_tokenizer
from ..tensors import error
from .calls import Collector, Pair, assert_same_cache, batch_of, cache_of, last_call

pytestmark = pytest.mark.filterwarnings("error:generate stays stock")


@pytest.fixture(autouse=True)
def _queued_ahead(monkeypatch):
    monkeypatch.setitem(pipeline.DEPTH, "cpu", pipeline.DEPTH["cuda"])


def test_sampling_follows_the_models_own_defaults_in_distribution(place):
    model, prompt = make_model("llama", **place), random_tokens(6)
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=0.4, top_k=6, top_p=0.9, repetition_penalty=1.3
    )
    ids, rows, found = torch.tensor([prompt], device=sd.accelerate(model).device), 64, []
    for _ in range(40 if ids.is_cuda else 12):
        found += model.generate(ids, max_new_tokens=2, num_return_sequences=rows)[:, -2:].tolist()
    assert last_call(model)["path"] != "stock" and "chosen on the CPU" not in (
        last_call(model)["reason"] or ""
    )
    first = max({pair[0] for pair in found}, key=[pair[0] for pair in found].count)
    # The logits are our own: rounding may move a token across the edge of top-k.
    options = {"max_new_tokens": 1, "return_dict_in_generate": True}
    decoder = sd.Decoder(model)
    decoder.prefill([slot := decoder.open()], [prompt])
    slots = [slot, *(decoder.fork(slot) for _ in range(rows - 1))]
    logits, longer = (
        decoder.step(slots, [first] * rows)[:1].float(),
        torch.tensor([[*prompt, first]], device=model.device),
    )
    hook = model.lm_head.register_forward_hook(lambda module, args, out: logits[None])
    expected = (
        sd.restore(model)
        .generate(longer, **options, output_scores=True)
        .scores[0][0]
        .double()
        .softmax(0)
        .cpu()
    )
    hook.remove()
    assert 2 <= (expected > 0).sum() <= 6 and error(logits[0], forward(model, [*prompt, first])[-1]) < 0.05
    assert_drawn_from(torch.tensor([pair[1] for pair in found if pair[0] == first]), expected)


def test_a_seed_repeats_a_run_and_new_settings_need_no_capture(place):
    model, inputs = sd.accelerate(make_model(**place)), batch_of(5, 9, device=place["device"])

    def generate(seed, **options):
        torch.manual_seed(seed)
        return model.generate(**inputs, max_new_tokens=20, do_sample=True, **options)

    first, steps = generate(1), dict(vars(model)["generate"].runners.own._steps)
    others = [
        generate(2),
        generate(1, temperature=0.3, top_k=0, top_p=0.8, min_p=0.01, repetition_penalty=1.2),
    ]
    assert torch.equal(generate(1), first) and not any(torch.equal(each, first) for each in others)
    assert [key[:4] for key in steps] == [(2, True, 1, False)] and steps == vars(model)[
        "generate"
    ].runners.own._steps


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 3.0},
        {"suppress_tokens": list(range(1, 250)), "bad_words_ids": [[token] for token in range(300, 400)]},
        {"sequence_bias": [[[7], 9.0], [[8], 8.0]], "repetition_penalty": 2.5},
        {"do_sample": True, "top_k": 1, "repetition_penalty": 0.5},
        {"min_new_tokens": 9, "eos_token_id": list(range(1, 300)), "pad_token_id": 0},
        {"min_length": 15, "eos_token_id": list(range(1, 300)), "pad_token_id": 0, "repetition_penalty": 2.0},
        {"eos_token_id": list(range(1, 60)), "pad_token_id": 0, "repetition_penalty": 2.0},
    ],
    ids=lambda options: ", ".join(options),
)
def test_what_the_device_chooses(place, monkeypatch, options):
    monkeypatch.setattr(backend, "STRETCH", 7)
    pair, inputs = Pair(place), batch_of(5, 9, 2, device=place["device"]) | {"max_new_tokens": 25}
    tokens = pair.ours.generate(**inputs, **options)
    assert "chosen on the CPU" not in (last_call(pair.ours)["reason"] or "")
    pair.replay(
        tokens,
        **inputs,
        **{name: value for name, value in options.items() if name not in ("do_sample", "top_k")},
    )


def forbid_even(ids, scores):
    return scores.masked_fill(torch.arange(VOCABULARY, device=scores.device) % 2 == 0, -torch.inf)


def ends_high(ids, scores):
    return (ids[:, -1] > 350) & (ids.shape[1] > 11)


@pytest.mark.parametrize(
    "options",
    [
        {"logits_processor": LogitsProcessorList([forbid_even])},
        {"no_repeat_ngram_size": 1, "eos_token_id": list(range(1, 90)), "pad_token_id": 0},
        {"prefix_allowed_tokens_fn": lambda row, ids: list(range(10 * row + 1, 100))},
        {"no_repeat_ngram_size": 2, "stopping_criteria": StoppingCriteriaList([ends_high])},
        {"no_repeat_ngram_size": 2, "stopping_criteria": [ends_high], "eos_token_id": 1, "pad_token_id": 0},
        {"sequence_bias": [[[5, 6], 2.0]]},
    ],
    ids=lambda options: ", ".join(options),
)
def test_any_other_processor_runs_on_the_graphs_logits(place, options):
    Pair(place).check(on_host=True, **batch_of(5, 9, 2, device=place["device"]), max_new_tokens=15, **options)


@pytest.mark.parametrize("stops", [{}, {"eos_token_id": 1, "pad_token_id": 0}], ids=str)
@pytest.mark.parametrize("kind", ["hybrid", "gemma"])
def test_criteria_are_judged_a_step_behind(place, kind, stops):
    criteria = StoppingCriteriaList([ends_high, MaxTimeCriteria(1e6)])
    inputs = batch_of(5, 9, 2, device=place["device"]) | stops
    Pair(place, kind).check(**inputs, max_new_tokens=25, stopping_criteria=criteria)


@pytest.mark.parametrize("length", [8, 9])
@pytest.mark.parametrize("kind", ["hybrid", "gemma"])
def test_the_step_beyond_a_criterion_is_not_in_the_cache(place, kind, length):
    pair, inputs = Pair(place, kind), batch_of(5, device=place["device"])
    options = {"max_new_tokens": 20, "return_dict_in_generate": True}
    options["stopping_criteria"] = [
        lambda ids, _: torch.full((1,), ids.shape[1] == length, device=ids.device)
    ]
    ours = pair.check(**inputs, **options)
    theirs = pair.replay(ours.sequences, **inputs, **options)
    runners = pair.ours.generate.runners
    assert ours.sequences.shape[1] == length == 5 + (runners.own or runners.fallback).runs.total()
    assert_same_cache(cache_of(ours), cache_of(theirs), inputs["attention_mask"], pair.tolerance)


@pytest.mark.parametrize("kind", ["hybrid", "gemma"])
def test_a_seed_gives_one_text_whoever_applies_the_processors(place, kind):
    def generate(**more):
        torch.manual_seed(3)
        output = model.generate(**inputs, **options, **more)
        return getattr(output, "sequences", output).tolist()

    model = sd.accelerate(make_model(kind, **place, tie_word_embeddings=False))
    inputs = batch_of(4, 7, device=place["device"]) | {"max_new_tokens": 12, "do_sample": True}
    options = {
        "temperature": 1.3,
        "top_k": 30,
        "top_p": 0.9,
        "repetition_penalty": 1.2,
        "presence_penalty": 0.5,
    }
    expected = generate()
    assert "chosen on the CPU" not in (last_call(model)["reason"] or "") and len(set(expected[0])) > 8
    assert generate(output_scores=True, return_dict_in_generate=True) == expected
    assert generate(logits_processor=[lambda ids, scores: scores]) == expected
    assert "chosen on the CPU" in last_call(model)["reason"]


@pytest.mark.parametrize("beams", [1, 2])
def test_presence_and_frequency_penalties_count_the_generated_tokens(place, beams):
    def penalize(ids, scores):
        for row, tokens in enumerate(ids[:, 6:].tolist()):
            for token in set(tokens):
                scores[row, token] -= -3 + 1.5 * tokens.count(token)
        return scores

    pair, inputs = (
        Pair(place),
        batch_of(6, 3, device=place["device"]) | {"max_new_tokens": 16, "num_beams": beams},
    )
    with warnings.catch_warnings(action="ignore" if beams > 1 else "error", category=sd.SlowPathWarning):
        warnings.filterwarnings("ignore", "the model is not on a GPU")
        tokens = pair.ours.generate(**inputs, presence_penalty=-3, frequency_penalty=1.5)
    if beams > 1:
        assert torch.equal(tokens, pair.stock.generate(**inputs, logits_processor=[penalize]))
    else:
        assert "chosen on the CPU" not in (last_call(pair.ours)["reason"] or "")
        pair.replay(tokens, **inputs, logits_processor=[penalize])
    assert not torch.equal(tokens, pair.stock.generate(**inputs))
    with pytest.raises(sd.InputError, match="presence_penalty must be a finite number"):
        pair.ours.generate(**inputs, presence_penalty="high")


def test_a_processor_that_mixes_rows_sees_the_finished_ones_too():
    pair, inputs = Pair({"device": "cpu"}), batch_of(5, 9) | {"max_new_tokens": 20, "pad_token_id": 0}
    inputs["logits_processor"] = LogitsProcessorList([lambda ids, scores: scores - scores.flip(0)])
    stop = pair.stock.generate(**inputs)[0, 11].item()
    tokens = pair.check(on_host=True, **inputs, eos_token_id=stop)
    assert tokens[0, -3] == 0 != tokens[1, -1]


@pytest.mark.parametrize("length", [11.5, 12.0, torch.tensor(12), torch.inf], ids=str)
def test_a_length_need_not_be_an_int(length):
    stopping = StoppingCriteriaList([transformers.MaxLengthCriteria(length)])
    options = {"min_new_tokens": 9, "eos_token_id": list(range(1, 300)), "max_new_tokens": 30}
    assert Pair({"device": "cpu"}).check(**batch_of(5), **options, stopping_criteria=stopping).shape[1] >= 12


@pytest.mark.parametrize("where", ["argument", "config", "model"])
def test_stop_strings(place, where):
    pair, inputs, tokenizer = Pair(place), batch_of(5, device=place["device"]), word_tokenizer()
    free = pair.ours.generate(**inputs, max_new_tokens=12)[0].tolist()
    options = {"max_new_tokens": 12, "stop_strings": [f"w{free[10]}."]}
    if where == "model":
        pair.ours.generation_config.stop_strings = pair.stock.generation_config.stop_strings = options.pop(
            "stop_strings"
        )
    options = {"generation_config": GenerationConfig(**options)} if where == "config" else options
    assert (
        pair.check(**inputs, **options, tokenizer=tokenizer)[0].tolist()
        == free[: free.index(free[10], 5) + 1]
    )
    assert pair.check(**inputs, **options | {"stop_strings": None}, tokenizer=tokenizer)[0].tolist() == free


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.5}, {"no_repeat_ngram_size": 2}], ids=str)
def test_finished_rows_leave_the_batch(place, options):
    pair, inputs = (
        Pair(place),
        batch_of(5, 9, 2, device=place["device"]) | options | {"max_new_tokens": 30, "pad_token_id": 0},
    )
    free = pair.ours.generate(**inputs)[:, 9:].tolist()
    stops = [next(token for token in free[row][2:] if token not in free[2]) for row in (0, 1)]
    engine, inputs = vars(pair.ours)["generate"].runners.own, inputs | {"eos_token_id": stops}
    tokens = pair.check(on_host="no_repeat_ngram_size" in options, **inputs)
    assert (
        len(engine.runs) == 1 and (tokens[:2, -1] == 0).all()
    )  # no count is planned in the middle of a call
    pair.ours.generate(**batch_of(3, device=place["device"]), max_new_tokens=1)
    pair.check(on_host="no_repeat_ngram_size" in options, **inputs)
    assert engine.runs[1] >= 3


def test_returned_sequences_share_one_prefill(place, monkeypatch):
    model, sizes = sd.accelerate(make_model(**place)), []
    engine, inputs = vars(model)["generate"].runners.own, batch_of(70, 3, device=place["device"])
    prefill = engine.prefill
    monkeypatch.setattr(engine, "prefill", lambda *args: sizes.append([*map(len, args[1])]) or prefill(*args))
    output = model.generate(
        **inputs, max_new_tokens=8, do_sample=True, top_k=3, num_return_sequences=4
    ).tolist()
    assert sizes == [[70, 3]] and len(set(map(tuple, output))) > 4
    for row, tokens in enumerate(output):
        logits = forward(model, tokens[0 if row < 4 else 67 :])[-9:-1]
        assert (logits.topk(3).values[:, -1] - logits[range(8), tokens[-8:]]).max() <= (
            0.3 if engine.on_gpu else 1e-4
        )


@pytest.mark.parametrize("kind", ["hybrid", "llama"])
def test_a_returned_dictionary_has_transformers_scores_logits_and_cache(place, kind):
    pair, inputs = Pair(place, kind), batch_of(2, 70, device=place["device"])
    options = {
        "max_new_tokens": 9,
        "return_dict_in_generate": True,
        "output_scores": True,
        "output_logits": True,
    }
    options |= {
        "eos_token_id": list(range(1, 120)),
        "pad_token_id": 0,
        "logits_processor": LogitsProcessorList([forbid_even]),
    }
    ours = pair.check(on_host=True, **inputs, **options)
    theirs = pair.replay(ours.sequences, **inputs, **options)
    assert type(ours) is type(theirs) and list(ours) == list(theirs)
    assert error(torch.stack(ours.logits), torch.stack(theirs.logits)) < pair.tolerance / 3
    assert torch.equal(torch.stack(ours.scores), forbid_even(None, torch.stack(ours.logits)))
    assert_same_cache(cache_of(ours), cache_of(theirs), inputs["attention_mask"], pair.tolerance)


@pytest.mark.parametrize(
    ("kind", "lengths"), [("hybrid", [66]), ("hybrid", [1, 5]), ("llama", [7]), ("multimodal", [7])], ids=str
)
def test_a_chat_hands_its_cache_on_and_prefills_only_what_is_new(place, monkeypatch, kind, lengths):
    pair, inputs, sizes = Pair(place, kind), batch_of(*lengths, device=place["device"]), []
    inputs["input_ids"] += inputs["input_ids"] == IMAGE
    engine, cache = vars(pair.ours)["generate"].runners.own, DynamicCache(config=pair.ours.config)
    prefill = engine.prefill
    monkeypatch.setattr(engine, "prefill", lambda *args: sizes.append(len(args[1][0])) or prefill(*args))
    stops = {"eos_token_id": list(range(10, 130)), "pad_token_id": 0} if len(lengths) == 1 else {}
    for turn, added in enumerate((0, 1, 4, 2)):
        options = inputs | stops | {"max_new_tokens": (9, 1, 2, 9)[turn]}
        with torch.inference_mode():
            tokens = pair.check(**options, past_key_values=cache)
        theirs = pair.replay(tokens, **options, return_dict_in_generate=True)
        assert_same_cache(cache, cache_of(theirs), inputs["attention_mask"], pair.tolerance)
        ids = torch.cat([tokens, torch.full((len(tokens), added), 7, device=tokens.device)], dim=1)
        mask = torch.nn.functional.pad(
            inputs["attention_mask"], (0, ids.shape[1] - inputs["input_ids"].shape[1]), value=1
        )
        inputs = {"input_ids": ids, "attention_mask": mask}
    assert sizes == [lengths[0], 1, 2, 5]


def test_a_cache_goes_back_and_forth_between_transformers_and_us():
    pair, ids = Pair({"device": "cpu"}), batch_of(6)["input_ids"]
    expected, cache = pair.stock.generate(ids, max_new_tokens=16), DynamicCache(config=pair.stock.config)
    for model in (pair.stock, pair.ours, pair.stock):
        ids = model.generate(ids, max_new_tokens=4, past_key_values=cache)
    rest = pair.ours.generate(
        ids[:, -1:], attention_mask=torch.ones_like(ids), max_new_tokens=4, past_key_values=cache
    )
    assert torch.equal(torch.cat([ids[:, :-1], rest], dim=1), expected)


def test_an_unknown_cache_stays_stock():
    class Mine(DynamicCache):
        pass

    pair, inputs = Pair({"device": "cpu"}), batch_of(6) | {"max_new_tokens": 4}
    with pytest.warns(sd.SlowPathWarning, match="its cache is a Mine"):
        output = pair.ours.generate(**inputs, past_key_values=Mine(config=pair.ours.config))
    assert torch.equal(output, pair.stock.generate(**inputs))


def test_inputs_embeds(place):
    pair, inputs = Pair(place), batch_of(3, 70, device=place["device"])
    embeds = pair.stock.get_input_embeddings()(inputs.pop("input_ids")).detach()
    assert pair.check(inputs_embeds=embeds, **inputs, max_new_tokens=12).shape == (2, 12)


@pytest.mark.parametrize("reason", ["do not fit together", "prefill_chunk_size"])
def test_a_filled_cache_that_transformers_would_slice_in_its_own_way_stays_stock(reason):
    pair, ids, outputs = Pair({"device": "cpu"}, "llama"), batch_of(12)["input_ids"], []
    embeds = pair.stock.get_input_embeddings()(ids[:, 4:]).detach()
    inputs = (
        {"input_ids": ids[:, 4:], "prefill_chunk_size": 3} if "chunk" in reason else {"inputs_embeds": embeds}
    )
    with pytest.warns(sd.SlowPathWarning, match=reason):
        for model in (pair.stock, pair.ours):
            cache = cache_of(pair.stock.generate(ids[:, :4], max_new_tokens=1, return_dict_in_generate=True))
            outputs.append(
                model.generate(
                    **inputs, attention_mask=torch.ones_like(ids), past_key_values=cache, max_new_tokens=5
                )
            )
    assert torch.equal(*outputs)


def test_the_host_encodes_an_image_and_later_text_is_as_if_alone(place):
    pair, device = Pair(place, "multimodal"), place["device"]
    ids = torch.tensor([[9, 1, *[IMAGE] * 12, 2, 20, 30]], device=device)
    image = {
        "pixel_values": torch.randn(48, 3 * 2 * 16 * 16, device=device, dtype=place["dtype"]),
        "image_grid_thw": torch.tensor([[1, 6, 8]], device=device),
    }
    options = {"max_new_tokens": 12, "return_dict_in_generate": True}
    text = {"input_ids": torch.tensor([[9, 8, 7]], device=device), "max_new_tokens": 6}
    alone = pair.check(**text)

    def inputs(ids):
        return {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "mm_token_type_ids": (ids == IMAGE).int(),
        }

    first = pair.check(**inputs(ids), **image, **options)
    assert pair.ours.model.rope_deltas.item() == -8
    assert_same_cache(
        cache_of(first),
        cache_of(pair.replay(first.sequences, **inputs(ids), **image, **options)),
        ids > 0,
        pair.tolerance,
    )
    longer = torch.nn.functional.pad(first.sequences, (0, 3), value=40)
    second = pair.ours.generate(**inputs(longer), max_new_tokens=6, past_key_values=cache_of(first))
    pair.replay(second, **inputs(longer), **image, max_new_tokens=6)
    assert torch.equal(pair.check(**text), alone)


def test_the_host_encodes_a_video():
    pair, frame = Pair({"device": "cpu"}, "multimodal"), [1, 4, 4, 4, 4, 2]
    pair.ours.config.video_token_id = pair.stock.config.video_token_id = 4
    ids = torch.tensor([[9, *frame, 11, *frame, 20, 30]])
    video = {
        "pixel_values_videos": torch.randn(32, 3 * 2 * 16 * 16),
        "video_grid_thw": torch.tensor([[2, 4, 4]]),
    }
    pair.check(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        mm_token_type_ids=2 * (ids == 4),
        **video,
        max_new_tokens=12,
    )
    assert pair.ours.model.rope_deltas.item() == -4


def test_a_pipeline_saving_and_training_keep_working(place, tmp_path):
    pair, inputs = Pair(place), batch_of(6, device=place["device"]) | {"max_new_tokens": 6}
    pipeline = transformers.pipeline(
        "text-generation", pair.ours, tokenizer=word_tokenizer(), device=place["device"]
    )
    assert (
        pipeline("w5. w6.", max_new_tokens=4)[0]["generated_text"].count("w") == 6
        and last_call(pair.ours)["path"] != "stock"
    )
    before = pair.check(**inputs)
    with warnings.catch_warnings(action="ignore"):
        pair.ours.train()(input_ids=before, labels=before.flip(1)).loss.backward()
    torch.optim.SGD(pair.ours.parameters(), lr=0.3).step()
    pair.ours.eval().save_pretrained(tmp_path)
    pair.stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(pair.device)
    assert not torch.equal(pair.check(**inputs), before)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("options", [{"do_sample": True}, {"no_repeat_ngram_size": 2}], ids=str)
def test_a_call_that_fails_frees_its_slots(place, failure, options):
    class Impatient(Collector):
        def put(self, tokens):
            super().put(tokens)
            if len(self.seen) == 4:
                raise failure

    pair = Pair(place)
    first = pair.ours.generate(
        **batch_of(5, device=place["device"]), max_new_tokens=3, return_dict_in_generate=True
    )
    call = {"input_ids": first.sequences, "past_key_values": cache_of(first), "max_new_tokens": 8}
    with pytest.raises(failure):
        pair.ours.generate(**call, **options, streamer=Impatient())
    sequences = vars(pair.ours)["generate"].runners.own.cache
    assert not sequences.lengths and len(sequences._free_pages) == sequences._page_count
    assert cache_of(first).get_seq_length() == 10
    pair.check(input_ids=first.sequences, max_new_tokens=8)
