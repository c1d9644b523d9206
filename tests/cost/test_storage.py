import json

import pytest
import torch
from transformers import AutoConfig

import specialized_decode as sd
from specialized_decode import limits

from .configs import PUBLISHED, SMALL, build

LLAMA = PUBLISHED["llama-3.1-8b"]
N, K = 14336, 4096


def read(fields, quantization, component, batch=1):
    return sd.roofline(fields | {"quantization_config": quantization}, batch).to_dict()["components"][
        component
    ]["read_bytes"]


def compressed(ignore=("lm_head",), **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore)}


@pytest.mark.parametrize(
    ("quantization", "stored"),
    [
        ({"quant_method": "fp8"}, lambda n, k: n * k + 4),
        (
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
            lambda n, k: n * k + 4 * (n // 128) * (k // 128),
        ),
        # qweight and qzeros in int32, scales in FP16, and GPTQ's g_idx
        (
            {"quant_method": "awq", "group_size": 64},
            lambda n, k: 4 * k * (n // 8) + (k // 64) * (4 * (n // 8) + 2 * n),
        ),
        (
            {"quant_method": "gptq", "bits": 8, "group_size": -1},
            lambda n, k: 4 * (k // 4) * n + 4 * (n // 4) + 2 * n + 4 * k,
        ),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, lambda n, k: n * k // 2 + 4 * n * k // 64),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, lambda n, k: n * k + 4 * n),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, lambda n, k: n * k // 2 + n * k // 16 + 4),
        (
            compressed(num_bits=4, group_size=128, strategy="group"),
            lambda n, k: n * k // 2 + 2 * n * (k // 128),
        ),
        (compressed(num_bits=8, type="float", strategy="channel"), lambda n, k: n * k + 2 * n),
    ],
)
def test_quantized_weights_count_at_their_stored_size(quantization, stored):
    assert read(LLAMA, quantization, "mlp") == 32 * (2 * stored(N, K) + stored(K, N) + 2 * K)
    assert read(LLAMA, quantization, "lm_head") == read(LLAMA, None, "lm_head")


def test_mxfp4_quantizes_the_routed_experts_only():
    fields, quantization = PUBLISHED["gpt-oss-20b"], {"quant_method": "mxfp4"}
    saved = 24 * 4 * 3 * 2880 * (2880 // 32) * (64 - 17)  # 32 values take 16 bytes and a scale, not 64
    assert read(fields, quantization, "experts") == read(fields, None, "experts") - saved
    assert read(fields, quantization, "attention") == read(fields, None, "attention")


@pytest.mark.parametrize(
    ("exclusion", "projections"),
    [
        ({"modules_to_not_convert": ["model.language_model.layers.1.mlp.up_proj"]}, 1),
        ({"modules_to_not_convert": ["model.layers.1"]}, 3),
        ({"modules_to_not_convert": ["model.layers.1."]}, 3),
        ({"modules_to_not_convert": [".layers.1.mlp."]}, 3),
        ({"modules_to_not_convert": ["model.layers.1.mlp.up_proj.weight"]}, 1),
        ({"modules_to_not_convert": ["model.layers.*.mlp."]}, 96),
        ({"modules_to_not_convert": [r"model\.layers\.(1|2)"]}, 6),
        ({"modules_to_not_convert": [".*down_proj"]}, 32),
        ({"modules_to_not_convert": ["mlp.gate", "mtp.layers.0.mlp"]}, 0),
        ({"ignored_layers": ["model.layers.*.mlp"]}, 96),
        ({"ignore": ["re:.*down_proj$"]}, 32),
        ({"dynamic": {"-:.*(up|gate)_proj": {}}}, 64),
    ],
)
def test_excluded_modules_stay_whole(exclusion, projections):
    fp8 = {"quant_method": "fp8"}
    assert read(LLAMA, fp8 | exclusion, "mlp") - read(LLAMA, fp8, "mlp") == projections * (N * K - 4)


def test_a_nested_model_is_quantized_by_the_outer_config():
    fields = PUBLISHED["qwen3.5-35b"]
    assert read(fields, {"quant_method": "fp8"}, "experts", 64) == pytest.approx(
        read(fields, None, "experts", 64) / 2, rel=0.01
    )


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "aqlm"}, "aqlm"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        ({"quant_method": "fp8", "ignore": ["re:("]}, "broken expression"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp": {"bits": "8"}}}, "dynamic rule"),
        ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, "MIXED_PRECISION"),
        ({"quant_method": "compressed-tensors"}, "config_groups"),
    ],
)
def test_an_unknown_format_is_named(quantization, message):
    with pytest.raises(sd.InputError, match=message):
        read(LLAMA, quantization, "mlp")


def megabytes(config):
    return round(sd.roofline(config).to_dict()["total"]["read_bytes"] / 1e6)


def test_modelopts_own_file_counts_however_the_model_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "another.json").write_text(json.dumps(LLAMA))
    described = {
        "producer": {"name": "modelopt"},
        "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
    }
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(described), "utf-8-sig")
    names = (
        tmp_path,
        tmp_path / "config.json",
        AutoConfig.from_pretrained(tmp_path),
        LLAMA | {"quantization_config": described},
    )
    assert [*map(megabytes, names)] == [8165] * 4
    assert megabytes(tmp_path / "another.json") == 15144


def test_a_hub_models_own_file_counts(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    monkeypatch.setattr("transformers.utils.cached_file", lambda name, file, **_: str(tmp_path / file))
    monkeypatch.setattr("transformers.PreTrainedConfig.get_config_dict", lambda name: (LLAMA, {}))
    assert megabytes("someone/llama-fp8") == 8165


@pytest.mark.parametrize(
    ("file", "content", "same"),
    [
        (
            "quantize_config.json",
            {"bits": 4, "group_size": 32},
            {"quant_method": "gptq", "bits": 4, "group_size": 32},
        ),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64}, {"quant_method": "awq", "group_size": 64}),
        ("hf_quant_config.json", {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, None),
        (
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["model.layers.0*"]}},
            {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.layers.0"]},
        ),
        ("config.json", LLAMA | {"compression_config": compressed(num_bits=8)}, compressed(num_bits=8)),
        (
            "config.json",
            LLAMA | {"quantization_config": {"load_in_4bit": True}},
            {"quant_method": "bitsandbytes"},
        ),
    ],
)
def test_a_format_counts_the_same_wherever_it_is_declared(tmp_path, file, content, same):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / file).write_text(json.dumps(content))
    assert megabytes(tmp_path) == megabytes(LLAMA | {"quantization_config": same})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not whole JSON"),
        ("[]", "must hold an object"),
        ('{"quantization": {"quant_algo": "INT3"}}', "INT3"),
    ],
)
def test_a_file_that_cannot_be_read_is_not_taken_for_bf16(tmp_path, content, message):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "hf_quant_config.json").write_text(content)
    with pytest.raises(sd.InputError, match=message):
        sd.roofline(tmp_path)


BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True}


@pytest.mark.parametrize(
    "family", ["gpt_oss", "jamba", "mixtral", "nemotron_h", "qwen3_5_moe_text", "qwen3_moe", "qwen3_next"]
)
def test_bitsandbytes_leaves_the_experts_that_transformers_fuses(family):
    def one_more_expert(quantization):
        fields = SMALL[family] | {"num_experts_per_tok": 2}
        return read(fields | {"num_experts_per_tok": 3}, quantization, "experts") - read(
            fields, quantization, "experts"
        )

    linear = [
        name for name, module in build(SMALL[family]).named_modules() if isinstance(module, torch.nn.Linear)
    ]
    assert not any(".experts." in name for name in linear)
    assert one_more_expert(BITSANDBYTES) == one_more_expert(None) > one_more_expert({"quant_method": "fp8"})


def test_bitsandbytes_at_a_published_size():
    assert megabytes(PUBLISHED["qwen3.5-35b"] | {"quantization_config": BITSANDBYTES}) == 3953


def test_a_skip_list_of_bitsandbytes_replaces_its_default_of_the_head():
    def head(skipped):
        return read(LLAMA, BITSANDBYTES | {"llm_int8_skip_modules": skipped}, "lm_head")

    assert head(None) == head(["lm_head"]) == read(LLAMA, None, "lm_head") > 3 * head(["model.layers.0"])


def test_an_expression_that_backtracks_for_ever_is_given_up(monkeypatch):
    monkeypatch.setattr(limits, "SKIP_MATCHING", limits.Limit(1, "seconds"))
    with pytest.raises(sd.InputError, match="match the skipped modules"):
        read(LLAMA, {"quant_method": "fp8", "ignore": [r"re:(.|..|(.))*\2\2\2\d{9}"]}, "mlp")
