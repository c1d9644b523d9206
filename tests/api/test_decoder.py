import gc
import json
import random
import threading

import pytest
import torch

import specialized_decode as sd
from specialized_decode.engine import prefill as prefilling
from specialized_decode.models import model as layer_loop
from specialized_decode.operands import PrefillSize

from ..models import CONFIGS, GPU, VOCABULARY, assert_as_transformers, make_model, random_tokens
from ..tensors import NAN, error, same_bits


def pools(decoder, slot=None):
    """Copies of the GDN state of one slot; or, without one, the live tensors of all state and pages."""
    states = decoder._runner.cache.states()
    if slot is None:
        return [pool for state in states for pool in state[:2]]
    return [pool[slot].clone() for state in states if len(state) == 2 for pool in state]


def run(decoder, tokens, prompt):
    """Logits from the end of the first `prompt` tokens on, in a slot that is closed afterwards."""
    slot = decoder.open()
    logits = [
        decoder.prefill([slot], [tokens[:prompt]]),
        *(decoder.step([slot], [token]) for token in tokens[prompt:]),
    ]
    decoder.close(slot)
    return torch.cat(logits)


@pytest.mark.parametrize("kind", [*CONFIGS, "multimodal"])
def test_each_family_agrees_with_transformers(place, kind):
    model, tokens = make_model(kind, **place), random_tokens(80)
    assert_as_transformers(model, tokens, run(sd.Decoder(model), tokens, 55))


@pytest.mark.parametrize("seed", range(3))
def test_sequences_of_any_length_join_fork_and_leave(place, seed):
    draw, model = random.Random(seed), make_model(**place)
    decoder, held, last = sd.Decoder(model), {}, {}
    for _ in range(90):
        some = draw.sample(sorted(held), draw.randint(0, len(held)))
        action = draw.choice(["open", "fork", "prefill", "prefill", "step", "step", "close"])
        if action == "open" and len(held) < 4:
            held[decoder.open()] = []
        elif action == "fork" and some and len(held) < 6:
            twin = decoder.fork(some[0])
            held[twin], last[twin] = held[some[0]], last.get(some[0])
        elif action == "close" and some:
            if tokens := held.pop(some[0]):
                assert_as_transformers(model, tokens, last.pop(some[0]))
            decoder.close(some[0])
        elif action in ("prefill", "step"):
            new = [random_tokens(draw.choice([1, 2, 3, 30]) if action == "prefill" else 1) for _ in some]
            logits = (
                decoder.prefill(some, new)
                if action == "prefill"
                else decoder.step(some, [token for (token,) in new])
            )
            assert logits.shape == (len(some), VOCABULARY)
            for slot, tokens, row in zip(some, new, logits, strict=True):
                held[slot], last[slot] = held[slot] + tokens, row
    for slot, tokens in held.items():
        assert_as_transformers(model, [*tokens, 1], decoder.step([slot], [1]))
        decoder.close(slot)
    sequences = decoder._runner.cache
    assert sorted(sequences._free_pages) == list(range(sequences._page_count))


@pytest.mark.parametrize("length", [0, 1, 63, 64, 65, 130])
def test_a_fork_shares_pages_until_it_writes_and_outlives_its_origin(place, length):
    model, tokens = make_model(**place), random_tokens(length)
    decoder = sd.Decoder(model)
    sequences, origin = decoder._runner.cache, decoder.open()
    if tokens:
        decoder.prefill([origin], [tokens])
    free = len(sequences._free_pages)
    slots = [origin, twin := decoder.fork(origin), decoder.fork(twin)]
    assert len(sequences._free_pages) == free
    decoder.step(slots, [1, 2, 3])
    assert len(sequences._free_pages) == free - (2 if length % 64 else 3)  # no full page is ever copied
    decoder.close(origin)
    decoder.prefill([decoder.open()], [random_tokens(200)])  # takes whatever has been freed
    for token, row in zip((2, 3), decoder.step(slots[1:], [9, 9]), strict=True):
        assert_as_transformers(model, [*tokens, token, 9], row)


def test_short_prompts(place):
    model = make_model(**place)
    decoder, tokens = sd.Decoder(model), random_tokens(9)
    for prompt in range(6):
        slot = decoder.open()
        logits = [decoder.prefill([slot], [tokens[:prompt]])] if prompt else []
        logits += [decoder.step([slot], [token]) for token in tokens[prompt:]]
        assert_as_transformers(model, tokens, torch.cat(logits))


def test_long_prompts_go_in_pieces(place, monkeypatch):
    sizes, mix = [], layer_loop.mix
    monkeypatch.setattr(prefilling, "MAX_PREFILL", PrefillSize(64, 2))
    monkeypatch.setattr(
        layer_loop, "mix", lambda inputs, *rest: sizes.append(len(inputs[0])) or mix(inputs, *rest)
    )
    model, prompts = make_model(**place), [random_tokens(count) for count in (130, 20, 1, 60)]
    decoder = sd.Decoder(model)
    for tokens, logits in zip(
        prompts, decoder.prefill([decoder.open() for _ in prompts], prompts), strict=True
    ):
        assert_as_transformers(model, tokens, logits)
    assert set(sizes) == {64, 32}  # the last 19 tokens are padded


@pytest.mark.gpu
def test_a_pass_of_a_known_size_is_a_graph_with_the_same_bits(monkeypatch):
    model, draw, mix, mixed = make_model(**GPU), random.Random(0), layer_loop.mix, []
    monkeypatch.setattr(prefilling, "_KEPT_GRAPHS", 2)
    monkeypatch.setattr(layer_loop, "mix", lambda *args: mixed.append(1) or mix(*args))
    decoder = sd.Decoder(model, max_sequences=4, max_tokens=2000)

    def prefill(prompts):
        slots = [decoder.open() for _ in prompts]
        logits = decoder.prefill(slots, prompts)
        found = [
            logits,
            *(pool for slot in slots for pool in pools(decoder, slot)),
            decoder.step(slots, [1] * len(slots)),
        ]
        for slot in slots:
            decoder.close(slot)
        return found

    for lengths in ([20], [70, 1, 65], [300], [5, 9], [40], [1, 1, 1]):
        prompts = [random_tokens(length) for length in lengths]
        eager = prefill(prompts)
        assert all(map(same_bits, prefill(prompts), eager))
        others, before = (
            [random_tokens(length - (length > 1)) for length in draw.sample(lengths, len(lengths))],
            len(mixed),
        )
        logits = prefill(others)[0]
        assert len(mixed) == before and len(decoder._runner.prefiller._captured) <= 2
        for tokens, row in zip(others, logits, strict=True):
            assert_as_transformers(model, tokens, row)


@pytest.mark.gpu
def test_a_pass_with_no_memory_for_its_graph_runs_eagerly(monkeypatch):
    model, tokens, mix = make_model(**GPU), random_tokens(20), layer_loop.mix

    def greedy(*args):
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError
        return mix(*args)

    monkeypatch.setattr(layer_loop, "mix", greedy)
    decoder = sd.Decoder(model, max_sequences=4)
    with pytest.warns(sd.SlowPathWarning, match="no memory to capture") as caught:
        logits = [decoder.prefill([decoder.open()], [tokens]) for _ in range(4)]
    assert len([each for each in caught if each.category is sd.SlowPathWarning]) == 1
    assert all(same_bits(each, logits[0]) for each in logits)


def test_padding_leaves_idle_slots_alone(place):
    model = make_model(**place)
    decoder, held = sd.Decoder(model), [random_tokens(5 + slot) for slot in range(8)]
    decoder.prefill([decoder.open() for _ in held], held)
    for slots, count in (([0, 5, 2, 7], 1), ([0, 5, 2], 20)):
        idle = {slot: pools(decoder, slot) for slot in range(8) if slot not in slots}
        for _ in range(count):
            for slot in slots:
                held[slot] += random_tokens(1)
            logits = decoder.step(slots, [held[slot][-1] for slot in slots])
        assert all(
            same_bits(*pair)
            for slot, before in idle.items()
            for pair in zip(pools(decoder, slot), before, strict=True)
        )
        for slot, row in zip(slots, logits, strict=True):
            assert_as_transformers(model, held[slot], row)
    assert_as_transformers(model, [*held[7], 3], decoder.step([7], [3]))  # its pages too


@pytest.mark.gpu
def test_planning_and_capture_touch_no_sequence_and_no_generator(empty_cache):
    model, tokens = make_model(**GPU), random_tokens(9)

    def two_counts(decoder):
        first, second = decoder.open(), decoder.open()
        decoder.prefill([first, second], [tokens[:7], tokens[:3]])
        logits = [decoder.step([first], [tokens[7]]), decoder.step([first, second], [tokens[8], 1])]
        state = pools(decoder, first)
        decoder.close(first), decoder.close(second)
        return [*logits, *state]

    decoder, generators = sd.Decoder(model), (torch.get_rng_state(), torch.cuda.get_rng_state())
    cold = two_counts(decoder)
    assert any((empty_cache / "plans").iterdir())
    assert all(map(torch.equal, generators, (torch.get_rng_state(), torch.cuda.get_rng_state())))
    assert all(map(same_bits, cold, two_counts(decoder)))
    assert_as_transformers(model, tokens, torch.cat([cold[0], cold[1][:1]]))


@pytest.mark.gpu
def test_a_soak_ends_with_flat_memory_and_no_lost_page():
    draw, model, held, memory = random.Random(0), make_model(**GPU), {}, []
    decoder = sd.Decoder(model, sd.make_plan(model, tokens=(8,)))
    for step in range(100_000):
        if len(held) < 2 or (len(held) < 8 and draw.random() < 0.02):
            if held and draw.random() < 0.5:
                origin = draw.choice(sorted(held))
                held[decoder.fork(origin)] = held[origin].copy()
            else:
                held[slot := decoder.open()] = random_tokens(draw.randint(1, 90))
                decoder.prefill([slot], [held[slot]])
        slots, token = list(held), draw.randrange(VOCABULARY)
        logits = decoder.step(slots, [token] * len(slots))
        for row, slot in enumerate(slots):
            held[slot].append(token)
            if step % 20_000 == 19_999 and not row:
                assert_as_transformers(model, held[slot], logits[row])
                memory.append(torch.cuda.memory_allocated() - decoder._runner.cache.nbytes)
            if len(held[slot]) > 400 or draw.random() < 0.003:
                decoder.close(slot), held.pop(slot)
    for slot in held:
        decoder.close(slot)
    sequences = decoder._runner.cache
    assert sorted(sequences._free_pages) == list(range(sequences._page_count)) and not sequences._sharers
    assert sequences._page_count <= 1.5 * 8 * 7 and memory[-1] <= memory[1] + 2**18


def test_logits_are_the_callers_own(place):
    decoder = sd.Decoder(make_model(**place))
    slot, kept, copies = decoder.open(), [], []
    for token in random_tokens(5):
        kept.append(decoder.step([slot], [token]))
        copies.append(kept[-1].clone())
    assert all(map(same_bits, kept, copies)) and not same_bits(kept[0], kept[1])


@pytest.mark.gpu
def test_a_replay_follows_new_inputs_on_any_stream_and_thread():
    model, tokens = make_model(**GPU), random_tokens(12)
    decoder = sd.Decoder(model, max_sequences=2)
    decoder.step([decoder.open()], [1])
    slot, logits = decoder.open(), []

    def step(token):
        decoder._runner.prepare(1)._graph.output.fill_(NAN)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            logits.append(decoder.step([slot], [token]).cpu())

    for token in tokens:
        thread = threading.Thread(target=step, args=[token])
        thread.start(), thread.join()
    assert len(logits) == len(tokens)
    assert_as_transformers(model, tokens, torch.cat(logits))


def test_limits_raise_before_anything_changes(place):
    model, tokens = make_model(**place), random_tokens(64)
    decoder = sd.Decoder(model, max_sequences=1, max_tokens=64)
    slot = decoder.open()
    decoder.prefill([slot], [tokens[:60]])
    with pytest.raises(sd.CapacityError, match="260 tokens and max_tokens is 64"):
        decoder.prefill([slot], [random_tokens(200)])
    with pytest.raises(sd.CapacityError, match="max_sequences is 1"):
        decoder.open()
    with pytest.raises(sd.CapacityError, match="120 tokens and max_tokens is 64"):
        decoder.fork(slot)
    assert_as_transformers(model, tokens, torch.cat([decoder.step([slot], [token]) for token in tokens[60:]]))
    with pytest.raises(sd.CapacityError):
        decoder.step([slot], [1])


def test_pools_grow_under_a_live_sequence(place):
    model, tokens = make_model("qwen3", **place), random_tokens(2060)
    decoder = sd.Decoder(model)
    epoch = decoder._runner.cache.epoch
    assert_as_transformers(model, tokens, run(decoder, tokens, 2040))
    assert decoder._runner.cache.epoch > epoch


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("batch", [1, 30])
def test_a_planned_step_without_pdl_and_clusters(before_hopper, tmp_path, monkeypatch, batch):
    monkeypatch.setenv("SPECIALIZED_DECODE_DUMP", str(tmp_path))
    model, prompts = (
        make_model(**GPU, hidden_size=128, linear_value_head_dim=64),
        [random_tokens(9) for _ in range(batch)],
    )
    decoder = sd.Decoder(model)
    slots = [decoder.open() for _ in prompts]
    decoder.prefill(slots, [tokens[:5] for tokens in prompts])
    logits = torch.stack([decoder.step(slots, [tokens[i] for tokens in prompts]) for i in range(5, 9)])
    assert_as_transformers(model, prompts[-1], logits[:, -1].contiguous())
    (dump,) = (json.loads(path.read_text()) for path in tmp_path.glob("*.json"))
    ours = {
        index: node for index, node in enumerate(dump["nodes"]) if (node["kernel"] or "").startswith("sd_")
    }
    assert {node["kernel"] for node in ours.values()} & {"sd_skinny", "sd_split_k"}
    assert all(node["cluster"] == [1, 1, 1] for node in ours.values())
    assert not any(edge["programmatic"] for edge in dump["edges"] if edge["target"] in ours)


@pytest.mark.gpu
def test_one_row_more_than_the_largest_count(launches):
    model, prompts = make_model(**GPU), [random_tokens(4) for _ in range(65)]
    decoder = sd.Decoder(model)
    slots = [decoder.open() for _ in prompts]
    decoder.prefill(slots, [tokens[:3] for tokens in prompts])
    logits = decoder.step(slots, [tokens[3] for tokens in prompts])
    assert launches["gdn_decode"] and not launches["skinny"] and not launches["split_k"]
    for row in (0, 64):
        assert_as_transformers(model, prompts[row], logits[row])


def test_a_reused_slot_is_fresh_and_a_nan_stays_in_its_row(place):
    decoder, tokens = sd.Decoder(make_model(**place), max_sequences=2), random_tokens(6)

    def both(poison):
        slots = [decoder.open(), decoder.open()]
        decoder.prefill(slots, [tokens[:1], tokens[1:]])
        if poison:
            pools(decoder)[0][slots[1]] = NAN
        logits = torch.stack([decoder.step(slots, [token, token]) for token in tokens])
        decoder.close(slots[0]), decoder.close(slots[1])
        return logits

    fresh = both(poison=False)
    for pool in pools(decoder):
        pool.fill_(NAN)
    assert same_bits(both(poison=False), fresh)
    poisoned = both(poison=True)
    assert poisoned[:, 1].isnan().all() and same_bits(poisoned[:, 0], fresh[:, 0])


def test_a_prefill_that_fails_halfway_changes_nothing(place, monkeypatch):
    model, tokens = make_model(**place), random_tokens(20)
    decoder = sd.Decoder(model)
    slots, mix, calls = [decoder.open(), decoder.open()], layer_loop.mix, []
    decoder.prefill(slots[:1], [tokens[:10]])

    def interrupted(*args):
        calls.append(args)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return mix(*args)

    monkeypatch.setattr(layer_loop, "mix", interrupted)
    with pytest.raises(KeyboardInterrupt):
        decoder.prefill(slots, [tokens[10:], tokens])
    for row in decoder.prefill(slots, [tokens[10:], tokens]):
        assert_as_transformers(model, tokens, row)


@pytest.mark.parametrize("change", ["in place", "assigned", "moved", "a new module"])
def test_changed_weights_are_seen(place, change):
    model, other, tokens = make_model(**place), make_model(seed=1, **place), random_tokens(8)
    decoder = sd.Decoder(model)
    before = run(decoder, tokens, 4)
    if change == "a new module":
        model.model.layers[1].mlp = other.model.layers[1].mlp
    elif change == "moved":
        for parameter, new in zip(model.parameters(), other.parameters(), strict=True):
            parameter.data = new.data
    else:
        model.load_state_dict(other.state_dict(), assign=change == "assigned")
    after = run(decoder, tokens, 4)
    assert same_bits(after, run(sd.Decoder(model), tokens, 4)) and error(after, before) > 0.1
    decoder.refresh_weights()
    assert same_bits(after, run(decoder, tokens, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.step([0], [VOCABULARY]), "token 499, outside the vocabulary of 499"),
        (lambda d: d.prefill([0], [[1, -1]]), r"token_ids\[0\] holds the token -1"),
        (lambda d: d.prefill([0], [[]]), "is empty"),
        (lambda d: d.prefill([0], [1]), "must be a sequence"),
        (lambda d: d.step([0], [1.5]), "integers"),
        (lambda d: d.step([0], torch.tensor([[1]])), "flat sequence"),
        (lambda d: d.step(0, [1]), "slots must be a sequence"),
        (lambda d: d.step([0, 0], [1, 2]), "slot 0 is given twice"),
        (lambda d: d.step([0, 1], [1, 2]), "slot 1 is not open"),
        (lambda d: d.step([0], [1, 2]), "1 slots, but tokens for 2"),
        (lambda d: d.close(3), "slot 3 is not open"),
        (lambda d: d.fork(3), "slot 3 is not open"),
        (lambda d: d.score([0], [[[1], []]], [2]), r"items_ids\[0\]\[1\] is empty"),
        (lambda d: d.score([0], [[1]], [2]), r"items_ids\[0\]\[0\] must be a sequence"),
        (lambda d: d.score([0], [[[1]]], [VOCABULARY]), "label_token_ids holds the token 499"),
        (lambda d: d.score([0, 1], [[[1]]], [2]), "2 slots, but tokens for 1"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(call, message):
    model = make_model()
    decoder = sd.Decoder(model)
    decoder.prefill([decoder.open()], torch.tensor([[5, 6]]))
    with pytest.raises(sd.InputError, match=message):
        call(decoder)
    assert_as_transformers(model, [5, 6, 7], decoder.step(torch.tensor([0]), torch.tensor([7])))


def test_inference_mode_and_autocast_change_nothing(place):
    model, tokens = make_model(**place), random_tokens(6)
    with torch.inference_mode(), torch.autocast(place["device"], torch.float16):
        decoder = sd.Decoder(model)
        inside = run(decoder, tokens, 3)
    assert same_bits(inside, run(decoder, tokens, 3)) and not inside.requires_grad


def test_without_a_gpu_it_says_so():
    with pytest.warns(sd.SlowPathWarning, match="not on a GPU"):
        decoder = sd.Decoder(make_model())
    assert "not on a GPU" in str(sd.report(decoder))


@pytest.mark.gpu
def test_no_weight_is_copied():
    model = make_model(**GPU)
    decoder = sd.Decoder(model)
    run(decoder, random_tokens(4), 2)
    gc.collect()
    read = {
        weight.data_ptr() for site in decoder._runner.model.linears() for weight in site.projection.weights
    }
    assert read == {
        module.weight.data_ptr() for module in model.modules() if isinstance(module, torch.nn.Linear)
    }
