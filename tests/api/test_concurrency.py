"""`generate` from several threads, and what a call shares with the rest of its process."""

import gc
import os
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import specialized_decode as sd
from specialized_decode.cache import pools
from specialized_decode.cache.manager import CacheManager
from specialized_decode.engine.model_runner import ModelRunner
from specialized_decode.scheduler import pipeline, scheduler

from ..models import GPU, make_model
from .calls import Changing, Collector, Pair, assert_same_cache, batch_of, cache_of, last_call
from .changes import negate_in_place
from .test_called import with_dora, with_lora

pytestmark = pytest.mark.filterwarnings(
    "error:generate stays stock", "ignore:the step calls", "ignore:the decode"
)


@pytest.fixture(autouse=True)
def _queued_ahead(monkeypatch):
    monkeypatch.setitem(pipeline.DEPTH, "cpu", pipeline.DEPTH["cuda"])


@pytest.fixture
def together(monkeypatch):
    """Runs calls in threads. No step is launched until all have been submitted, or have ended."""

    def run(*calls):
        arrived, submit, step = [], scheduler.Scheduler.submit, scheduler.Scheduler.step
        with monkeypatch.context() as patch, ThreadPoolExecutor(len(calls)) as pool:
            patch.setattr(scheduler.Scheduler, "submit", lambda *args: (submit(*args), arrived.append(1)))
            patch.setattr(
                scheduler.Scheduler, "step", lambda own: step(own) if len(arrived) >= len(calls) else 0.01
            )
            futures = [*map(pool.submit, calls)]
            for each in futures:
                each.add_done_callback(arrived.append)
            return futures

    return run


@pytest.fixture
def batches(monkeypatch):
    """The sequences of each step."""
    sizes, advance = [], ModelRunner.advance
    monkeypatch.setattr(ModelRunner, "advance", lambda *args: sizes.append(len(args[2])) or advance(*args))
    return sizes


def test_calls_of_every_kind_share_steps_and_keep_their_own_results(place, together, batches):
    pair = Pair(place)
    kinds = [
        {"repetition_penalty": 2.0},
        {"eos_token_id": list(range(1, 40)), "pad_token_id": 0, "min_new_tokens": 5},
        {"streamer": Collector()},
        {"logits_processor": [lambda ids, scores: scores.roll(1, 1)]},
        {"stopping_criteria": [lambda ids, scores: ids[:, -1] * 0 + ids.shape[1] > 15]},
        {"return_dict_in_generate": True},
    ]
    calls = [
        batch_of(*[3 + n] * (1 + n % 2), device=pair.device) | kind | {"max_new_tokens": 12 + n}
        for n, kind in enumerate(kinds)
    ]
    futures = together(*(lambda call=call: pair.ours.generate(**call) for call in calls))
    for call, future in zip(calls, futures, strict=True):
        ours = future.result()
        theirs = pair.replay(getattr(ours, "sequences", ours), **call | {"streamer": None})
    assert_same_cache(cache_of(ours), cache_of(theirs), call["attention_mask"], pair.tolerance)
    assert max(batches) == 9 and not pair.ours.generate.runners.own.cache.lengths


def test_a_long_prompt_goes_in_chunks_between_the_steps_of_another(place, monkeypatch):
    def later():
        futures.append(pool.submit(pair.ours.generate, **long))
        while len(pair.ours.generate.runners.drivers.scheduler.requests) < 2:
            time.sleep(0.001)

    monkeypatch.setattr(scheduler, "CHUNK_TOKENS", 16)
    pair, work, futures = Pair(place), [], []
    prefill, advance = ModelRunner.prefill, ModelRunner.advance
    monkeypatch.setattr(ModelRunner, "prefill", lambda *args: work.append(len(args[2][0])) or prefill(*args))
    monkeypatch.setattr(ModelRunner, "advance", lambda *args: work.append("step") or advance(*args))
    short, long = (batch_of(n, device=pair.device) | {"max_new_tokens": 20} for n in (4, 70))
    with ThreadPoolExecutor() as pool:
        pair.ours.generate(**short, streamer=Changing(later, 2))
    pair.replay(futures[0].result(), **long)
    chunks = [each for each in work[1:] if each != "step"]
    assert sum(chunks) == 70 and max(chunks) == 16


@pytest.mark.parametrize("kind", ["hybrid", "gemma"])
@pytest.mark.parametrize("who", ["streamer", "processor"])
def test_a_call_that_is_blocked_in_its_own_code_holds_no_other_up(place, kind, who):
    pair, is_blocked, may_go_on = Pair(place, kind), threading.Event(), threading.Event()
    inputs = batch_of(5, device=pair.device) | {"max_new_tokens": 9}
    blocking = Changing(lambda: is_blocked.set() or may_go_on.wait(100), 3)
    role = {"streamer": blocking} if who == "streamer" else {"logits_processor": [blocking.process]}
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(pair.ours.generate, **inputs, **role)
        try:
            assert is_blocked.wait(100)
            pair.check(**batch_of(7, device=pair.device), max_new_tokens=9)
            if kind == "hybrid":
                sd.score(pair.ours, [1, 2], [[3]], [4])
            assert not blocked.done()
        finally:
            may_go_on.set()
    pair.replay(blocked.result(), **inputs)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_call_can_generate():
    def hold():
        with model.generate.runners.own.session():
            is_held.set(), may_go_on.wait(100)

    model, inputs = sd.accelerate(make_model("llama")), batch_of(5) | {"max_new_tokens": 4}
    expected, is_held, may_go_on = model.generate(**inputs), threading.Event(), threading.Event()
    (thread := threading.Thread(target=hold)).start()
    is_held.wait(100)
    if not (child := os.fork()):
        torch.set_num_threads(1)
        threading.Timer(60, os._exit, [2]).start()
        os._exit(int(not torch.equal(model.generate(**inputs), expected)))
    may_go_on.set(), thread.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    "work", [lambda: torch.rand(64, device="cuda"), torch.cuda.synchronize], ids=["draws", "synchronizes"]
)
@pytest.mark.parametrize(
    ("kind", "change", "path"),
    [
        ("hybrid", lambda model: model, "planned"),
        ("hybrid", with_dora, "planned"),
        ("gemma", lambda model: model, "routed"),
    ],
    ids=["read", "called", "other family"],
)
def test_another_thread_may_use_the_gpu_while_we_plan_and_capture(
    work, kind, change, path, graph_counts, empty_cache
):
    def keep_at_it():
        while not is_done.wait(1e-4):
            work()

    pair, is_done = Pair(GPU, kind, change=change, intermediate_size=264), threading.Event()
    with ThreadPoolExecutor() as pool:
        other = pool.submit(keep_at_it)
        try:
            for rows in (1, 1, 2, 2):
                pair.check(**batch_of(*[9] * rows, device="cuda"), max_new_tokens=5)
        finally:
            is_done.set()
    assert other.result() is None and graph_counts["captures"] >= 2
    assert last_call(pair.ours)["path"] == path


def test_errors_stay_with_the_calls_that_caused_them(place, together):
    pair = Pair(place, "llama", tie_word_embeddings=False)
    good, bad = (batch_of(5, device=pair.device) | {"max_new_tokens": 12} for _ in "ab")
    pair.ours.get_input_embeddings().weight.data[0] = torch.nan
    futures = together(
        lambda: pair.ours.generate(**bad | {"input_ids": 0 * bad["input_ids"]}, do_sample=True),
        lambda: pair.ours.generate(**bad, streamer=Changing(lambda: 1 / 0, 3)),
        lambda: pair.ours.generate(**good, suppress_tokens=[0]),
    )
    assert [type(each.exception()) for each in futures] == [sd.SamplingError, ZeroDivisionError, type(None)]
    pair.replay(futures[-1].result(), **good, suppress_tokens=[0])


def test_calls_with_hooks_share_no_batch_and_run_them_in_their_own_threads(place, together):
    def hooked(model):
        model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: local.sign * 3 * output)
        return model

    def generate(sign):
        local.sign = sign
        return pair.ours.generate(**inputs)

    local = threading.local()
    pair, inputs = Pair(place, change=hooked), batch_of(6, device=place["device"]) | {"max_new_tokens": 8}
    for sign, future in zip((1, -1), together(lambda: generate(1), lambda: generate(-1)), strict=True):
        local.sign = sign
        pair.replay(future.result(), **inputs)


def test_calls_wait_or_are_preempted_when_memory_runs_out(place, together, monkeypatch):
    def grow_a_little(cache, slots=0, pages=0, width=0):
        if pages > cache._page_count:
            raise torch.OutOfMemoryError("no more pages")
        grow(cache, slots, pages, width)

    monkeypatch.setattr("specialized_decode.cache.manager._FIRST_PAGES", 4)
    monkeypatch.setattr("specialized_decode.scheduler.backend.STRETCH", 8)
    pair, grow, swaps, swap_out = Pair(place), CacheManager._grow, [], CacheManager.swap_out
    monkeypatch.setattr(CacheManager, "_grow", grow_a_little)
    monkeypatch.setattr(CacheManager, "swap_out", lambda *args: swaps.append(1) or swap_out(*args))
    calls = [batch_of(50 + n, device=pair.device) | {"max_new_tokens": 24} for n in range(5)]
    calls[1]["streamer"], calls[2]["repetition_penalty"] = Collector(), 2.0
    for call, future in zip(
        calls, together(*(lambda c=c: pair.ours.generate(**c) for c in calls)), strict=True
    ):
        pair.replay(future.result(), **call | {"streamer": None})
    assert swaps
    with pytest.raises(torch.OutOfMemoryError, match="no more pages"):
        pair.ours.generate(**batch_of(300, device=pair.device), max_new_tokens=2)


@pytest.mark.parametrize("after", [3, 4])
def test_a_stalled_call_gives_its_memory_to_others_and_goes_on_whole(place, after, monkeypatch):
    def grow_a_little(cache, slots=0, pages=0, width=0):
        if pages > cache._page_count:
            raise torch.OutOfMemoryError("no more pages")
        grow(cache, slots, pages, width)

    def others():
        with pytest.raises(torch.OutOfMemoryError):
            pair.ours.generate(**batch_of(300, device=pair.device), max_new_tokens=2)
        pair.check(**batch_of(200, device=pair.device), max_new_tokens=2)
        negate_in_place(pair.ours)

    monkeypatch.setattr("specialized_decode.cache.manager._FIRST_PAGES", 4)
    pair, grow = Pair(place), CacheManager._grow
    monkeypatch.setattr(CacheManager, "_grow", grow_a_little)
    inputs = batch_of(9, device=pair.device) | {"max_new_tokens": 9}
    ours = pair.ours.generate(**inputs, streamer=Changing(others, after))
    pair.replay(ours, **inputs, streamer=Changing(lambda: negate_in_place(pair.stock), after))


def test_a_model_that_is_bound_again_after_a_streamer_has_answered_costs_no_token(place, monkeypatch):
    def launch_then_rebind(own, batch, depth):
        launch(own, batch, depth)
        if next(iter(batch)).launched == 6 and runner.model is first:
            runner.rebind()

    pair, launch = Pair(place), pipeline.Pipeline.launch
    runner, inputs = pair.ours.generate.runners.own, batch_of(6, device=pair.device) | {"max_new_tokens": 14}
    first = runner.model
    monkeypatch.setattr(pipeline.Pipeline, "launch", launch_then_rebind)
    ours = pair.ours.generate(**inputs, streamer=Collector(), return_dict_in_generate=True)
    theirs = pair.replay(ours.sequences, **inputs, return_dict_in_generate=True)
    assert_same_cache(cache_of(ours), cache_of(theirs), inputs["attention_mask"], pair.tolerance)


def test_calls_share_steps_again_after_one_has_failed(together, monkeypatch):
    def fail_once(*args):
        sizes.append(len(args[2]))
        if len(sizes) == 3:
            raise RuntimeError("by chance")
        return advance(*args)

    pair, sizes, advance = Pair({"device": "cpu"}), [], ModelRunner.advance
    monkeypatch.setattr(ModelRunner, "advance", fail_once)
    inputs = batch_of(5) | {"max_new_tokens": 12}
    for future in together(*[lambda: pair.ours.generate(**inputs)] * 3):
        pair.replay(future.result(), **inputs)
    assert sizes[2:4] == [3, 1] and 3 in sizes[4:]


def test_a_change_of_the_model_reaches_a_call_that_is_running(place):
    def change_and_call():
        pair.ours.model.layers[2].mlp.register_forward_hook(lambda module, args, output: output)
        with ThreadPoolExecutor() as pool:
            pool.submit(pair.ours.generate, **inputs).result()

    pair = Pair(place)
    inputs = batch_of(5, device=pair.device) | {"max_new_tokens": 9}
    with pytest.warns(sd.SlowPathWarning, match="the model changed during the call"):
        pair.replay(pair.ours.generate(**inputs, streamer=Changing(change_and_call, 3)), **inputs)


@pytest.mark.parametrize("kind", ["hybrid", "gemma"])
@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "streamer": Collector()}], ids=["plain", "streamed"]
)
def test_del_frees_the_weights_without_a_collection(place, kind, options):
    model, inputs = sd.accelerate(make_model(kind, **place)), batch_of(5, device=place["device"])
    model.generate(**inputs, max_new_tokens=2)
    gc.collect(), gc.disable()
    try:
        for _ in range(2):
            model.generate(**inputs, **options, max_new_tokens=4)
        weights = [*map(weakref.ref, model.parameters())]
        del model
        assert not any(each() is not None for each in weights)
    finally:
        gc.enable()


def test_generate_outlives_the_last_name_of_its_model():
    inputs = batch_of(5) | {"max_new_tokens": 4}
    generate = sd.accelerate(make_model()).generate
    assert torch.equal(generate(**inputs), make_model().generate(**inputs))
    assert generate.calls[-1].path == "references"


def test_memory_is_bounded_by_a_sliding_window(place, monkeypatch):
    monkeypatch.setattr("specialized_decode.cache.manager._FIRST_PAGES", 6)
    monkeypatch.setattr("specialized_decode.scheduler.backend.STRETCH", 32)
    pair = Pair(place, "mistral", max_position_embeddings=1024)
    options = batch_of(70, device=pair.device) | {"max_new_tokens": 420, "return_dict_in_generate": True}
    ours = pair.ours.generate(**options)
    theirs = pair.replay(ours.sequences, **options)
    assert_same_cache(cache_of(ours), cache_of(theirs), options["attention_mask"], pair.tolerance)
    assert pair.ours.generate.runners.own.cache._page_count == 6


def test_the_page_table_is_in_proportion_to_the_tokens():
    model = sd.Decoder(make_model("llama"))._runner.model
    cache = CacheManager(model.spec, torch.empty(0, device="meta"), 3000, 3_000_000)
    assert cache._table.nbytes < 2**25 and cache._table.shape[1] * 64 >= 1000


@pytest.mark.gpu
def test_batches_beyond_the_plan_keep_few_graphs():
    model = sd.accelerate(make_model("llama", **GPU))
    for rows in (90, 300, *range(80, 257, 16)):
        model.generate(**batch_of(*[3] * rows, device="cuda"), max_new_tokens=3)
    assert [step.rows for step in model.generate.runners.own._steps.values()] == [*range(144, 257, 16)]
    assert last_call(model)["path"] == "stock step"


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@pytest.mark.gpu
def test_batch_sizes_in_any_order_hold_as_much_memory_as_the_largest():
    def most_held(sizes, vocabulary=248_320):
        model = sd.accelerate(make_model("llama", **GPU, vocab_size=vocabulary))
        before, held = reserved(), []
        for rows in sizes:
            model.generate(**batch_of(*[8] * rows, device="cuda"), max_new_tokens=3, do_sample=True)
            held.append(reserved() - before)
        return max(held)

    sizes = [1, 8, *range(66, 301, 18)]
    random.Random(0).shuffle(sizes)
    most_held(sizes, 499)  # a process keeps a few streams, each with a workspace of cuBLAS's
    most_held([1, 8])  # plans
    shuffled, largest = most_held(sizes), most_held([300])
    assert shuffled < largest + 3 * 2**25


def test_an_error_for_want_of_memory_does_not_keep_the_pools(monkeypatch):
    def grown(pool, *sizes):
        if pool.dim() == 4 and sizes[0] > 100:
            raise torch.OutOfMemoryError
        return grow(pool, *sizes)

    pair, grow = Pair({"device": "cpu"}, "llama"), pools._grown
    cache = pair.ours.generate.runners.own.cache
    monkeypatch.setattr(pools, "_grown", grown)
    with pytest.raises(torch.OutOfMemoryError):
        pair.ours.generate(**batch_of(*[128] * 64), max_new_tokens=2)
    assert cache.nbytes == 0
    pair.check(**batch_of(9), max_new_tokens=4)


@pytest.mark.gpu
def test_a_prompt_that_runs_out_of_memory_gives_it_back():
    pair = Pair(GPU, "llama", num_hidden_layers=8, num_attention_heads=8, num_key_value_heads=8, head_dim=128)
    short = batch_of(9, device="cuda") | {"max_new_tokens": 4}
    pair.check(**short)
    before, total = reserved(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((before + 2**29) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError):  # its KV cache takes 1 GiB
            pair.ours.generate(**batch_of(*[256] * 128, device="cuda"), max_new_tokens=2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert reserved() < before + 2**26
    pair.check(**short)


@pytest.mark.gpu
def test_a_step_that_draws_random_numbers_is_captured_and_draws_anew():
    model = with_lora(make_model("llama", **GPU), lora_dropout=0.5).train()
    decoder = sd.Decoder(model)
    slots = [decoder.open() for _ in range(5)]
    logits = [decoder.step([slot], [7]) for slot in slots]
    assert decoder._runner.prepare(1).captured and not torch.equal(*logits[-2:])
