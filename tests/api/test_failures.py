"""A call that fails or is interrupted costs other calls nothing."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import specialized_decode as sd
from specialized_decode.cache import manager, pools

from ..models import make_model, random_tokens
from ..tensors import same_bits
from .calls import Collector, batch_of, last_call


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("at", [0, 3])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("hybrid", {}),
        ("hybrid", {"no_repeat_ngram_size": 9}),
        ("hybrid", {"prompt_lookup_num_tokens": 3}),
        ("gemma", {}),
    ],
    ids=str,
)
def test_sampling_from_logits_that_are_not_finite_raises_for_that_call_alone(place, kind, options, at, value):
    model = sd.accelerate(make_model(kind, **place, tie_word_embeddings=False))
    inputs = batch_of(5, device=model.device) | options | {"max_new_tokens": 9, "do_sample": True, "top_k": 1}
    expected, table, streamer = (
        model.generate(**inputs),
        model.get_input_embeddings().weight.data,
        Collector(),
    )
    token = int(expected[0, 4 + at])
    first_fed = max(0, expected[0].tolist().index(token) - 4)
    row, table[token] = table[token].clone(), value
    with pytest.raises(sd.SamplingError, match="NaN or infinite"):
        model.generate(**inputs, streamer=streamer)
    assert len(streamer.seen) == 1 + first_fed
    table[token] = row
    assert torch.equal(model.generate(**inputs), expected) and last_call(model)["path"] != "stock"


def test_an_error_of_ours_that_a_processor_raises_is_the_callers():
    def processor(ids, scores):
        if ids.shape[1] == 7 and not raised:
            raised.append(True)
            raise sd.UnsupportedError("from another model")
        return scores

    raised = []
    with pytest.raises(sd.UnsupportedError, match="from another model"):
        sd.accelerate(make_model()).generate(**batch_of(5), max_new_tokens=6, logits_processor=[processor])


@contextlib.contextmanager
def interrupted(nth, interrupt):
    """At the `nth` call that the page bookkeeping makes, or return from one.

    Gives a list that then holds True.
    """
    fired, count = [], itertools.count()

    def watch(frame, event, argument):
        files = (frame.f_code.co_filename, frame.f_back and frame.f_back.f_code.co_filename)
        if {manager.__file__, pools.__file__} & {*files} and not fired and next(count) == nth:
            fired.append(True)
            interrupt()

    sys.setprofile(watch)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield fired
    finally:
        sys.setprofile(None)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def assert_no_page_is_lost(sequences):
    sequences.close_all()
    sequences.reserve({})
    assert sorted(sequences._free_pages) == [*range(sequences._page_count)] and not sequences._sharers
    assert sorted(sequences._free_slots) == [*range(sequences.slot_count)]


@pytest.mark.parametrize("action", ["fork", "step", "prefill", "close"])
def test_ctrl_c_anywhere_in_the_bookkeeping_leaves_every_sequence_whole(place, action):
    """Two forks share a part-filled page. The call is on the first of them."""

    def run(nth):
        decoder.prefill([parent := decoder.open()], [prompt])
        one, two, made = decoder.fork(parent), decoder.fork(parent), []
        calls = {
            "fork": lambda: made.append(decoder.fork(one)),
            "step": lambda: decoder.step([one], [7]),
            "prefill": lambda: decoder.prefill([one], [[7, 8, 9]]),
            "close": lambda: decoder.close(one),
        }
        with interrupted(nth, ctrl_c) as fired:
            calls[action]()
        assert sequences.lengths.keys() | {one} == {parent, one, two, *made}
        if sequences.lengths.get(one) == len(prompt) and not made:  # it was undone
            calls[action]()
        decoder.prefill([fresh := decoder.open()], [[3] * 5])  # would overwrite a page that was freed wrongly
        slots = [two, parent, fresh, *made, *[one] * (action != "close")]
        logits = decoder.step(slots, range(1, len(slots) + 1))
        assert_no_page_is_lost(sequences)
        return logits, fired

    decoder, prompt = sd.Decoder(make_model(**place), max_sequences=6, max_tokens=600), random_tokens(62)
    sequences = decoder._runner.cache
    expected = [run(-1) for _ in range(2)][-1][0]
    for nth in itertools.count():
        logits, fired = run(nth)
        assert same_bits(logits, expected), nth
        if not fired:
            break
    assert nth > 10


def test_generate_works_after_ctrl_c_anywhere_in_the_bookkeeping(place):
    model = sd.accelerate(make_model("llama", **place))
    inputs = batch_of(5, device=model.device) | {
        "max_new_tokens": 3,
        "do_sample": True,
        "top_k": 1,
        "num_return_sequences": 2,
    }
    expected = [model.generate(**inputs) for _ in range(3)][-1]
    for nth in itertools.count():
        with interrupted(nth, ctrl_c) as fired:
            model.generate(**inputs)
        assert torch.equal(model.generate(**inputs), expected) and last_call(model)["path"] != "stock", nth
        sequences = vars(model)["generate"].runners.own.cache
        assert not sequences.lengths and torch.is_grad_enabled()
        assert_no_page_is_lost(sequences)
        if not fired:
            break
    assert nth > 50


ALLOCATING = """
import gc, warnings
import torch
import specialized_decode as sd
from tests.api.calls import Pair, batch_of, last_call
from tests.api.test_called import with_dora
from tests.models import GPU

warnings.simplefilter("ignore")
torch.manual_seed(0)
native = torch.cuda.get_allocator_backend() == "native"
for kind, change, path in [
    ("hybrid", lambda model: model, "planned" if native else "uncaptured"),
    ("llama", with_dora, "planned" if native else "uncaptured"),
    ("gemma", lambda model: model, "routed" if native else "stock"),
]:
    pair = Pair(GPU, kind, change)
    for lengths in [[20], [20], [20], [300], [300], [20], [2500], [20, 9], *[[20] * 65] * (kind == "hybrid")]:
        options = batch_of(*lengths, device="cuda") | {"max_new_tokens": 4}
        pair.replay(pair.ours.generate(**options), **options)
        call = last_call(pair.ours)
        assert call["path"] == ("stock step" if native and len(lengths) == 65 else path), call
    pair.ours.generate(**batch_of(20, device="cuda"), max_new_tokens=1, do_sample=True)  # never replayed
    sd.score(pair.ours, [1, 2], [[3], [4]], [5])
    sd.restore(pair.ours)
assert bool(sd.route(torch.nn.Linear(64, 64, **GPU))) == native
x = torch.ones(4, 8, **GPU)
unused, used = (sd.capture(lambda x: x @ x.T, x) for _ in "ab")
del unused
assert used.captured == native and all(used(n * x).eq(8 * n * n).all() for n in (1, 2))
del used
gc.collect(), torch.cuda.empty_cache(), torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_graphs_come_and_go_under_torchs_other_allocators(allocator):
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": allocator}
    done = subprocess.run(
        [sys.executable, "-c", ALLOCATING],
        env=environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()[-3000:]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_refused_accelerate_leaves_an_accelerated_model_as_it_was(wrapped):
    model = sd.accelerate(make_model("llama"))
    if wrapped:
        inner = model.generate
        model.generate = lambda *args, **kwargs: inner(*args, **kwargs)
    model.model.layers[0].self_attn.register_forward_hook(lambda *_: None)
    before = dict(vars(model))
    with pytest.raises(sd.UnsupportedError):
        sd.accelerate(model, strict=True)
    assert vars(model).keys() == before.keys()
    assert [name for name, value in before.items() if vars(model)[name] is not value] == []
