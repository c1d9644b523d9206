"""Large batches with equal prompts and a long tail, and the memory that a trainer gets back."""

import contextlib
import gc
import random
import threading
import weakref

import pytest
import torch

import specialized_decode as sd
from specialized_decode.cache.manager import CacheManager
from specialized_decode.engine import training
from specialized_decode.engine.model_runner import ModelRunner
from specialized_decode.engine.steps import rung_for
from specialized_decode.planner.making import DEFAULT_TOKENS
from specialized_decode.planner.step_planning import StepPlanning
from specialized_decode.scheduler import scheduler
from specialized_decode.scheduler.request import Sequence

from ..drafters import draft_option, few_words
from ..models import GPU, VOCABULARY, forward, make_model, random_tokens
from .calls import Pair, batch_of, cache_of, last_call
from .test_failures import assert_no_page_is_lost

CPU = {"device": "cpu", "dtype": torch.float32}
ALWAYS = {"num_assistant_tokens": 3, "num_assistant_tokens_schedule": "constant"}


def runner_of(model):
    return vars(model)["generate"].runners.own


def repeated(inputs, rows):
    return {name: each[rows] for name, each in inputs.items()}


def ending_after(inputs, lengths):
    """The arguments of a call whose rows get so many tokens. No row can choose the stop token."""
    ends = inputs["input_ids"].shape[1] + torch.tensor(lengths, device=inputs["input_ids"].device)
    return inputs | {
        "max_new_tokens": max(lengths),
        "stopping_criteria": [lambda ids, scores, **_: ends <= ids.shape[1]],
        "eos_token_id": VOCABULARY,
        "pad_token_id": 0,
    }


@contextlib.contextmanager
def arriving_together(own):
    """The scheduler's thread starts its work when the block ends."""
    arrived, run = threading.Event(), own._background._run
    own._background._run = lambda: arrived.wait() and run()
    try:
        yield
    finally:
        arrived.set()


@pytest.fixture
def planned(monkeypatch):
    """The counts that are planned, in order. Each keeps the stock GEMMs, and a CPU has counts too."""
    counts, adopt = [], ModelRunner._adopt

    def adopt_with_counts(runner, model):
        adopt(runner, model)
        runner.tactics.counts = [*DEFAULT_TOKENS]

    monkeypatch.setattr(ModelRunner, "_adopt", adopt_with_counts)
    monkeypatch.setattr(StepPlanning, "tactics", lambda _, model, tokens: counts.append(tokens) or {})
    monkeypatch.setattr(StepPlanning, "for_prompts", lambda *_: None)
    return counts


@pytest.fixture
def prefilled(monkeypatch):
    """The length of each piece of a prompt that is run."""
    sizes, prefill = [], ModelRunner.prefill
    monkeypatch.setattr(
        ModelRunner, "prefill", lambda *args: sizes.extend(map(len, args[2])) or prefill(*args)
    )
    return sizes


def test_512_rows_fall_to_one_and_a_second_rollout_captures_nothing(place, planned, graph_counts):
    pair = Pair(place, "llama", num_hidden_layers=1)
    left = [512, 380, 250, 100, 60, 30, 10, 3]  # in two steps each
    lengths = [20] + [1 + 2 * sum(row < count for count in left) for row in range(1, 512)]
    random.Random(0).shuffle(lengths)
    inputs = ending_after(repeated(batch_of(3, 5, 2, 4, device=pair.device), [0, 1, 2, 3] * 128), lengths)
    tokens = pair.check(**inputs)
    runs, before = runner_of(pair.ours).runs, ([*planned], graph_counts["captures"])
    assert [*runs] == [512, 384, 256, 128, 64, 32, 16, 4, 1] and runs[512] <= 3
    assert torch.equal(pair.ours.generate(**inputs), tokens)
    assert planned == before[0] and graph_counts["captures"] - before[1] <= 1  # the prefill's second time


def test_the_tail_is_planned_before_the_first_token_and_only_for_a_rollout(planned, monkeypatch):
    def counts_of(rows, *, train=False, **options):
        planned.clear()
        model = sd.accelerate(make_model("llama")).train(train)
        with pytest.raises(KeyboardInterrupt):
            model.generate(**batch_of(*[3] * rows), **{"max_new_tokens": 99, "eos_token_id": 7} | options)
        return planned

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(ModelRunner, "prefill", interrupt)
    assert counts_of(40) == [64, 32, 16, 4, 1] and counts_of(8, train=True) == [8, 4, 1]
    assert counts_of(8) == [8] and counts_of(40, eos_token_id=None) == counts_of(40, max_new_tokens=5) == [64]


def test_a_schedulers_crowd_falls_by_the_same_rungs(place, planned):
    model, prompts = make_model("llama", **place, num_hidden_layers=1), [random_tokens(3) for _ in range(300)]
    lengths = [12, 10, 10] + [8] * 57 + [6] * 60 + [4] * 100 + [2] * 80
    with sd.Scheduler(model) as own:
        with arriving_together(own):
            requests = [
                own.submit(prompt, sd.SamplingParams(length, 0))
                for prompt, length in zip(prompts, lengths, strict=True)
            ]
        results = [each.result().token_ids for each in requests]
    assert [*own._runner.runs][1:] == [256, 128, 64, 4, 1] and [*map(len, results)] == lengths
    for prompt, tokens in [*zip(prompts, results, strict=True)][::30]:
        logits = forward(model, prompt + tokens)[2:-1]
        behind = logits.max(1).values - logits[range(len(tokens)), tokens]
        assert behind.max() <= (0.3 if own._runner.on_gpu else 1e-4)


def test_graphs_beyond_the_plan_share_the_pool_of_the_largest(planned):
    model = sd.accelerate(make_model("llama", num_hidden_layers=1))
    runner = runner_of(model)
    with runner.session():
        runner.cache.open(200)
        runner._shared_logits(200)  # larger ones would drop the steps too
        small, few = runner.prepare(70), runner.prepare(4)
        steps = [runner.prepare(rows) for rows in (200, *range(80, 88))]
    assert [*runner._steps.values()] == [few, *steps[1:]]
    assert len({step._graph.graph_runner for step in (small, few, *steps)}) == 3


def test_rungs_are_few_and_waste_little():
    assert sorted({*map(rung_for, range(65, 1025))}) == [128, 256, 384, 512, 768, 1024]
    assert all(batch <= rung_for(batch) < 1.5 * batch for batch in range(256, 5000))


@pytest.mark.parametrize("kind", ["hybrid", "mistral"])
@pytest.mark.parametrize("chunk", [4096, 50])
def test_equal_rows_anywhere_are_computed_once_and_sample_as_if_apart(kind, chunk, prefilled, monkeypatch):
    def generate():
        torch.manual_seed(1)
        prefilled.clear()
        return model.generate(**inputs, max_new_tokens=6, do_sample=True, repetition_penalty=1.3)

    monkeypatch.setattr(scheduler, "MAX_PREFILL", scheduler.MAX_PREFILL._replace(tokens=chunk))
    monkeypatch.setattr("specialized_decode.cache.manager._COPIED_AT_ONCE", 2)
    model, rows = sd.accelerate(make_model(kind)), [1, 0, 2, 0, 1, 1, 2, 0]
    inputs = repeated(batch_of(130, 64, 1), rows)
    shared, cache = generate(), runner_of(model).cache
    assert sum(prefilled) == 195 and len({*map(tuple, shared.tolist())}) == len(rows)
    assert cache._most_pages <= 2 + 1 + len(rows)  # the prompts' whole pages, and one for each row
    assert_no_page_is_lost(cache)
    monkeypatch.setattr(Sequence, "prompt_key", property(id))
    assert torch.equal(generate(), shared) and sum(prefilled) == inputs["attention_mask"].sum()


def test_equal_rows_give_transformers_tokens(place):
    pair = Pair(place)
    pair.check(**repeated(batch_of(70, 9, device=pair.device), [0, 1] * 20), max_new_tokens=4)


def test_equal_requests_that_arrive_together_share_a_prefill(prefilled):
    prompts, model = [random_tokens(70), random_tokens(5)] * 3, make_model()
    params = [sd.SamplingParams(1 + seed, seed=seed, logit_bias={seed: 3.0}) for seed in range(6)]
    with sd.Scheduler(model) as own:
        with arriving_together(own):
            requests = [*map(own.submit, prompts, params)]
        together = [each.result() for each in requests]
        assert prefilled == [70, 5]
        assert together == [own.submit(*each).result() for each in zip(prompts, params, strict=True)]
    assert_no_page_is_lost(own._runner.cache)


def test_a_later_request_joins_no_prefill_that_began_on_other_weights(monkeypatch):
    def step(self):
        pause = real(self)
        if 1024 in own._runner.cache.lengths.values() and not has_begun.is_set():
            has_begun.set()
            may_go_on.wait(60)
        return pause

    model, prompt, real = (
        make_model("llama", num_hidden_layers=2),
        random_tokens(1300),
        scheduler.Scheduler.step,
    )
    has_begun, may_go_on, params = (
        threading.Event(),
        threading.Event(),
        sd.SamplingParams(6, 0, stop_token_ids=()),
    )
    monkeypatch.setattr(scheduler.Scheduler, "step", step)
    with sd.Scheduler(model) as own:
        next(iter(running := own.submit([1, 2, 3], sd.SamplingParams(3000, 0, stop_token_ids=()))))
        own.submit(prompt, params)
        assert has_begun.wait(60)
        model.model.layers[0].self_attn.v_proj.weight.data.neg_()
        later = own.submit(prompt, params)
        may_go_on.set()
        found = later.result().token_ids
        running.cancel()
    assert forward(model, [*prompt, *found])[1299:-1].argmax(1).tolist() == [*found]


@pytest.mark.parametrize("seed", range(4))
def test_no_page_is_lost_among_twins_under_tight_limits(seed, monkeypatch):
    """Requests wait, are swapped out and are cancelled, in the middle of shared prompts too."""
    monkeypatch.setattr(scheduler, "CHUNK_TOKENS", 24)
    draw, model = random.Random(seed), make_model()
    prompts = [random_tokens(length) for length in (1, 63, 64, 70)]
    with sd.Scheduler(model, max_sequences=5, max_tokens=220) as own:
        with arriving_together(own):
            asked = [(draw.choice(prompts), draw.randint(1, 12)) for _ in range(12)]
            requests = [own.submit(prompt, sd.SamplingParams(count, 0)) for prompt, count in asked]
        requests[0].result()
        for each in draw.sample(requests, 3):
            each.cancel()
    for (prompt, count), result in zip(asked, (each.result() for each in requests), strict=True):
        tokens = result.token_ids
        assert forward(model, prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist() == tokens
        assert len(tokens) == count or result.finish_reason == "cancelled"
    assert not own._runner.cache.lengths
    assert_no_page_is_lost(own._runner.cache)


def live_tensors():
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor and each.numel())
    return {id(each): weakref.ref(each) for each in tensors}


def test_a_rollout_in_training_mode_leaves_no_tensor_behind(place, planned):
    model = sd.accelerate(make_model(**place)).train()
    inputs = ending_after(repeated(batch_of(5, 3, device=model.device), [0, 1] * 35), [3] * 69 + [20])
    before = live_tensors()
    model.generate(**inputs, do_sample=True)
    new = [each() for key, each in live_tensors().items() if key not in before or before[key]() is None]
    assert [each.shape for each in new] == [] and runner_of(model).cache.nbytes == 0


def test_later_rollouts_plan_nothing_and_capture_each_size_once(place, planned, graph_counts, monkeypatch):
    """The first one's pages grow several times, which costs a capture each."""
    monkeypatch.setattr("specialized_decode.cache.manager._FIRST_PAGES", 2)
    monkeypatch.setattr("specialized_decode.scheduler.backend.STRETCH", 8)
    pair, captures = Pair(place, change=lambda model: model.train()), []
    inputs = ending_after(batch_of(63, 50, 41, 30, 60, device=pair.device), [40, 38, 38, 20, 20])
    for _ in range(2):
        before = graph_counts["captures"]
        pair.check(**inputs)
        captures.append(graph_counts["captures"] - before)
    assert planned == [8, 4, 1] and captures[0] > captures[1] == 3


def test_pages_for_the_last_rollout_that_no_longer_fit_cost_no_call(monkeypatch):
    def grow_a_little(cache, slots=0, pages=0, width=0):
        if pages > 32:
            refused.append(pages)
            raise torch.OutOfMemoryError
        grow(cache, slots, pages, width)

    pair, grow, refused = Pair(CPU, "llama", lambda model: model.train()), CacheManager._grow, []
    pair.ours.generate(**batch_of(*[3] * 40), max_new_tokens=2)
    monkeypatch.setattr(CacheManager, "_grow", grow_a_little)
    pair.check(**batch_of(3), max_new_tokens=2)
    assert not refused
    runner_of(pair.ours).cache._pages_before = 40
    pair.check(**batch_of(*[3] * 20), max_new_tokens=40)
    assert refused


def keeps_memory(model):
    model.generate(**batch_of(3), max_new_tokens=2)
    return runner_of(model).cache.nbytes > 0


def test_a_model_that_is_only_served_keeps_its_graphs(graph_counts):
    for model in (make_model("llama"), make_model("llama").train().requires_grad_(False)):
        sd.accelerate(model)
        assert keeps_memory(model) and keeps_memory(model)
        before = graph_counts["captures"]
        assert keeps_memory(model) and graph_counts["captures"] == before


@pytest.mark.parametrize("sign", ["mode", "gradient", "step", "fused step"])
def test_a_sign_of_training_holds_for_some_calls_in_evaluation_mode(sign, monkeypatch):
    monkeypatch.setattr(training, "CALLS_A_SIGN", 3)
    model = sd.accelerate(make_model("llama"))
    assert keeps_memory(model)
    model.train(sign == "mode")
    if sign != "mode":
        model(**batch_of(4)).logits.sum().backward()
    if sign.endswith("step"):
        torch.optim.AdamW(model.parameters(), fused=sign == "fused step").step()
        model.zero_grad()
    assert not keeps_memory(model)
    model.eval().zero_grad()
    assert [keeps_memory(model) for _ in range(3)] == [False, False, True]


def test_the_step_of_another_models_optimizer_is_no_sign():
    model, other = sd.accelerate(make_model("llama")), torch.nn.Linear(2, 2)
    assert keeps_memory(model)
    other(torch.ones(2)).sum().backward()
    torch.optim.AdamW(other.parameters(), fused=True).step()
    assert keeps_memory(model)


def test_a_compiled_optimizer_is_a_sign_and_is_compiled_no_more_for_us():
    model, graphs = sd.accelerate(make_model("llama")), []
    optimizer = torch.optim.SGD([model.lm_head.weight])
    step = torch.compile(lambda: optimizer.step(), backend=lambda graph, _: graphs.append(graph) or graph)
    assert keeps_memory(model)
    model.lm_head.weight.grad = torch.ones_like(model.lm_head.weight)
    for _ in range(4):
        step()
    model.zero_grad()
    assert len(graphs) == 1 and not keeps_memory(model)


def test_drafts_scores_and_a_later_turn_start_from_freed_pools(place, tmp_path):
    pair = Pair(place, change=lambda model: few_words(model).train())
    sd.accelerate(pair.ours, draft=draft_option(pair.ours, "mtp", tmp_path))
    inputs, cache = repeated(batch_of(9, 9, device=pair.device), [0, 1, 0]), None
    for _ in range(2):
        options = inputs | {"max_new_tokens": 12, "return_dict_in_generate": True}
        output = pair.ours.generate(**options, **ALWAYS, past_key_values=cache)
        pair.replay(output.sequences, **options)
        assert last_call(pair.ours)["drafted"] and runner_of(pair.ours).cache.nbytes == 0
        inputs = {"input_ids": output.sequences, "attention_mask": torch.ones_like(output.sequences)}
        cache = cache_of(output)
    for query in ([], [5, 6]):
        scores = sd.score(pair.ours, query, [[3, 4]], [7, 8]).cpu()
        expected = forward(pair.stock, [*query, 3, 4])[-1].float().softmax(0)[[7, 8]].cpu()
        assert torch.allclose(scores[0].log(), expected.log(), atol=pair.tolerance)
        assert runner_of(pair.ours).cache.nbytes == 0


@pytest.mark.gpu
def test_a_training_step_peaks_no_higher_with_us():
    """Of the second step, so that planning does not count. The sampler and the logits take 200 MB."""

    def peaks(model):
        for _ in range(2):
            gc.collect(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
            ids = model.generate(**inputs, do_sample=True)
            model(ids, labels=ids).loss.backward()
            model.zero_grad()
        return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()

    model, workspaces = make_model(**GPU, vocab_size=248_320).train(), 3 * 2**25 + 2**22  # cuBLAS's
    inputs = repeated(batch_of(4, 2, device="cuda"), [0, 1] * 40)
    inputs = ending_after(inputs, [4] * 79 + [20]) | {"eos_token_id": 248_320}
    stock, ours = peaks(model), peaks(sd.accelerate(model, strict=True))
    assert ours[0] <= stock[0] + workspaces and ours[1] <= stock[1] + workspaces
    assert runner_of(model).runs[1] and runner_of(model).cache.nbytes == 0
