import copy
import gc
import json
import random
import warnings

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, T5Config, T5ForConditionalGeneration

import specialized_decode as sd
from specialized_decode.api import scoring
from specialized_decode.engine import prefill
from specialized_decode.engine import scoring as reading
from specialized_decode.models import model as layer_loop
from specialized_decode.operands import PrefillSize

from ..models import (
    CONFIGS,
    GPU,
    VOCABULARY,
    assert_as_transformers,
    forward,
    make_model,
    random_tokens,
    separately,
)
from ..tensors import same_bits

LABELS = list(range(3, VOCABULARY, 7))


def gpt2():
    return GPT2LMHeadModel(
        GPT2Config(
            vocab_size=VOCABULARY, n_positions=16, n_embd=32, n_layer=1, n_head=2, initializer_range=0.3
        )
    ).eval()


def assert_as_separate_forwards(model, query, items, scores=None, sums=None, *, apply_softmax=False):
    """In log space. In BF16, no further from FP32 than twice the worst of transformers' logits over the
    items.
    """
    wide = copy.deepcopy(model).float()
    exact, exact_sums = separately(wide, query, items, LABELS)
    noise = (
        forward(model, query + item)[-len(item) - 1 :] - forward(wide, query + item)[-len(item) - 1 :]
        for item in items
    )
    bound = max(1e-4, 2 * max(float(each.abs().max()) for each in noise))
    if scores is not None:
        assert scores.shape == exact.shape and scores.dtype == torch.float32 and not scores.requires_grad
        assert (scores.log() - (exact.log_softmax(1) if apply_softmax else exact)).abs().max() <= bound
    if sums is not None:
        assert (
            (sums - exact_sums).abs().cpu() <= bound * torch.tensor([len(item) for item in items]).sqrt()
        ).all()


@pytest.fixture
def seen(monkeypatch):
    """The segments of each pass, and the rows that reach the head."""
    found, run, project = {"passes": [], "logits": []}, prefill.Prefiller._run, reading.project_unrounded
    monkeypatch.setattr(
        prefill.Prefiller, "_run", lambda self, *args: found["passes"].append(args[1]) or run(self, *args)
    )
    monkeypatch.setattr(
        reading,
        "project_unrounded",
        lambda x, head: found["logits"].append((len(x), head.shape.width)) or project(x, head),
    )
    return found


@pytest.mark.parametrize("length", [0, 1, 63, 64, 65])
def test_each_item_is_a_separate_forward_whatever_its_siblings(place, length):
    model, query = make_model(**place), random_tokens(length)
    items = [random_tokens(count) for count in (1, 2, 7, 70)]
    items.append(items[2])
    for some in (items, items[::-1], items[2:3], [random_tokens(5), *items]):
        sums = sd.loglikelihood(model, query, some) if query else None
        assert_as_separate_forwards(model, query, some, sd.score(model, query, some, LABELS), sums)


@pytest.mark.parametrize("kind", [*CONFIGS, "multimodal"])
def test_each_family_with_an_empty_item_and_over_the_labels_alone(place, kind):
    model, query, items = (
        make_model(kind, **place),
        random_tokens(30),
        [random_tokens(9), [], random_tokens(1)],
    )
    scores, sums = (
        sd.score(model, torch.tensor(query), items, torch.tensor(LABELS), True),
        sd.loglikelihood(model, query, items),
    )
    assert_as_separate_forwards(model, query, items, scores, sums, apply_softmax=True)
    assert sums[1] == 0 and "generate" not in vars(model)


@pytest.mark.parametrize("length", [0, 1, 63, 64, 65])
def test_scoring_leaves_every_bit_of_a_slot_and_it_generates_on(place, length):
    model, queries = make_model(**place), [random_tokens(length), random_tokens(20)]
    decoder = sd.Decoder(model)
    slots = [decoder.open(), decoder.open()]
    decoder.prefill(slots[not length :], queries[not length :])
    slots[1] = decoder.fork(slots[1])
    state = [pool for each in decoder._runner.cache.states() for pool in each]
    before, items = (
        [pool.clone() for pool in state],
        [[random_tokens(count) for count in (1, 2, 7, 70)], [[5], [6]]],
    )
    results = [decoder.score(slots, items, LABELS) for _ in range(3)]  # on a GPU, eagerly and then as a graph
    assert all(map(same_bits, state, before)) and all(map(same_bits, results[0], results[2]))
    for query, own, scores, row in zip(queries, items, results[2], decoder.step(slots, [4, 4]), strict=True):
        assert_as_separate_forwards(model, query, own, scores)
        assert_as_transformers(model, [*query, 4], row)


def test_queries_run_once_items_hold_no_slot_and_only_needed_logits_are_made(place, seen):
    model, queries = make_model(**place), [random_tokens(40), random_tokens(9)]
    items = [[random_tokens(6)] * 3, [random_tokens(2)] * 2]
    sd.score(model, queries, items, LABELS)
    sd.score(model, queries, items, LABELS, apply_softmax=True)
    sd.loglikelihood(model, queries, items)
    assert seen["logits"] == [(5, VOCABULARY), (5, len(LABELS)), (2 + 3 * 5 + 2 * 1, VOCABULARY)]
    expected = [(40, 0, 0, 0), (9, 0, 1, 1), *[(6, 40, 0, -1)] * 3, *[(2, 9, 1, -1)] * 2]
    assert len(seen["passes"]) == 3 and [segment[1:] for segment in seen["passes"][0]] == expected


@pytest.mark.parametrize("seed", range(3))
def test_many_requests_go_in_bounded_pieces(place, monkeypatch, seen, seed):
    monkeypatch.setattr(prefill, "MAX_PREFILL", PrefillSize(64, 4))
    monkeypatch.setattr(scoring, "_QUERIES", 3), monkeypatch.setattr(reading, "_ROWS", 5)
    draw, model = random.Random(seed), make_model(**place)
    queries = [random_tokens(draw.choice([1, 5, 64, 100])) for _ in range(5)]
    items = [
        [random_tokens(draw.choice([0, 1, 2, 20, 70])) for _ in range(draw.choice([0, 2, 6]))]
        for _ in queries
    ]
    results = zip(
        queries,
        items,
        sd.score(model, queries, items, LABELS),
        sd.loglikelihood(model, queries, items),
        strict=True,
    )
    for query, own, scores, sums in results:
        assert scores.shape == (len(own), len(LABELS)) and sums.shape == (len(own),)
        if own:
            assert_as_separate_forwards(model, query, own, scores, sums)
    for piece in seen["passes"]:
        assert len(piece) == 1 or (len(piece) <= 4 and sum(each.length for each in piece) <= 64)
        assert max(each.read_slot for each in piece) < 3
    assert max(rows for rows, _ in seen["logits"]) <= 5


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize(("count", "rows"), [(1, 1), (4, 4), (19, 32)])
def test_a_pass_of_few_tokens_is_a_planned_graph(tmp_path, monkeypatch, count, rows):
    monkeypatch.setenv("SPECIALIZED_DECODE_DUMP", str(tmp_path))
    model, query = make_model(**GPU, hidden_size=128, linear_value_head_dim=64), random_tokens(70)
    decoder = sd.Decoder(model)
    decoder.prefill([slot := decoder.open()], [query])
    for items in ([random_tokens(1) for _ in range(count)] for _ in range(2)):
        assert_as_separate_forwards(model, query, items, *decoder.score([slot], [items], LABELS))
    (dump,) = (json.loads(path.read_text()) for path in tmp_path.glob("*.json") if "trace" not in path.name)
    assert f"{rows} packed tokens" in dump["title"]
    assert {node["kernel"] for node in dump["nodes"]} & {"sd_skinny", "sd_split_k", "sd_stream", "sd_wide"}


def test_an_accelerated_model_scores_on_its_own_runner_also_beside_a_call(place):
    model, query, items = make_model(**place), random_tokens(70), [random_tokens(3), random_tokens(9)]
    plain, ids, inside = copy.deepcopy(model), torch.tensor([query], device=model.device), []
    expected = sd.accelerate(model).generate(ids, max_new_tokens=3)
    engine = vars(model)["generate"].runners.own

    class Streamer:
        def put(self, tokens):
            inside.extend(sd.score(model, [query] * 3, [items] * 3, LABELS))

        def end(self):
            pass

    assert torch.equal(model.generate(ids, max_new_tokens=3, streamer=Streamer()), expected)
    assert engine.cache.slot_count >= 2 + 3 and not engine.cache.lengths
    for scores in (inside[0], inside[-1], sd.score(model, query, items, LABELS)):
        assert_as_separate_forwards(plain, query, items, scores)


def test_a_kernel_that_cannot_be_built_leaves_the_call_to_transformers(monkeypatch):
    def broken(*args):
        raise sd.KernelError("NVRTC cannot be loaded")

    monkeypatch.setattr("specialized_decode.models.model.embed", broken)
    model, query, items = make_model(), random_tokens(5), [random_tokens(2)]
    with pytest.warns(sd.SlowPathWarning, match="of its own: NVRTC cannot be loaded"):
        assert_as_separate_forwards(model, query, items, sd.score(model, query, items, LABELS))


@pytest.mark.gpu
@pytest.mark.parametrize("accelerated", [False, True])
def test_dropped_graphs_do_not_pile_up(accelerated):
    model, items, pools = make_model(**GPU), [random_tokens(3)] * 400, []
    for _ in range(8):
        sd.score(
            sd.accelerate(model) if accelerated else model, random_tokens(9), items, LABELS
        )  # with a new engine
        gc.collect()
        pools.append({each["segment_pool_id"] for each in torch.cuda.memory_snapshot()})
    assert len(pools[-1]) <= len(pools[1]) + 2  # not one more each time; the planner's may still be there


def test_a_call_that_fails_frees_its_slots(place, monkeypatch):
    model = sd.accelerate(make_model(**place))
    sequences = vars(model)["generate"].runners.own.cache

    def interrupted(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(layer_loop, "mix", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sd.score(model, random_tokens(99), [[1]], LABELS)
    assert not sequences.lengths and len(sequences._free_pages) == sequences._page_count


@pytest.mark.parametrize("apply_softmax", [False, True])
def test_another_family_gets_stocks_result_and_one_warning(apply_softmax):
    model = gpt2()
    query, items = random_tokens(5), [random_tokens(3), [], random_tokens(1)]
    with warnings.catch_warnings(record=True, action="always") as caught:
        scores = sd.score(model, [query] * 20, [items] * 20, LABELS, apply_softmax)[-1]
    assert [
        "forward pass of its own" in str(each.message) and "GPT2LMHeadModel" in str(each.message)
        for each in caught
    ] == [True]
    with pytest.warns(sd.SlowPathWarning):
        sums = sd.loglikelihood(model, query, items)
    assert_as_separate_forwards(model, query, items, scores, sums, apply_softmax=apply_softmax)


def test_empty_lists_give_empty_results(place):
    model = make_model(**place)
    assert sd.score(model, [1], [], [2, 3]).shape == (0, 2) and sd.loglikelihood(model, [], []).shape == (0,)
    assert (
        sd.score(model, [1], [[4]], [], apply_softmax=True).shape == (1, 0)
        and sd.Decoder(model).score([], [], [2]) == []
    )
    nothing, sums = sd.loglikelihood(model, [[], [1, 2]], [[[]], [[3, 4]]])
    assert nothing.tolist() == [0] and same_bits(sums, sd.loglikelihood(model, [1, 2], [[3, 4]]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: sd.score(m, [VOCABULARY], [[1]], [2]), "query_ids holds the token 499"),
        (
            lambda m: sd.score(m, [[1], [1]], [[[1]], [[2], [-1]]], [2]),
            r"items_ids\[1\]\[1\] holds the token -1",
        ),
        (lambda m: sd.score(m, [1], [[1]], [2**70]), "label_token_ids holds the token"),
        (lambda m: sd.score(m, [1], [1, 2], [2]), r"items_ids\[0\] must be a sequence"),
        (lambda m: sd.score(m, "Is it?", [[1]], [2]), "query_ids must hold integers, not text"),
        (lambda m: sd.score(m, [1], [[0.5]], [2]), "flat sequence of integers"),
        (lambda m: sd.score(m, torch.tensor([[1, 2]]), [[1], [2]], [2]), "for one query, pass flat ids"),
        (lambda m: sd.score(m, torch.tensor([[1, 2]]), [[1]], [2]), "for one query, pass flat ids"),
        (lambda m: sd.score(gpt2(), [1] * 15, [[1, 2]], [2]), "17 tokens, and the model has 16 positions"),
        (
            lambda m: sd.score(
                T5ForConditionalGeneration(T5Config(vocab_size=9, d_model=8, d_ff=8, num_layers=1)),
                [1],
                [[1]],
                [2],
            ),
            "has an encoder",
        ),
        (lambda m: sd.score(m, [], [[1], []], [2]), r"query_ids and items_ids\[1\] are both empty"),
        (lambda m: sd.loglikelihood(m, [], [[1]]), "query_ids is empty"),
        (lambda m: sd.loglikelihood(m, [1], [[1, VOCABULARY]]), "holds the token 499"),
        (lambda m: sd.score(m.lm_head, [1], [[1]], [2]), "not Linear"),
    ],
)
def test_bad_input_is_named_before_any_launch(seen, call, message):
    with pytest.raises(sd.InputError, match=message):
        call(make_model())
    assert not seen["passes"]


@pytest.mark.filterwarnings("ignore:each item is scored")
@pytest.mark.parametrize("kind", ["hybrid", "gemma"])
def test_each_token_has_its_log_probability_and_whether_it_is_greedy(kind, monkeypatch):
    monkeypatch.setattr(reading, "_ROWS", 3)
    model, queries = make_model(kind), [random_tokens(5), random_tokens(9)]
    greedy = [model.generate(torch.tensor([each]), max_new_tokens=3)[0, -3:].tolist() for each in queries]
    lists = [[random_tokens(4), [], own, [*own[:2], 7, 8]] for own in greedy]
    found = sd.loglikelihood(model, queries, lists, per_token=True)
    for query, items, own in zip(queries, lists, found, strict=True):
        assert own[2].is_greedy.all()
        for item, (logprobs, is_greedy) in zip(items, own, strict=True):
            logs = forward(model, query + item)[len(query) - 1 : -1].log_softmax(1)
            assert logprobs.tolist() == pytest.approx(logs[range(len(item)), item].tolist(), abs=1e-4)
            assert is_greedy.tolist() == (logs.argmax(1) == torch.tensor(item)).tolist()
