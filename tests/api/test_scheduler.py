"""`sd.Scheduler` and `sd.SamplingParams`."""

import asyncio
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import BatchEncoding

import specialized_decode as sd
from specialized_decode.cache.manager import CacheManager
from specialized_decode.engine.model_runner import ModelRunner
from specialized_decode.scheduler import pipeline
from specialized_decode.scheduler import scheduler as loop

from ..kernels.test_sample import processed
from ..models import GPU, VOCABULARY, forward, make_model, random_tokens
from .test_failures import assert_no_page_is_lost


@pytest.fixture(autouse=True)
def _queued_ahead(monkeypatch):
    monkeypatch.setitem(pipeline.DEPTH, "cpu", pipeline.DEPTH["cuda"])


def assert_follows(model, prompt, params, result):
    """Each token is among transformers' top k after the same penalties, and has its log-probability."""
    tokens, tolerance = result.token_ids, 0.3 if model.device.type == "cuda" else 1e-3
    loose = sd.SamplingParams(**vars(params) | {"temperature": 1, "top_k": 0, "top_p": 1})
    for index, logits in enumerate(forward(model, prompt + tokens)[len(prompt) - 1 : -1].float().cpu()):
        scores = processed(logits, loose, prompt, tokens[:index])
        if index < params.min_new_tokens:
            scores[[*params.stop_token_ids]] = -math.inf
        assert (
            scores[tokens[index]] >= scores.topk(params.top_k if params.temperature else 1)[0][-1] - tolerance
        )
        if params.logprobs is not None:
            expected = logits.log_softmax(0)
            assert result.logprobs[index] == pytest.approx(float(expected[tokens[index]]), abs=tolerance)
            found = [*result.top_logprobs[index].values()] if params.logprobs else []
            assert found == pytest.approx(expected.topk(params.logprobs)[0].tolist(), abs=tolerance)


def test_tokens_come_by_iteration_by_async_iteration_and_as_a_result():
    async def gathered(request):
        return [token async for token in request]

    model, prompt = make_model(), random_tokens(9)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=12)[0, 9:].tolist()
    with sd.Scheduler(model) as scheduler:
        first, second, third = (scheduler.submit(prompt, sd.SamplingParams(12, 0)) for _ in range(3))
        assert [*first] == asyncio.run(gathered(second)) == expected == [*first]
    result = third.result(0)
    assert (result.token_ids, result.finish_reason, result.logprobs) == (expected, "length", None)
    with pytest.raises(sd.InputError, match="closed"):
        scheduler.submit(prompt)


def test_the_models_own_stop_tokens_count_unless_others_are_given():
    model, prompt = make_model(), random_tokens(9)
    free = model.generate(torch.tensor([prompt]), max_new_tokens=8)[0, 9:].tolist()
    model.generation_config.eos_token_id = free[3]
    with sd.Scheduler(model) as scheduler:
        stopped = scheduler.submit(prompt, sd.SamplingParams(8, 0)).result()
        assert (stopped.token_ids, stopped.finish_reason) == (free[: free.index(free[3]) + 1], "stop")
        assert [*scheduler.submit(prompt, sd.SamplingParams(8, 0, stop_token_ids=[]))] == free


def test_beside_a_running_request_each_waiting_prompt_adds_to_a_chunk(monkeypatch):
    monkeypatch.setattr(loop, "CHUNK_TOKENS", 10)
    chunks, prefill = [], ModelRunner.prefill
    monkeypatch.setattr(ModelRunner, "prefill", lambda *a: chunks.append(sum(map(len, a[2]))) or prefill(*a))
    with sd.Scheduler(make_model("llama")) as scheduler:
        next(iter(running := scheduler.submit([1], sd.SamplingParams(10**6))))
        with scheduler._runner.lock:
            waiting = [scheduler.submit(random_tokens(30), sd.SamplingParams(1)) for _ in range(3)]
        [each.result() for each in waiting]
        running.cancel()
    assert (max(chunks), chunks[-1], sum(chunks)) == (30, 10, 91)


def test_a_block_that_raises_cancels_its_requests():
    with pytest.raises(ZeroDivisionError), sd.Scheduler(make_model("llama")) as scheduler:
        request = scheduler.submit([1, 2], sd.SamplingParams(10**6))
        next(iter(request))
        with pytest.raises(TimeoutError):
            request.result(0)
        raise ZeroDivisionError
    assert request.result(0).finish_reason == "cancelled" and request.result().token_ids
    assert not scheduler._runner.cache.lengths


def test_a_change_of_the_model_is_seen_by_the_next_request(place):
    model, prompt, params = (
        make_model("llama", **place),
        random_tokens(6),
        sd.SamplingParams(6, 0, logprobs=0),
    )
    with sd.Scheduler(model) as scheduler:
        before = scheduler.submit(prompt, params).result()
        model.model.layers[0].register_forward_hook(lambda module, args, output: -output)
        with pytest.warns(sd.SlowPathWarning, match="uncaptured"):
            after = [each.result() for each in [scheduler.submit(prompt, params) for _ in "ab"]]
    assert before.token_ids != after[0].token_ids == after[1].token_ids
    assert_follows(model, prompt, params, after[0])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_new_tokens": 0}, "max_new_tokens must be 1 or more"),
        ({"max_new_tokens": 2.5}, "must be an integer, not float"),
        ({"max_new_tokens": 10**30}, "the limit is"),
        ({"temperature": -1}, "temperature must be 0 or more"),
        ({"temperature": math.nan}, "temperature must be a finite number"),
        ({"top_p": 1.5}, "top_p must be from 0 to 1"),
        ({"repetition_penalty": 0}, "above 0"),
        ({"logprobs": 21}, "the limit is 20"),
        ({"logit_bias": dict.fromkeys(range(VOCABULARY), -math.inf)}, "bans every token"),
        ({"stop_token_ids": torch.tensor(2)}, "a collection of token ids, not Tensor"),
        ({"stop_token_ids": 2}, "a collection of token ids"),
        ({"stop_token_ids": [VOCABULARY]}, "outside the vocabulary"),
        ({"logit_bias": {"5": 1}}, "a token of logit_bias must be an integer"),
        ({"logit_bias": {5: math.inf}}, "a value of logit_bias"),
        ({"logit_bias": {VOCABULARY: 1}}, "outside the vocabulary"),
        ({"logit_bias": {n: n / 2000 for n in range(1024)}}, "1,023 different values"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_parameters_are_refused_by_name(fields, message):
    with pytest.raises(sd.InputError, match=message):
        sd.Scheduler(make_model("llama")).submit([1], sd.SamplingParams(**fields))


def test_a_tokenizers_output_is_a_prompt_without_its_padding():
    prompt, params = random_tokens(9), sd.SamplingParams(6, 0, logprobs=0)
    encoded = BatchEncoding({"input_ids": [0, 0, *prompt], "attention_mask": [0, 0] + [1] * 9})
    with sd.Scheduler(make_model("llama")) as scheduler:
        ours, plain = (scheduler.submit(each, params).result() for each in (encoded, prompt))
    assert (ours.token_ids, ours.logprobs) == (plain.token_ids, plain.logprobs)


def test_a_request_that_could_never_run_is_refused_at_once():
    with sd.Scheduler(make_model("llama"), max_tokens=20) as scheduler:
        with pytest.raises(sd.CapacityError, match="21 tokens and max_tokens is 20"):
            scheduler.submit([1] * 10, sd.SamplingParams(12))
        with pytest.raises(sd.InputError, match="prompt_ids is empty"):
            scheduler.submit([])
        assert len([*scheduler.submit([1] * 10, sd.SamplingParams(11))]) == 11


def random_request(draw, longest=60):
    fields = {"temperature": draw.choice([0, 0.9]), "top_k": 4, "seed": draw.getrandbits(70)}
    fields |= {"stop_token_ids": draw.sample(range(VOCABULARY), 8), "max_new_tokens": draw.randint(1, 30)}
    options = {
        "repetition_penalty": 1.4,
        "presence_penalty": 1,
        "frequency_penalty": -0.2,
        "min_new_tokens": 9,
    }
    options |= {"logit_bias": {7: 2.5, 9: -math.inf}, "logprobs": draw.choice([0, 3])}
    fields |= {name: value for name, value in options.items() if draw.random() < 0.3}
    fields["logit_bias"] = fields.get("logit_bias", {}) | {0: -math.inf}
    return [draw.randrange(1, VOCABULARY) for _ in range(draw.randint(1, longest))], sd.SamplingParams(
        **fields
    )


@pytest.mark.parametrize("seed", range(4))
def test_random_arrivals_cancellations_and_errors_in_a_pool_that_is_too_small(place, seed, monkeypatch):
    monkeypatch.setattr(loop, "CHUNK_TOKENS", 24)
    swaps, swap_out = [], CacheManager.swap_out
    monkeypatch.setattr(CacheManager, "swap_out", lambda *args: swaps.append(1) or swap_out(*args))
    draw, model = (
        random.Random(seed),
        make_model(["hybrid", "mistral"][seed % 2], **place, tie_word_embeddings=False),
    )
    model.get_input_embeddings().weight.data[0] = torch.nan
    submitted = []
    with sd.Scheduler(model, max_sequences=4, max_tokens=100) as scheduler:
        with scheduler._runner.lock:  # three arrive together, and outgrow the pool
            for _ in range(3):
                prompt, params = random_tokens(20), sd.SamplingParams(30, 0, logit_bias={0: -math.inf})
                submitted.append((scheduler.submit(prompt, params), prompt, params, "end"))
        for _ in range(20):
            (prompt, params), fate = random_request(draw, 30), draw.choice(["end"] * 4 + ["cancel", "fail"])
            if fate == "fail":
                prompt, params = [*prompt, 0], sd.SamplingParams(9)
            submitted.append((scheduler.submit(prompt, params), prompt, params, fate))
            if fate == "cancel" or draw.random() < 0.2:  # the next arrives while this one runs
                try:
                    next(iter(submitted[-1][0]))
                except sd.SamplingError:
                    continue
            if fate == "cancel":
                submitted[-1][0].cancel()
    assert_no_page_is_lost(scheduler._runner.cache)
    assert swaps and scheduler._runner.cache.slot_count == 4
    with sd.Scheduler(model) as alone:
        same = []
        for request, prompt, params, fate in submitted:
            if fate == "fail":
                with pytest.raises(sd.SamplingError):
                    request.result()
                continue
            result, expected = request.result(), alone.submit(prompt, params).result()
            assert_follows(model, prompt, params, result)
            assert result.finish_reason != "cancelled" or fate == "cancel"
            count = len(result.token_ids) if result.finish_reason == "cancelled" else None
            same.append(result.token_ids == expected.token_ids[:count])
    assert sum(same) >= len(same) * (
        0.6 if model.device.type == "cuda" else 1
    )  # in BF16, near-ties part them


@pytest.mark.gpu
def test_a_soak_from_eight_threads_ends_with_flat_memory_and_no_lost_page():
    def client(draw):
        while runner.runs.total() < goal:
            prompt, params = random_request(draw, 200)
            request = scheduler.submit(
                prompt, sd.SamplingParams(**vars(params) | {"max_new_tokens": 500, "stop_token_ids": ()})
            )
            for count, _ in enumerate(request):
                if count == 400 and draw.random() < 0.2:
                    request.cancel()

    memory, draws = [], [*map(random.Random, range(8))]
    with sd.Scheduler(make_model(**GPU), max_sequences=6, max_tokens=2500) as scheduler:
        runner = scheduler._runner
        for goal in (25_000, 100_000):  # noqa: B007
            with ThreadPoolExecutor(8) as pool:
                [*pool.map(client, draws)]
            memory.append(torch.cuda.memory_allocated())
    assert memory[1] <= memory[0] + 2**20
    assert_no_page_is_lost(runner.cache)
