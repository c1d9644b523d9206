"""The count of a round, against the drafters that are really loaded."""

import json

import pytest
import torch

import specialized_decode as sd
from specialized_decode.models.binding import bind
from specialized_decode.speculative import lm_head
from specialized_decode.tools.drafters import source_of
from specialized_decode.tools.loading import random_model
from specialized_decode.tools.random_drafters import RandomMtp

from ..drafters import Block, Head, draft_option
from ..models import VOCABULARY, WHOLE_PANELS, make_model

WAYS = [("mtp", "hybrid"), ("mtp", "experts"), ("mtp", "next"), ("dflash", "qwen3"), ("dflash2", "hybrid")]
KV = 2 * 2 * 32 * 2  # bytes a token, in an attention layer of any of these models and drafters


@pytest.fixture(autouse=True)
def _shrinks_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(lm_head, "can_shrink", lambda weight: weight.shape[1] % 128 == 0)


def counted(config, draft, depth, **options):
    return sd.roofline(config, draft=draft, draft_tokens=depth, **options).to_dict()


def assert_reads_as(drafter, result, depth, hidden):
    """The drafter's own count leaves out norms, conv kernels, keys and values: a few vectors a pass."""
    own = drafter.draft_bytes(depth) + sum(each.shape.weight_bytes for each in drafter.observing())
    found = sum(result["components"][name]["read_bytes"] for name in ("drafter", "draft_lm_head"))
    vectors = {"MTP head": 5 * depth + 2, "DFlash drafter": 6, "DFlash2 drafter": 30}[drafter.name]
    head_norms = sum(2 * each.head_dim for each in drafter.spec.mixers) * depth
    assert 0 <= found - own <= 2 * (vectors * hidden + head_norms) + KV * depth * (depth - 1) // 2


@pytest.mark.parametrize("fields", [WHOLE_PANELS, {}], ids=["an INT4 head", "a head too odd for that"])
@pytest.mark.parametrize("depth", [1, 5])
@pytest.mark.parametrize(("way", "kind"), WAYS)
def test_the_bytes_are_those_of_the_loaded_drafter(tmp_path, way, kind, depth, fields):
    host = make_model(kind, dtype=torch.bfloat16, **fields)
    draft = draft_option(host, way, tmp_path, kind, **fields)
    drafter, result = source_of(draft, host).bind(bind(host)), counted(host.config, draft, depth, context=0)
    assert_reads_as(drafter, result, depth, host.config.hidden_size)
    assert result["round"]["drafter"] == drafter.name and result["round"]["draft_tokens"] == depth


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_an_mtp_head_is_quantized_only_beside_fp8(format):
    config = make_model(dtype=torch.bfloat16, **WHOLE_PANELS, num_attention_heads=8, head_dim=64).config
    result = counted(config, "mtp", 1, context=0, format=format)
    plain = counted(config, "mtp", 1, context=0)["components"]["drafter"]
    assert (result["components"]["drafter"] == plain) == (format == "int4")
    host = random_model(config, torch.device("cpu"), weight_format=format)
    assert_reads_as(RandomMtp(config, format).bind(bind(host)), result, 1, config.hidden_size)


@pytest.mark.parametrize(("way", "kind"), WAYS)
def test_the_parameters_are_those_of_other_libraries_modules(tmp_path, way, kind):
    host = make_model(kind)
    module = Head(kind) if way == "mtp" else Block(host, second=way == "dflash2").module
    expected = sum(each.numel() for name, each in module.named_parameters() if "codebook" not in name)
    result = counted(host.config, draft_option(host, way, tmp_path, kind), 2)
    assert result["components"]["drafter"]["parameters"] == expected


@pytest.mark.parametrize(("way", "reads", "layers"), [("mtp", 3, 1), ("dflash", 1, 2)])
def test_the_drafters_cache_is_read_once_a_pass(tmp_path, way, reads, layers):
    host = make_model(dtype=torch.bfloat16)
    draft = draft_option(host, way, tmp_path)
    short, long = (counted(host.config, draft, 3, batch=5, context=context) for context in (0, 100))
    own = short["components"]["drafter"]
    assert long["components"]["drafter"]["read_bytes"] - own["read_bytes"] == 5 * 100 * reads * layers * KV
    assert own["write_bytes"] == 5 * layers * KV * (4 + (3 if way == "mtp" else 4))
    assert short["kv_bytes_per_token"] == (1 + layers) * KV
    assert short["components"]["draft_lm_head"]["flops"] == 5 * 3 * 2 * VOCABULARY * 120


def test_a_round_holds_a_verify_step_whose_state_the_commit_writes():
    own, verify = counted("qwen3.5-4b", "mtp", None), sd.roofline("qwen3.5-4b", verify=4).to_dict()
    parts, state = own["components"], verify["components"]["linear_attention"]["write_bytes"]
    verify["components"]["linear_attention"]["write_bytes"] = 0
    assert {name: parts[name] for name in verify["components"]} == verify["components"]
    assert parts["commit"]["read_bytes"] == parts["commit"]["write_bytes"] == state
    assert "round" not in verify


def test_the_cost_is_by_bytes_or_else_by_the_gpus_least_times():
    def moved(result):
        return result["total"]["read_bytes"] + result["total"]["write_bytes"]

    own, plain = counted("qwen3.5-4b", "auto", 3), sd.roofline("qwen3.5-4b").to_dict()
    assert own["round"]["plain_steps"] == pytest.approx(moved(own) / moved(plain))
    slow = {"gpu": (3000, 1)}  # so that FLOPs bound both
    own = counted("qwen3.5-4b", "mtp", 3, **slow)
    assert own["round"]["plain_steps"] == pytest.approx(own["total"]["flops"] / plain["total"]["flops"])
    assert "never breaks even" in str(sd.roofline("qwen3.5-4b", draft="mtp", **slow))


def test_a_round_of_16_tokens_reads_packed_weights():
    plain, packed = (counted("qwen3.5-4b", "mtp", 15, pack_weights=on)["components"] for on in (False, True))
    assert packed["mlp"]["read_bytes"] < 0.76 * plain["mlp"]["read_bytes"]
    assert packed["drafter"] == plain["drafter"]


def test_a_dflash_config_alone_gives_its_whole_block(tmp_path):
    host = make_model()
    (path := tmp_path / "drafter.json").write_text(json.dumps(Block(host, block_size=8).config.to_dict()))
    assert counted(host.config, path, None)["round"]["draft_tokens"] == 7
    with pytest.raises(sd.InputError, match="drafts at most 7 tokens a round, not 8"):
        counted(host.config, path, 8)
    with pytest.raises(sd.InputError, match="another model: its hidden_size is 120, and the model's 2560"):
        counted("qwen3.5-4b", path, 3)
    path.write_text(make_model("qwen3").config.to_json_string())
    with pytest.raises(sd.InputError, match=f"cannot draft with {path}: its config has no mask_token_id"):
        counted(host.config, path, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": "mtp", "config": "qwen3-8b"}, "qwen3 has no MTP head"),
        ({"draft": "mtp", "verify": 4}, "without prefill or verify"),
        ({"draft": "mtp", "tp": 2}, "one GPU"),
        ({"draft": "mtp", "draft_tokens": 16}, "draft_tokens must be an integer from 1 to the limit of 15"),
        ({"draft": "mtp", "draft_tokens": 0}, "draft_tokens must be"),
        ({"draft_tokens": 3}, "needs a draft"),
        ({"draft": True}, "draft must be"),
        ({"draft": "qwen3-0.6b"}, "or a DFlash folder or hub name, not 'qwen3-0.6b'"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(sd.InputError, match=message):
        sd.roofline(**{"config": "qwen3.5-4b"} | options)
