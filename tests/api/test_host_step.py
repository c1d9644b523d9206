"""Families without a step of ours: their own step on a static cache, routed and captured."""

import copy
import warnings

import pytest
import torch
from transformers import DynamicCache

import specialized_decode as sd
from specialized_decode.integrations.transformers.fallback import backend as static_cache
from specialized_decode.planner.step_planning import StepPlanning
from specialized_decode.scheduler import backend, pipeline
from specialized_decode.tactics import Shape, Skinny

from ..models import GPU, OTHERS, make_model
from .calls import Collector, Pair, assert_same_cache, batch_of, cache_of, last_call
from .test_called import with_lora

pytestmark = pytest.mark.filterwarnings("error:generate stays stock", "ignore:generate captures")


@pytest.fixture(autouse=True)
def _soon_outgrown(monkeypatch):
    monkeypatch.setattr(static_cache, "_LEAST_COLUMNS", 16)
    monkeypatch.setattr(backend, "STRETCH", 6)
    monkeypatch.setitem(pipeline.DEPTH, "cpu", pipeline.DEPTH["cuda"])


def check(pair, **options):
    output = pair.check(**options)
    assert last_call(pair.ours)["path"] == ("routed" if pair.device == "cuda" else "references")
    return output


@pytest.mark.parametrize("kind", OTHERS)
def test_generate_is_transformers_own_as_the_cache_grows(place, kind):
    pair = Pair(place, kind)
    inputs = batch_of(9, 2, device=pair.device)
    free = check(pair, **inputs, max_new_tokens=30)
    assert [form.columns for form in vars(pair.ours)["generate"].runners.fallback._steps] == [16, 24, 32, 48]
    check(pair, **inputs, max_new_tokens=30, eos_token_id=int(free[0, 12]), pad_token_id=0)


def test_sampling_processors_embeddings_and_the_streamer(place):
    pair = Pair(place, "gemma2")
    inputs = batch_of(7, 4, device=pair.device) | {"max_new_tokens": 8}
    check(pair, **inputs, repetition_penalty=1.5, min_new_tokens=4, eos_token_id=5)
    check(pair, **inputs, on_host=True, no_repeat_ngram_size=2)
    embeds = pair.stock.get_input_embeddings()(inputs["input_ids"]).detach()
    check(pair, **inputs | {"input_ids": None, "inputs_embeds": embeds})
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(
            pair.ours.generate(**inputs, do_sample=True, temperature=3.0, streamer=(streamer := Collector()))
        )
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[1], runs[2])
    assert streamer.seen[1:] == [*runs[2][:, 7:].T.tolist(), "end"]


@pytest.mark.parametrize("kind", ["gpt2", "gemma3"])
def test_a_chat_hands_its_cache_on(place, kind):
    pair = Pair(place, kind)
    inputs, cache = batch_of(8, 3, device=pair.device), DynamicCache(config=pair.ours.config)
    for _ in range(2):
        options, mask = (
            inputs | {"max_new_tokens": 11, "return_dict_in_generate": True},
            inputs["attention_mask"],
        )
        output = check(pair, **options, past_key_values=cache)
        assert_same_cache(cache, cache_of(pair.replay(output.sequences, **options)), mask, pair.tolerance)
        ids = torch.cat([output.sequences, batch_of(2, 2, device=pair.device)["input_ids"]], 1)
        inputs = {"input_ids": ids, "attention_mask": torch.nn.functional.pad(mask, (0, 13), value=1)}


def test_new_weights_and_an_adapter_are_followed_and_nothing_else_costs_a_capture(place):
    pair = Pair(place, "phi")
    inputs, generate = batch_of(5, device=pair.device) | {"max_new_tokens": 6}, vars(pair.ours)["generate"]
    check(pair, **inputs)
    steps = dict(generate.runners.fallback._steps)
    check(pair, **inputs)
    assert generate.runners.fallback._steps == steps
    for model in (pair.ours, pair.stock):
        model.load_state_dict(make_model("phi", **place, seed=1).state_dict(), assign=True)
    check(pair, **inputs)
    pair.ours, pair.stock = with_lora(pair.ours, ["fc1"]), with_lora(pair.stock, ["fc1"])
    check(pair, **inputs)
    with pair.ours.disable_adapter(), pair.stock.disable_adapter():
        check(pair, **inputs)


def test_gpt2_runs_to_its_last_position_and_says_which_layers_stay_stock(place):
    with pytest.warns(sd.SlowPathWarning, match="c_attn: it is a Conv1D"):
        pair = Pair(place, "gpt2", n_positions=24)
    check(pair, **batch_of(10, device=pair.device), max_length=24)
    reasons = {each["name"]: each["reason"] for each in sd.report(pair.ours).to_dict()["modules"]}
    assert reasons.pop("lm_head") is None and len(reasons) == 8 and all(reasons.values())
    with pytest.raises(sd.UnsupportedError, match="Conv1D"):
        sd.accelerate(pair.stock, strict=True)


@pytest.mark.gpu
def test_the_routed_kernels_are_in_the_graph_and_a_call_launches_none(launches, monkeypatch):
    monkeypatch.setattr(StepPlanning, "routed_tactics", lambda *_: {Shape((200,), 120): Skinny(8, 4, 2)})
    model, inputs = (
        sd.accelerate(make_model("gemma", **GPU), strict=True),
        batch_of(5, device="cuda") | {"max_new_tokens": 6},
    )
    first, before = model.generate(**inputs), launches.copy()
    assert before["skinny"] == 2 * 4 and "gate_proj (2) at 1: Skinny" in str(
        sd.report(model)
    )  # a warm-up, and the capture
    assert torch.equal(model.generate(**inputs), first) and launches == before
    assert torch.equal(copy.deepcopy(model).generate(**inputs), first)
    assert not any("forward" in vars(module) for module in sd.restore(model).modules())


def test_phi3_stays_stock_where_it_would_compute_its_cache_again():
    model = sd.accelerate(make_model("phi3", original_max_position_embeddings=7))
    with pytest.warns(sd.SlowPathWarning, match="original_max_position"):
        model.generate(**batch_of(5), max_new_tokens=5)


class Counting(torch.nn.Identity):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


class ReadsBack(torch.nn.Identity):
    def forward(self, x):
        return x if x.isfinite().all() else 0 * x


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (lambda model: setattr(model.model, "embed_dropout", Counting()), {}, "it is a Counting"),
        (
            lambda model: model.model.layers[0].register_forward_hook(lambda *_: None),
            {},
            "layers.0: it has a forward hook",
        ),
        (lambda model: None, {"use_cache": False}, "use_cache is off"),
        (lambda model: setattr(model.config, "is_causal", False), {}, "does not hide"),
        (lambda model: setattr(model.config, "sliding_window", 4), {}, "does not hide"),
        (lambda model: setattr(model.model, "embed_dropout", Counting()), {}, "changes Python state"),
        (
            lambda model: setattr(model.model, "embed_dropout", ReadsBack()),
            {},
            "failed in model.embed_dropout (ReadsBack)",
        ),
        (lambda model: model.model.layers.__delitem__(1), {}, "layer_idx"),
    ],
)
def test_what_a_graph_would_get_wrong_stays_stock(place, change, options, reason):
    model = make_model("phi", **place)
    inputs = batch_of(5, device=model.device) | options | {"max_new_tokens": 5}
    change(model)
    expected = model.generate(**inputs)
    with warnings.catch_warnings(record=True, action="always") as caught:
        sd.accelerate(model, pure=reason.startswith(("changes", "failed")))
        assert all(torch.equal(model.generate(**inputs), expected) for _ in "ab")
    assert sum(reason in str(each.message) for each in caught) == 1 and last_call(model)["path"] == "stock"
