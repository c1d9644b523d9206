"""Experts, sliding windows and rope types, against the same model unaccelerated."""

import pytest
import torch
from transformers import DynamicCache

import specialized_decode as sd

from ..models import GPU, assert_as_transformers, make_model, random_tokens, separately
from ..tensors import error
from .calls import Pair, assert_same_cache, batch_of, cache_of, last_call

pytestmark = pytest.mark.filterwarnings(
    "error:generate stays stock", "error:the step calls", "error:generate captures"
)

ROPES = {
    "linear": {"factor": 2.0},
    "proportional": {"partial_rotary_factor": 0.5},
    "dynamic": {"factor": 8.0},
    "longrope": {
        "original_max_position_embeddings": 24,
        "short_factor": [1.5] * 16,
        "long_factor": [1.0 + i for i in range(16)],
    },
}


@pytest.mark.parametrize("kind", ["experts", "multimodal experts", "next", "qwen3_moe", "qwen2", "mistral"])
def test_generate_is_transformers_own(place, kind, launches):
    pair = Pair(place, kind)
    pair.check(**batch_of(23, 3, 70, device=pair.device), max_new_tokens=24)
    if pair.device == "cuda":
        assert last_call(pair.ours)["path"] == "planned" and launches["attention_decode"]
        assert bool(launches["experts_down"]) == (kind not in ("qwen2", "mistral"))


@pytest.mark.gpu
def test_more_rows_than_the_plan_has_still_run_their_experts_in_a_graph():
    model, prompts = make_model("experts", **GPU), [random_tokens(4) for _ in range(70)]
    decoder = sd.Decoder(model)
    decoder.prefill(slots := [decoder.open() for _ in prompts], [each[:3] for each in prompts])
    logits = decoder.step(slots, [each[3] for each in prompts])
    assert_as_transformers(model, prompts[69], logits[69])


def test_a_new_top_k_and_new_experts_are_followed(place):
    pair = Pair(place, "qwen3_moe")
    for top_k in (3, 5):  # with fewer, a near-tie between two experts would count too much
        for model in (pair.ours, pair.stock):
            block = model.model.layers[0].mlp
            block.gate.top_k, block.experts.down_proj = top_k, torch.nn.Parameter(-block.experts.down_proj)
        pair.check(**batch_of(5, device=pair.device), max_new_tokens=6)
        assert vars(pair.ours)["generate"].runners.own.model.spec.experts.top_k == top_k


@pytest.mark.parametrize("kind", ["qwen2", "mistral"])
@pytest.mark.parametrize("sliding_layers", [True, False])
def test_a_chat_goes_on_from_a_sliding_cache(place, kind, sliding_layers):
    pair = Pair(place, kind)
    inputs, cache = (
        batch_of(30, 4, device=pair.device),
        DynamicCache(config=pair.ours.config if sliding_layers else None),
    )
    for _ in range(3):
        output = pair.check(**inputs, max_new_tokens=9, past_key_values=cache, return_dict_in_generate=True)
        mask = inputs["attention_mask"]
        theirs = pair.replay(output.sequences, **inputs, max_new_tokens=9, return_dict_in_generate=True)
        ids = torch.cat([output.sequences, batch_of(3, 3, device=pair.device)["input_ids"]], 1)
        inputs = {"input_ids": ids, "attention_mask": torch.nn.functional.pad(mask, (0, 12), value=1)}
    if sliding_layers:
        assert_same_cache(cache, cache_of(theirs), mask, pair.tolerance)


@pytest.mark.parametrize("kind", ROPES)
@pytest.mark.parametrize("lengths", [[18, 3], [40, 9]], ids=str)
def test_each_rope_type_within_and_beyond_its_first_length(place, kind, lengths):
    rope = {"rope_type": kind, "rope_theta": 1e3, **ROPES[kind]}
    pair = Pair(
        place,
        "mistral",
        sliding_window=None,
        rope_parameters=rope,
        max_position_embeddings=24 if kind == "dynamic" else 96,
    )
    inputs = batch_of(*lengths, device=pair.device)
    stop = int(pair.check(**inputs, max_new_tokens=3)[0, -1])  # the longest row ends first, and still counts
    pair.check(**inputs, max_new_tokens=30, eos_token_id=stop, pad_token_id=0)
    pair.check(
        **batch_of(26, device=pair.device), max_new_tokens=6
    )  # transformers' dynamic rope remembers the last call
    pair.check(**batch_of(6, device=pair.device), max_new_tokens=6)


def test_items_beyond_the_first_length_of_a_dynamic_rope_are_scored_alone():
    model = make_model(
        "llama",
        rope_parameters={"rope_type": "dynamic", "rope_theta": 1e3, "factor": 8.0},
        max_position_embeddings=16,
    )
    query, items = random_tokens(12), [random_tokens(2), random_tokens(20)]
    with pytest.warns(sd.SlowPathWarning, match="beyond 16 tokens"):
        found = sd.score(model, query, items, [1, 2])
    assert error(found.log(), separately(model, query, items, [1, 2])[0]) < 1e-5
