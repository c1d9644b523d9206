import random

import pytest
import torch

import specialized_decode as sd
from specialized_decode.api.roofline import _parsed, _text_fields
from specialized_decode.cost.step import Step, stages
from specialized_decode.models.binding import bind

from ..models import make_model
from .configs import PUBLISHED, SMALL

QWEN = PUBLISHED["qwen3.5-4b"]


def components(*arguments, **options):
    return sd.roofline(*arguments, **options).to_dict()["components"]


def test_a_hybrid_pays_for_keys_in_its_attention_layers_only():
    result = sd.roofline("qwen3.5-4b").to_dict()
    short, long = result["components"], components("qwen3.5-4b", context=1024 + 100_000)
    assert {name: cost["layers"] for name, cost in short.items()} == {
        "attention": 8,
        "linear_attention": 24,
        "mlp": 32,
        "lm_head": 1,
    }
    assert (result["kv_bytes_per_token"], result["state_bytes_per_sequence"]) == (32_768, 48 * 2**20)
    assert long["attention"]["read_bytes"] - short["attention"]["read_bytes"] == 100_000 * 32_768
    assert short["attention"]["write_bytes"] == 32_768
    assert (
        long["linear_attention"] == short["linear_attention"]
        and short["linear_attention"]["parameters"] // 10**6 == 1011
    )


@pytest.mark.parametrize("gpu", [None, "NVIDIA H100 NVL", ""])
def test_an_unknown_gpu_has_no_default(gpu):
    result = sd.roofline(QWEN, gpu=gpu, measured_us=3000)
    assert [result.to_dict()[key] for key in ("gpu", "floor_us", "bound", "mbu", "mfu")] == [
        "unknown",
        None,
        None,
        None,
        None,
    ]
    assert "GPU: unknown" in str(result) and "MBU unknown" in str(result)


def test_a_measured_time_gives_the_share_of_each_peak():
    result = sd.roofline(QWEN, gpu="NVIDIA H100 80GB HBM3", measured_us=4000).to_dict()
    moved, flops = result["total"]["read_bytes"] + result["total"]["write_bytes"], result["total"]["flops"]
    assert (result["mbu"], result["mfu"]) == pytest.approx((moved / 4e-3 / 3.35e12, flops / 4e-3 / 989e12))
    assert (result["floor_us"], result["bound"]) == (pytest.approx(moved / 3.35e6), "memory")
    assert sd.roofline(QWEN, gpu=(3350, 989), measured_us=4000).to_dict() == result | {"gpu": "custom"}
    prefill = sd.roofline(QWEN, prefill=4096, gpu="h100", measured_us=4)
    assert prefill.to_dict()["bound"] == "compute" and "faster than the peaks" in str(prefill)


@pytest.mark.parametrize(
    ("fields", "options", "state_bytes", "conv_bytes"),
    [
        ({}, {}, 4, 2),
        ({"mamba_ssm_dtype": "bfloat16"}, {"prefill": 100}, 2, 2),
        ({"mamba_ssm_dtype": "float32"}, {"state_dtype": torch.bfloat16, "conv_dtype": "fp32"}, 2, 4),
    ],
)
def test_gdn_state_moves_once_a_sequence_and_step(fields, options, state_bytes, conv_bytes):
    gdn = components(QWEN | fields, 3, **options)["linear_attention"]
    state = 3 * 24 * (32 * 128 * 128 * state_bytes + 8192 * 3 * conv_bytes)
    assert (gdn["read_bytes"], gdn["write_bytes"]) == (2 * gdn["parameters"] + state, state)
    products = 2560 * (8192 + 4096 + 64) + 4096 * 2560 + 8192 * 4 + 3 * 32 * 128 * 128
    assert gdn["flops"] == 2 * products * 24 * 3 * options.get("prefill", 1)


def test_sliding_layers_read_only_their_window():
    def read(context, **options):
        return components(PUBLISHED["gemma-3-4b"], 2, context, **options)["attention"]["read_bytes"]

    token = 2 * 2 * 4 * 256 * 2
    assert read(500) - read(0) == 34 * 500 * token
    assert (
        read(9000) - read(0) == (29 * 1024 + 5 * 9000) * token == 2 * (read(9000, kv_dtype="fp8") - read(0))
    )


def test_a_layer_that_borrows_keys_reads_them_and_holds_none():
    def attention(shared, context):
        return components(SMALL["gemma4_text"] | {"num_kv_shared_layers": shared}, context=context)[
            "attention"
        ]

    grown = [attention(shared, 100)["read_bytes"] - attention(shared, 0)["read_bytes"] for shared in (0, 2)]
    assert grown[0] == grown[1] > 0 and attention(0, 9)["write_bytes"] == 2 * attention(2, 9)["write_bytes"]


def test_latent_attention_absorbs_in_decode_and_expands_in_prefill_and_each_rank_holds_its_cache():
    def flops(context, prefill=0):
        return components(PUBLISHED["deepseek-v3"], context=context, prefill=prefill)["attention"]["flops"]

    assert flops(1001) - flops(1000) == 61 * 2 * 128 * (576 + 512)
    assert flops(0, 1002) - 2 * flops(0, 1001) + flops(0, 1000) == 61 * 2 * 128 * (192 + 128)
    for tp in (1, 8):
        assert sd.roofline(PUBLISHED["deepseek-v3"], tp=tp).to_dict()["kv_bytes_per_token"] == 61 * 576 * 2


@pytest.mark.parametrize(("options", "tokens"), [({}, 3), ({"prefill": 50}, 150), ({"draft": "mtp"}, 12)])
def test_tokens_a_second_are_those_of_the_whole_batch(options, tokens):
    result = sd.roofline(QWEN, 3, gpu="h100", measured_us=10_000, **options)
    most, measured, least_us = map(
        result.to_dict().get, ("max_tokens_per_second", "tokens_per_second", "floor_us")
    )
    assert (most, measured) == pytest.approx((tokens / least_us * 1e6, tokens * 100))
    assert f": at most {most:,.1f}; measured {measured:,.1f}" in str(result)
    assert ("if every draft is accepted" in str(result)) == ("draft" in options)
    assert "Tokens/s" not in str(sd.roofline(QWEN, **options))


def test_experts_read_are_as_many_as_random_routing_picks():
    fields, rng = PUBLISHED["qwen3.5-35b"], random.Random(0)
    one, many, every = (components(fields, batch)["experts"] for batch in (1, 32, 10_000))
    expert = 40 * 3 * 2048 * 512 * 2
    assert every["read_bytes"] == 2 * one["parameters"] == one["read_bytes"] + (256 - 8) * expert
    picked = (
        sum(len({each for _ in range(32) for each in rng.sample(range(256), 8)}) for _ in range(200)) / 200
    )
    assert 8 + (many["read_bytes"] - one["read_bytes"]) / expert == pytest.approx(picked, rel=0.01)


def test_a_head_is_read_once_whether_tied_or_not():
    tied, untied = (
        sd.roofline(QWEN | {"tie_word_embeddings": flag}, 4, prefill=9).to_dict() for flag in (True, False)
    )
    assert tied == untied | {"embedding_parameters": 0} and untied["embedding_parameters"] == 248320 * 2560
    head = tied["components"]["lm_head"]
    assert (head["read_bytes"], head["flops"]) == (2 * 248321 * 2560, 4 * 2 * 248320 * 2560)


def test_heads_divide_by_tp_and_layers_by_pp():
    whole, part = components(QWEN), sd.roofline(QWEN, tp=4, pp=2).to_dict()
    assert part["stage"] == 1 and part["components"]["linear_attention"]["layers"] == 12
    for name, cost in part["components"].items():
        share = 4 if name == "lm_head" else 8
        assert all(cost[key] * share == whole[name][key] for key in ("write_bytes", "flops"))
    assert [sd.roofline(QWEN, tp=tp).to_dict()["kv_bytes_per_token"] for tp in (4, 8, 16)] == [
        8192
    ] * 3  # a head each


@pytest.mark.parametrize("family", SMALL)
def test_the_parts_of_a_step_add_up(family):
    """Stages sum to the model, ranks hold all of it, and a prefill does the work of its tokens one by one.

    With latent attention it may do less. That and Gemma 4 have more than norms and routers on every rank.
    """
    is_latent = "kv_lora_rank" in SMALL[family]
    copies = is_latent or family.startswith("gemma4")
    rng, fields = random.Random(family), _text_fields(_parsed(SMALL[family]))

    def total(key, batch, context, prefill=0, tp=1, pp=1, without=None):
        every = stages(fields, Step(batch, context, prefill, tp, pp))
        return sum(
            getattr(cost, key)
            for stage in every
            for name, cost in stage.components.items()
            if name != without
        )

    for _ in range(10):
        batch, context, tokens, pp = (
            rng.randint(1, 9),
            rng.randint(0, 12),
            rng.randint(1, 12),
            rng.randint(2, 4),
        )
        for key in ("layers", "parameters", "read_bytes", "write_bytes", "flops"):
            assert total(key, batch, context, tokens, pp=pp) == total(key, batch, context, tokens)
        for key in ("parameters", "read_bytes", "write_bytes", "flops"):
            share = total(key, batch, context, tokens, tp=2) / total(key, batch, context, tokens)
            assert (0.5 <= share <= 1) if copies else (0.5 <= share < 0.53)
        one_by_one = sum(total("flops", 1, context + index, without="lm_head") for index in range(tokens))
        at_once = total("flops", batch, context, tokens, without="lm_head")
        assert at_once <= batch * one_by_one if is_latent else at_once == batch * one_by_one


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 0}, "batch must be"),
        ({"batch": True}, "batch must be"),
        ({"context": 1.5}, "context must be"),
        ({"prefill": 10**400}, "prefill must be"),
        ({"tp": 3}, "tp=3 does not divide the 32 GDN value heads"),
        ({"pp": 33}, "more than the 32 layers"),
        ({"kv_dtype": "fp3"}, "kv_dtype must be one of"),
        ({"gpu": 3350}, "gpu must be"),
        ({"gpu": (3350, 0)}, "TFLOP/s must be"),
        ({"measured_us": float("nan")}, "measured_us must be"),
        ({"config": 7}, "not int"),
        ({"config": {}}, "no model_type"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(sd.InputError, match=message):
        sd.roofline(**{"config": QWEN} | options)


def test_a_verify_step_reads_what_a_decode_step_does_and_has_logits_for_every_token():
    one, four = components(QWEN, batch=2), components(QWEN, batch=2, verify=4)
    assert all(four[name]["read_bytes"] == one[name]["read_bytes"] for name in one)
    assert all(
        four[name]["flops"] == 4 * one[name]["flops"] for name in ("mlp", "linear_attention", "lm_head")
    )
    assert four["attention"]["write_bytes"] == 4 * one["attention"]["write_bytes"]
    assert "verify step of 4 tokens" in str(sd.roofline(QWEN, verify=4))
    with pytest.raises(sd.InputError, match="either a prefill or a verify step"):
        sd.roofline(QWEN, verify=4, prefill=4)


@pytest.mark.parametrize("kind", ["hybrid", "qwen3", "llama", "next"])
def test_packing_saves_a_quarter_of_the_projections_that_a_step_reads_itself(kind):
    def saved(config, **options):
        plain, packed = (
            sd.roofline(config, pack_weights=on, **options).to_dict()["total"]["read_bytes"]
            for on in (False, True)
        )
        return plain - packed

    model = make_model(kind, dtype=torch.bfloat16)
    assert (
        saved(model.config, batch=16)
        == sum(site.projection.shape.weight_bytes for site in bind(model).linears()) / 4
    )
    assert (
        saved(model.config, batch=3, verify=5)
        == saved(model.config, tp=2)
        == saved(model.config, prefill=2)
        == 0
    )
    assert saved(make_model(kind, dtype=torch.float16).config) == 0
