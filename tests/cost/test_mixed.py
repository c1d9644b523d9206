"""Configs that give different modules different formats."""

import json

import pytest

import specialized_decode as sd
from specialized_decode import limits

from .configs import PUBLISHED, SMALL

LLAMA, MOE = PUBLISHED["llama-3.1-8b"], PUBLISHED["qwen3.5-35b"]
N, K = 14336, 4096
FP8, NVFP4 = {"quant_algo": "FP8"}, {"quant_algo": "NVFP4", "group_size": 16}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 128}
BACKTRACKS = r"(.|..|(.))*\2\2\2\d{9}"


def saved(fields, quantization, batch=10**5):
    """The bytes that each component reads less than in BF16. The default batch reads every expert."""
    plain, mixed = (
        sd.roofline(fields | {"quantization_config": each}, batch, 0).to_dict()["components"]
        for each in (None, quantization)
    )
    less = {name: plain[name]["read_bytes"] - mixed[name]["read_bytes"] for name in plain}
    return {name: count for name, count in less.items() if count}


def modelopt(layers):
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def compressed(*targets, weights=INT4):
    groups = {"first": {"targets": list(targets), "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def gptq(**more):
    return {"quant_method": "gptq", "bits": 4, "group_size": 128} | more


def auto_round(**more):
    return {"quant_method": "auto-round", "bits": 4, "group_size": 128} | more


def saved_by_nvfp4(size):
    return 2 * size - size // 2 - size // 16 - 4


def test_modelopt_quantizes_the_listed_modules_and_no_sibling():
    layers = {
        "model.layers.1.self_attn.o_proj": FP8,
        "model.layers.1.mlp.up_proj": NVFP4,
        "lm_head": NVFP4,
        "mtp.layers.0.mlp.up_proj": {"quant_algo": "UNHEARD_OF"},
    }
    assert saved(LLAMA, modelopt(layers)) == {
        "attention": K * K - 4,
        "mlp": saved_by_nvfp4(N * K),
        "lm_head": saved_by_nvfp4(128256 * K),
    }


@pytest.mark.parametrize(
    ("names", "matrices"),
    [
        (["experts"], 3 * 256),
        (["experts.gate_up_proj"], 2 * 256),
        (["experts.down_proj"], 256),
        (["experts.0.up_proj"], 1),
        (["experts.7", "experts.255.down_proj"], 4),
        (["shared_expert.up_proj"], 1),
    ],
)
def test_modelopt_names_experts_together_or_one_by_one(names, matrices):
    layers = {f"model.language_model.layers.3.mlp.{name}": NVFP4 for name in names}
    assert saved(MOE, modelopt(layers)) == {"experts": matrices * saved_by_nvfp4(512 * 2048)}


def test_a_token_reads_experts_of_the_mean_size():
    layers = {f"model.layers.3.mlp.experts.{expert}": NVFP4 for expert in range(64, 128)}
    assert saved(MOE, modelopt(layers), batch=1) == {"experts": 8 // 4 * 3 * saved_by_nvfp4(512 * 2048)}


def test_mixtrals_experts_go_by_the_names_in_its_files():
    layers = {"model.layers.0.block_sparse_moe.experts.4.w2": FP8}
    assert saved(SMALL["mixtral"], modelopt(layers)) == {"experts": 120 * 200 - 4}


def test_modelopts_list_may_be_in_its_own_file_alone(tmp_path):
    whole = modelopt({"lm_head": FP8})
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": modelopt(None)}))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": whole}))
    assert sd.roofline(tmp_path).to_dict() == sd.roofline(LLAMA | {"quantization_config": whole}).to_dict()


@pytest.mark.parametrize(
    ("entry", "experts"),
    [
        ("model.layers.0.mlp.experts.0", 1),
        ("model.layers.0.mlp.experts.1?", 2),
        ("model.layers.0.mlp.experts.?", 10),
        ("layers.0.mlp.experts.[2-4]", 3),
        (r"re:.*layers\.0.mlp\.experts\.11.*", 1),
        (r"re:.*layers\.0\..*\.(3|4)\.", 2),
        (r"re:.*layers\.0\.mlp\.experts\.\d\.", 10),
        (r"re:.*layers\.0\.mlp\.experts\.\d+\.", 12),
    ],
)
def test_an_exclusion_may_take_some_experts(entry, experts):
    fields, fp8 = SMALL["qwen3_5_moe_text"] | {"num_experts": 12}, {"quant_method": "fp8"}
    kept = saved(fields, fp8)["experts"] - saved(fields, fp8 | {"ignore": [entry]})["experts"]
    assert kept == experts * 3 * (28 * 120 - 4)


def test_an_entry_for_every_expert_beside_many_globs_is_within_the_limit():
    layers = [f"model.language_model.layers.{layer}" for layer in range(40)]
    listed = {f"{layer}.mlp.experts.{expert}": NVFP4 for layer in layers for expert in range(256)}
    globs = [f"{layer}.{name}*" for layer in layers for name in ("linear_attn", "self_attn", "mlp.shared")]
    expected = {"experts": 40 * 256 * 3 * saved_by_nvfp4(512 * 2048)}
    assert saved(MOE, modelopt(listed) | {"exclude_modules": globs}) == expected


def test_gptqs_first_rule_holds_unless_the_module_is_excluded():
    def less(n, k, bits, group):  # qweight, qzeros, scales and g_idx
        return 2 * n * k - n * k * bits // 8 - k // group * (n * bits // 8 + 2 * n) - 4 * k

    rules = {
        r"+:model\.layers\.0\.": {"bits": 8},
        r".*down_proj": {"group_size": 32},
        "up_proj": {"bits": 2},  # matches from the start, so nothing
        "-:.*(attn|gate_proj)": {},
        "lm_head": {},
    }
    first, other = less(N, K, 8, 128) + less(K, N, 8, 128), less(N, K, 4, 128) + less(K, N, 4, 32)
    assert saved(LLAMA, gptq(dynamic=rules)) == {"mlp": first + 31 * other}


def test_gptq_may_list_the_modules_of_a_layer():
    listed = gptq(modules_in_block_to_quantize=[["mlp.up_proj", "mlp.gate_proj"], ["mlp.down_proj"]])
    assert saved(LLAMA, listed) == {"mlp": saved(LLAMA, gptq())["mlp"]}


def test_auto_round_takes_a_name_before_an_expression_and_only_its_blocks():
    def less(bits):
        return 2 * N * K - N * K * bits // 8 - N * K // 128 * (16 + bits) // 8

    extra = {".*": {"bits": 16}, "model.layers.1.mlp.up_proj": {"bits": 2}}
    config = auto_round(
        extra_config={"gate_pr": {"bits": 8}, r"1\.mlp\.down": {}} | extra,
        block_name_to_quantize="model.layers.1,model.layers.2",
    )
    assert saved(LLAMA, config) == {"mlp": 2 * less(8) + less(4) + less(2)}
    assert "lm_head" not in saved(LLAMA, auto_round(extra_config={".*": {"bits": 8}}))


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        (modelopt({}), "no quantized_layers"),
        (modelopt(["lm_head"]), "quantized_layers must be an object"),
        (modelopt({"lm_head": "FP8"}), "lm_head in quantized_layers must be an object"),
        (modelopt({"lm_head": {"quant_algo": "INT3"}}), "INT3 for lm_head"),
        (modelopt({"transformer.h.0.mlp.fc": FP8}), "quantized_layers quantize no module of this llama"),
        (modelopt({"model.embed_tokens": FP8}), "embedding table"),
        (compressed("re:.*nothing"), "config_groups quantize no module"),
        (compressed("Linear", "Embedding"), "embedding table"),
        (compressed("LlamaMLP"), "class LlamaMLP"),
        (compressed("re:("), "broken expression"),
        (compressed("Linear", weights={}), "group first's weights has no num_bits"),
        (compressed(*(f"re:a{index}" for index in range(4097))), "4,096 patterns"),
        (gptq(dynamic=["-:a"]), "dynamic must be an object"),
        (gptq(dynamic={"+:a": 8}), r"rule \+:a must be an object"),
        (gptq(dynamic={"(a{9999}){9999}": {}}), "characters"),
        (gptq(modules_in_block_to_quantize=[[1]]), "must hold names"),
        (auto_round(extra_config={"up_proj": {"bits": 0}}), "up_proj in extra_config's bits"),
        (auto_round(extra_config={"up_proj": {"data_type": "int_sym_dq"}}), "int_sym_dq"),
        (auto_round(extra_config={"model.embed_tokens": {"bits": 8}}), "embedding table"),
        (auto_round(block_name_to_quantize="transformer.h"), "quantize no module"),
    ],
)
def test_what_cannot_be_counted_is_named(quantization, message):
    with pytest.raises(sd.InputError, match=message):
        saved(LLAMA, quantization)


@pytest.mark.parametrize(
    ("fields", "quantization"),
    [
        (LLAMA, compressed(f"re:{BACKTRACKS}")),
        (LLAMA, gptq(dynamic={BACKTRACKS: {"bits": 8}})),
        (LLAMA, auto_round(extra_config={BACKTRACKS: {"bits": 8}})),
        (
            SMALL["qwen3_moe"] | {"num_experts": 2**16, "num_hidden_layers": 256},
            modelopt({"model.layers.1.mlp.experts.5": FP8}),
        ),
    ],
)
def test_no_rule_can_take_for_ever(monkeypatch, fields, quantization):
    monkeypatch.setattr(limits, "SKIP_MATCHING", limits.Limit(1, "seconds"))
    with pytest.raises(sd.InputError, match="time to match"):
        saved(fields, quantization)
