"""A model that is not the one we assume gives what transformers gives, whether we follow the change or stay
stock.
"""

import concurrent.futures
import contextlib
import contextvars
import copy
import gc
import pickle
import random
import threading
import types
import weakref

import pytest
import torch
import transformers
from transformers import DynamicCache, GenerationConfig

import specialized_decode as sd
from specialized_decode.scheduler import backend, pipeline

from ..models import assert_as_transformers, forward, make_model, random_tokens, separately
from ..tensors import error
from .calls import Changing, Pair, assert_same_cache, batch_of, cache_of, last_call
from .changes import CHANGES, first, negate_in_place, negated

pytestmark = pytest.mark.filterwarnings("ignore::specialized_decode.SlowPathWarning")

CPU = {"device": "cpu", "dtype": torch.float32}
WITH_LOGITS = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}


def apply(change, pair, patch):
    for model in (pair.ours,) if change.process_wide else (pair.ours, pair.stock):
        change(model, patch)


def assert_generates_alike(pair, **options):
    """Gives the logits, or None if transformers itself cannot run this model."""
    try:
        pair.stock.generate(**copy.deepcopy(options), max_new_tokens=3)
    except torch.AcceleratorError:
        raise
    except Exception as failure:
        with pytest.raises(type(failure)):
            pair.ours.generate(**copy.deepcopy(options), max_new_tokens=3)
        return None
    pair.replay(
        pair.ours.generate(**copy.deepcopy(options), max_new_tokens=6),
        **copy.deepcopy(options),
        max_new_tokens=6,
    )
    ours = pair.ours.generate(**copy.deepcopy(options), **WITH_LOGITS)
    theirs = pair.replay(ours.sequences, **options, **WITH_LOGITS)
    logits = torch.stack(ours.logits)
    assert error(logits, torch.stack(theirs.logits)) < pair.tolerance / 3
    assert last_call(pair.ours)["path"] != "stock" or last_call(pair.ours)["reason"]
    return logits


def assert_scores_alike(pair, decoder=None, *, must_decode=False):
    """Without `must_decode`, a `Decoder` may raise in place of answering."""
    query, items, labels = random_tokens(7), [random_tokens(3), random_tokens(1)], [1, 2, 3]
    try:
        expected = separately(pair.stock, query, items, labels)[0]
    except Exception:
        return
    assert error(sd.score(pair.ours, query, items, labels).log(), expected) < pair.tolerance / 5
    with contextlib.nullcontext() if must_decode else contextlib.suppress(sd.UnsupportedError):
        decoder = decoder or sd.Decoder(pair.ours)
        logits = decoder.prefill([slot := decoder.open()], [query])
        decoder.close(slot)
        assert error(logits[0], forward(pair.stock, query)[-1]) < pair.tolerance / 3


CASES = [
    (name, kind)
    for name, change in CHANGES.items()
    for kind in dict.fromkeys((*change.kinds[:3:2], change.kinds[-1]))
]


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_a_change_after_a_call_is_followed_or_stays_stock(place, name, kind, monkeypatch):
    pair, change = Pair(place, kind, lambda model: model.to(place["dtype"])), CHANGES[name]
    inputs, decoder = batch_of(9, 5, device=pair.device), None if kind == "gemma" else sd.Decoder(pair.ours)
    before = assert_generates_alike(pair, **inputs)
    assert last_call(pair.ours)["path"] != "stock"
    apply(change, pair, monkeypatch)
    after = assert_generates_alike(pair, **inputs)
    assert after is None or error(after, before) > min(0.05, 10 * pair.tolerance)
    assert not change.followed or last_call(pair.ours)["path"] in ("planned", "routed", "references")
    assert not change.followed or (vars(pair.ours)["generate"].runners.own is None) == (kind == "gemma")
    assert_scores_alike(pair, decoder, must_decode=change.followed and kind != "gemma")


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_before_accelerate_with_embeddings_and_a_cache(name, monkeypatch):
    change = CHANGES[name]
    pair = Pair(CPU, change.kinds[0])
    sd.restore(pair.ours)
    apply(change, pair, monkeypatch)
    sd.accelerate(pair.ours)
    inputs = batch_of(8)
    assert_generates_alike(
        pair, inputs_embeds=pair.stock.get_input_embeddings()(inputs["input_ids"]).detach()
    )
    assert_generates_alike(pair, **inputs, use_cache=False)
    cache = DynamicCache(config=pair.stock.config)
    with contextlib.suppress(IndexError, ValueError), torch.no_grad():
        pair.stock(inputs["input_ids"][:, :5], past_key_values=cache)
    assert_generates_alike(pair, **inputs, past_key_values=cache)
    assert_scores_alike(pair)


@pytest.mark.parametrize("seed", range(24))
def test_random_changes_one_upon_another(seed, monkeypatch):
    draw = random.Random(seed)
    kind = draw.choice(["llama", "qwen3", "hybrid", "next", "experts", "qwen3_moe", "gemma"])
    pair, changes = Pair(CPU, kind), [change for change in CHANGES.values() if kind in change.kinds]
    for _ in range(4):
        inputs = batch_of(*(draw.randint(1, 12) for _ in range(draw.randint(1, 3))))
        if assert_generates_alike(pair, **inputs) is None:
            break
        assert_scores_alike(pair)
        change = draw.choice([each for each in changes if each.followed] if draw.random() < 0.6 else changes)
        changes.remove(change)
        for model in (pair.ours,) if change.process_wide else (pair.ours, pair.stock):
            with contextlib.suppress(
                AttributeError, IndexError, StopIteration
            ):  # an earlier change took away what this one needs
                change(model, monkeypatch)
        for model in (pair.ours, pair.stock):  # a number or a matrix, anywhere
            same = random.Random(seed + len(changes))
            parameter = same.choice([*model.parameters()])
            parameter.data = parameter.data * same.uniform(0.5, 1.5)
            places = [
                (module, name)
                for module in model.modules()
                for name, value in vars(module).items()
                if type(value) is float
            ]
            module, name = same.choice(places)
            setattr(module, name, getattr(module, name) * same.uniform(0.5, 2))
    assert_generates_alike(pair, **batch_of(6))


@pytest.mark.parametrize("kind", ["llama", "qwen2", "hybrid", "experts", "multimodal"])
@pytest.mark.parametrize(
    "attention", ["eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3"]
)
def test_each_of_transformers_attention_functions_takes_our_step(place, kind, attention):
    pair = Pair(place, kind)
    pair.ours.config._attn_implementation = attention
    pair.check(**batch_of(7, 4, device=pair.device), max_new_tokens=5)
    assert not vars(pair.ours)["generate"].runners.own.model.calls
    assert last_call(pair.ours)["path"] == ("planned" if pair.device == "cuda" else "references")


@pytest.mark.parametrize("experts", ["eager", "batched_mm", "grouped_mm"])
def test_each_of_transformers_experts_functions_takes_our_step(experts):
    model = make_model("experts")
    model.config._experts_implementation = experts
    assert not sd.Decoder(model)._runner.model.calls


def test_a_reason_names_the_code_and_the_remedy(monkeypatch):
    model = sd.accelerate(make_model("llama"))
    with monkeypatch.context() as patch:
        CHANGES["rotary_function_replaced"](model, patch)
        with pytest.raises(
            sd.UnsupportedError, match=r"apply_rotary_pos_emb is negated.* of changes.py.*undo that patch"
        ):
            sd.Decoder(model)
    model.generate(**batch_of(4), max_new_tokens=3)
    assert last_call(model)["path"] == "references"


def test_dynamic_rope_without_a_cache(place):
    rope = {"rope_type": "dynamic", "rope_theta": 1e3, "factor": 8.0}
    pair = Pair(place, "llama", rope_parameters=rope, max_position_embeddings=8)
    assert_generates_alike(pair, **batch_of(7, device=pair.device), use_cache=False)
    assert "frequencies follow the length" in last_call(pair.ours)["reason"]


def test_a_leftover_window_that_is_never_reached_does_no_harm():
    Pair(CPU, "llama", sliding_window=4096).check(**batch_of(9, 3), max_new_tokens=5)


def test_a_mode_of_torch_keeps_the_call_stock():
    class Halving(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            output = function(*args, **kwargs or {})
            return output / 2 if function is torch.nn.functional.linear else output

    pair = Pair(CPU, "llama")
    with Halving():
        assert_generates_alike(pair, **batch_of(4))
        assert_scores_alike(pair)
    assert "torch mode Halving" in last_call(pair.ours)["reason"]


def test_a_patched_processor_is_run(monkeypatch):
    pair, kind = Pair(CPU, "llama"), transformers.RepetitionPenaltyLogitsProcessor
    pair.check(**batch_of(5), max_new_tokens=6, repetition_penalty=1.2)
    monkeypatch.setattr(kind, "__call__", negated(kind.__call__))
    pair.check(on_host=True, **batch_of(5), max_new_tokens=6, repetition_penalty=1.2)


@pytest.mark.parametrize("kind", [transformers.LogitsProcessorList, transformers.StoppingCriteriaList])
def test_a_patched_list_of_processors_or_criteria_is_run(kind, monkeypatch):
    pair, original = Pair(CPU, "llama"), kind.__call__
    patched = {"LogitsProcessorList": lambda own, ids, x: -original(own, ids, x)}
    monkeypatch.setattr(
        kind, "__call__", patched.get(kind.__name__, lambda own, ids, x: torch.tensor([ids.shape[1] > 7]))
    )
    inputs = batch_of(5) | {"max_new_tokens": 6}
    assert (
        torch.equal(pair.ours.generate(**inputs), pair.stock.generate(**inputs))
        and kind.__name__ in last_call(pair.ours)["reason"]
    )


def test_a_patch_that_was_undone_by_assignment_is_none():
    def restored(model):
        for name in ("generate", "forward", "prepare_inputs_for_generation"):
            setattr(model, name, getattr(model, name))
        return model

    Pair(CPU, "llama", restored).check(**batch_of(5), max_new_tokens=4)


def sources():
    variable, local, table, long = contextvars.ContextVar("sign"), threading.local(), {}, [0] * 2000
    return {
        "context variable": (variable.get, variable.set),
        "thread local": (lambda: local.sign, lambda sign: setattr(local, "sign", sign)),
        "a dict's keys": (
            lambda: next(iter(table)),
            lambda sign: table.clear() or table.update({sign: None}),
        ),
        "a long list": (lambda: long[1500], lambda sign: long.__setitem__(1500, sign)),
    }


@pytest.mark.parametrize("kind", ["hybrid", "gemma"])
@pytest.mark.parametrize("source", sources())
def test_a_hook_reads_each_requests_own_setting(place, kind, source):
    def hooked(model):
        model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: 3 * read() * output)
        return model

    (read, write), outputs = sources()[source], []
    pair, inputs = Pair(place, kind, hooked), batch_of(6, device=place["device"])
    for sign in (1, -1):
        write(sign)
        outputs.append(assert_generates_alike(pair, **inputs))
    assert error(*outputs) > 0.3
    if pair.device == "cuda":
        assert last_call(pair.ours)["path"] == ("uncaptured" if kind == "hybrid" else "stock")


@pytest.fixture
def queued(monkeypatch):
    """A CPU, too, has launched the next step when a streamer gets a token."""
    monkeypatch.setitem(pipeline.DEPTH, "cpu", 2)


@pytest.mark.parametrize("kind", ["hybrid", "mistral", "gemma"])
@pytest.mark.parametrize("name", ["hook_in_a_new_table", "hook_on_a_mixer", "scaling"])
@pytest.mark.parametrize(
    ("who", "after"),
    [("processor", 1), ("processor", 4), ("criterion", 5), ("streamer", 1), ("streamer", 4), ("streamer", 5)],
)
def test_a_change_in_the_middle_of_a_call(place, kind, name, who, after, monkeypatch, queued):
    def options(model, after):
        changing = Changing(lambda: CHANGES[name](model, monkeypatch), after)
        role = {
            "processor": {"logits_processor": [changing.process]},
            "criterion": {"stopping_criteria": [changing]},
        }
        return inputs | role.get(who, {"streamer": changing})

    pair = Pair(place, kind)
    inputs = batch_of(9, 4, 6, device=pair.device) | {"max_new_tokens": 14, "pad_token_id": 0}
    inputs["eos_token_id"] = int(pair.ours.generate(**inputs)[1, 10])  # one row has ended by then
    ours = pair.ours.generate(**options(pair.ours, after))
    pair.replay(ours, **options(pair.stock, after))
    assert (last_call(pair.ours)["path"] == "stock") == (name != "scaling" or kind == "gemma")
    assert last_call(pair.ours)["new_tokens"] == 14


def negate_elsewhere(model):
    model.model.norm.weight.data = -2 - model.model.norm.weight.data


def negate_from_another_thread(model):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(negate_elsewhere, model).result()


def rescale_and_score(model):
    CHANGES["scaling"](model, None)
    sd.score(model, [1, 2], [[3]], [4])


@pytest.mark.parametrize("kind", ["hybrid", "gemma"])
@pytest.mark.parametrize("after", [0, 1, 4])
@pytest.mark.parametrize(
    "change", [negate_in_place, negate_elsewhere, negate_from_another_thread, rescale_and_score]
)
def test_a_streamers_change_counts_from_the_next_token(place, kind, change, after, queued):
    def generate(model):
        return model.generate(
            **inputs, streamer=Changing(lambda: change(model), after), return_dict_in_generate=True
        )

    pair = Pair(place, kind)
    inputs = batch_of(9, 4, device=pair.device) | {"max_new_tokens": 8}
    unchanged, ours = pair.ours.generate(**inputs), generate(pair.ours)
    options = inputs | {
        "streamer": Changing(lambda: change(pair.stock), after),
        "return_dict_in_generate": True,
    }
    assert_same_cache(
        cache_of(ours),
        cache_of(pair.replay(ours.sequences, **options)),
        inputs["attention_mask"],
        pair.tolerance,
    )
    assert change is rescale_and_score or not torch.equal(
        ours.sequences[:, 9 + after], unchanged[:, 9 + after]
    )
    assert kind == "gemma" or last_call(pair.ours)["path"] != "stock"


@pytest.mark.parametrize("limit", [8, 400])
def test_dynamic_rope_beside_a_streamer(limit, queued):
    def options(model):
        module = model.model.rotary_emb
        other = module.inv_freq + 1
        return inputs | {"streamer": Changing(lambda: setattr(module, "inv_freq", other), 4)}

    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    pair = Pair(CPU, "llama", rope_parameters=rope, max_position_embeddings=limit)
    inputs = batch_of(9) | {"max_new_tokens": 12}
    inputs["eos_token_id"] = int(copy.deepcopy(pair.stock).generate(**inputs)[0, -4])
    assert torch.equal(pair.ours.generate(**options(pair.ours)), pair.stock.generate(**options(pair.stock)))
    assert pair.ours.model.rotary_emb.max_seq_len_cached == pair.stock.model.rotary_emb.max_seq_len_cached


def test_a_stock_call_lets_go_of_replaced_weights():
    model, inputs = sd.accelerate(make_model("llama")), batch_of(5) | {"max_new_tokens": 2}
    model.generate(**inputs)
    old = weakref.ref(model.lm_head.weight)
    model.load_state_dict(make_model("llama", seed=1).state_dict(), assign=True)
    model.generate(**inputs, num_beams=2)
    gc.collect()
    assert old() is None


def test_a_streamer_steers_a_pure_hook(place, queued):
    def hooked(model):
        signs.append(sign := torch.ones((), device=place["device"]))
        model.lm_head.register_forward_hook(lambda module, args, output: sign * output)
        return model

    signs = []
    pair = Pair(place, change=hooked, pure=True)
    inputs = batch_of(6, device=pair.device) | {"max_new_tokens": 10}
    ours = pair.ours.generate(**inputs, streamer=Changing(signs[1].neg_, 6))
    pair.replay(ours, **inputs, streamer=Changing(signs[0].neg_, 6))
    assert last_call(pair.ours)["path"] == ("planned" if pair.device == "cuda" else "references")


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 5, "repetition_penalty": 1.3}])
def test_a_streamer_that_only_watches_changes_no_token_and_costs_no_step(place, options, queued, monkeypatch):
    def generate(**more):
        torch.manual_seed(0)
        before, output = engine.runs.total(), model.generate(**inputs, **options, **more)
        return output.tolist(), engine.runs.total() - before

    monkeypatch.setattr(backend, "STRETCH", 5)
    model = sd.accelerate(make_model(**place))
    engine, inputs = (
        model.generate.runners.own,
        batch_of(9, 4, 6, device=place["device"]) | {"max_new_tokens": 14, "pad_token_id": 0},
    )
    inputs["eos_token_id"] = generate()[0][1][11]
    generate()  # now each count that it comes to has been used
    assert generate(streamer=Changing(None, -1)) == generate()
    assert any(key.alternating for key in engine._steps)


@pytest.mark.parametrize("kind", ["hybrid", "gemma"])
@pytest.mark.parametrize(
    ("who", "after"), [("processor", 3), ("streamer", 1), ("streamer", 4), ("streamer", 5)]
)
def test_a_cache_holds_every_token_after_the_callers_code_has_raised(place, kind, who, after, queued):
    pair, cache = Pair(place, kind), DynamicCache(config=make_model(kind).config)
    inputs, raising = batch_of(6, device=pair.device), Changing(lambda: 1 / 0, after)
    role = {"streamer": raising} if who == "streamer" else {"logits_processor": [raising.process]}
    tokens = pair.ours.generate(**inputs, max_new_tokens=after)
    with pytest.raises(ZeroDivisionError):
        pair.ours.generate(**inputs, **role, max_new_tokens=9, past_key_values=cache)
    theirs = pair.replay(tokens, **inputs, max_new_tokens=after, return_dict_in_generate=True)
    assert_same_cache(cache, cache_of(theirs), inputs["attention_mask"], pair.tolerance)


def test_a_cache_is_whole_after_a_change_in_the_middle_of_a_call(place, monkeypatch):
    def options(model):
        changing = Changing(lambda: CHANGES["hook_on_a_mixer"](model, monkeypatch), 3)
        return inputs | {
            "logits_processor": [changing.process],
            "max_new_tokens": 7,
            "return_dict_in_generate": True,
        }

    pair = Pair(place)
    inputs = batch_of(9, 4, device=pair.device)
    ours = pair.ours.generate(**options(pair.ours))
    theirs = pair.replay(ours.sequences, **options(pair.stock))
    assert_same_cache(cache_of(ours), cache_of(theirs), inputs["attention_mask"], pair.tolerance)
    assert "from new token 4 on: the model changed" in last_call(pair.ours)["reason"]


def test_a_streamer_cancels_by_changing_a_criterion(place, queued):
    def cancelled(model):
        limit = transformers.MaxLengthCriteria(30)
        streamer = Changing(lambda: setattr(limit, "max_length", 0), 3)
        return model.generate(
            **inputs, max_new_tokens=25, stopping_criteria=[limit], streamer=streamer
        ).shape[1]

    pair = Pair(place)
    inputs = batch_of(5, device=pair.device)
    assert cancelled(pair.ours) == cancelled(pair.stock) <= 9


@pytest.mark.parametrize("kind", ["hybrid", "gemma"])
@pytest.mark.parametrize(
    ("who", "after"), [("processor", 1), ("criterion", 4), ("streamer", 4), ("streamer", 5)]
)
def test_the_callers_code_finds_its_cache_up_to_date(place, kind, who, after, queued):
    def options(model):
        cache = DynamicCache(config=model.config)
        reading = Changing(lambda: seen.append(copy.deepcopy(list(cache.layers))), after)
        role = {
            "processor": {"logits_processor": [reading.process]},
            "criterion": {"stopping_criteria": [reading]},
        }
        return inputs | role.get(who, {"streamer": reading}) | {"past_key_values": cache}

    pair, seen = Pair(place, kind), []
    inputs = batch_of(6, device=pair.device) | {"max_new_tokens": 9, "return_dict_in_generate": True}
    ours = pair.ours.generate(**options(pair.ours))
    theirs = pair.replay(ours.sequences, **options(pair.stock))
    held = [transformers.Cache(layers=layers) for layers in seen]
    assert_same_cache(*held, inputs["attention_mask"], pair.tolerance)
    assert held[0].get_seq_length() == 5 + after and type(cache_of(ours).layers) is list
    assert_same_cache(cache_of(ours), cache_of(theirs), inputs["attention_mask"], pair.tolerance)


def test_a_hook_that_removes_itself_costs_nothing_more(place):
    def hooked(model):
        handle = model.model.layers[0].register_forward_hook(
            lambda module, args, output: handle.remove() or 2 * output
        )
        return model

    pair = Pair(place, change=hooked)
    pair.check(**batch_of(6, device=pair.device), max_new_tokens=8)
    assert last_call(pair.ours)["path"] == ("planned" if pair.device == "cuda" else "references")


@pytest.mark.parametrize("failing", ["prefill", "prepare"])
def test_a_kernel_that_fails_leaves_the_call_to_transformers(place, failing, monkeypatch):
    def fail(*_, **__):
        raise sd.KernelError("no such kernel")

    pair = Pair(place)
    monkeypatch.setattr(f"specialized_decode.engine.model_runner.ModelRunner.{failing}", fail)
    assert_generates_alike(pair, **batch_of(7, 3, device=pair.device))
    assert last_call(pair.ours)["path"] == "stock" and "no such kernel" in last_call(pair.ours)["reason"]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_generates_with_its_own_settings_and_modules(clone):
    model, inputs = sd.accelerate(make_model("llama")), batch_of(5)
    model.generation_config.max_new_tokens = 3
    model.generate(**inputs)
    twin = clone(clone(model))
    twin.generation_config = GenerationConfig(max_new_tokens=7, pad_token_id=0)
    assert (twin.generate(**inputs).shape[1], model.generate(**inputs).shape[1]) == (12, 8)
    assert last_call(twin)["path"] == "references" and len(sd.report(twin).to_dict()["calls"]) == 1
    sd.restore(twin)
    assert model.generate(**inputs).shape[1] == 8 and last_call(model)["path"] == "references"


def test_a_copy_keeps_a_wrapper_of_generate_and_a_replica_is_its_own():
    model, inputs = sd.accelerate(make_model("llama")), batch_of(5) | {"max_new_tokens": 3}
    assert model._replicate_for_data_parallel().generate.__self__ is not model
    model.inner_generate = model.generate
    model.generate = types.MethodType(lambda own, **options: own.inner_generate(**options)[:, 5:], model)
    twin = copy.deepcopy(model)
    twin.load_state_dict((other := make_model("llama", seed=1)).state_dict())
    assert torch.equal(twin.generate(**inputs), other.generate(**inputs)[:, 5:])


def test_a_model_that_was_pickled_without_pure_opens(monkeypatch):
    model, inputs = make_model("llama"), batch_of(5) | {"max_new_tokens": 3}
    expected = model.generate(**inputs)
    ours = sd.accelerate(copy.deepcopy(model)).generate
    model.generate = ours
    with monkeypatch.context() as patch:
        patch.setattr(
            type(ours),
            "__reduce__",
            lambda own: (type(own), (model, ours.options.planning, False, None, False)),
        )
        saved = pickle.dumps(model)
    opened = pickle.loads(saved)
    assert torch.equal(opened.generate(**inputs), expected) and last_call(opened)["path"] == "references"
    assert "generate" not in vars(sd.restore(opened))


def test_a_generate_that_was_put_back_by_hand_can_be_restored():
    model = make_model("llama")
    before, ours = set(vars(model)), sd.accelerate(model).generate
    sd.restore(model).generate = ours
    assert set(vars(sd.restore(model))) == before


def test_a_decoder_follows_a_scalar_between_two_steps(place):
    model, tokens = make_model("llama", **place), random_tokens(5)
    decoder = sd.Decoder(model)
    for scaling in (0.05, 0.5):
        first(model, "self_attn").scaling = scaling
        decoder.prefill([slot := decoder.open()], [tokens[:4]])
        assert_as_transformers(model, tokens, decoder.step([slot], tokens[4:]))


@pytest.mark.parametrize("kind", ["hybrid", "gemma"])
def test_a_change_that_no_graph_holds_costs_no_capture(place, kind, graph_counts):
    pair = Pair(place, kind)
    inputs = batch_of(5, device=pair.device) | {"max_new_tokens": 5}
    for _ in range(3):
        pair.ours.enable_input_require_grads()
        before = graph_counts["captures"]
        pair.check(**inputs)
    assert graph_counts["captures"] == before > 0
