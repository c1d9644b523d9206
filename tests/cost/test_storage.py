import pytest

import specialized_decode as sd

from .configs import PUBLISHED

LLAMA = PUBLISHED["llama-3.1-8b"]
N, K = 14336, 4096


def read(fields, quantization, component, batch=1):
    return sd.roofline(fields | {"quantization_config": quantization}, batch).to_dict()["components"][component]["read_bytes"]


def compressed(ignore=("lm_head",), **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore)}


@pytest.mark.parametrize(
    ("quantization", "stored"),
    [
        ({"quant_method": "fp8"}, lambda n, k: n * k + 4),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, lambda n, k: n * k + 4 * (n // 128) * (k // 128)),
        # qweight and qzeros in int32, scales in FP16, and GPTQ's g_idx
        ({"quant_method": "awq", "group_size": 64}, lambda n, k: 4 * k * (n // 8) + (k // 64) * (4 * (n // 8) + 2 * n)),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, lambda n, k: 4 * (k // 4) * n + 4 * (n // 4) + 2 * n + 4 * k),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, lambda n, k: n * k // 2 + 4 * n * k // 64),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, lambda n, k: n * k + 4 * n),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, lambda n, k: n * k // 2 + n * k // 16),
        (compressed(num_bits=4, group_size=128, strategy="group"), lambda n, k: n * k // 2 + 2 * n * (k // 128)),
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
    assert read(fields, {"quant_method": "fp8"}, "experts", 64) == pytest.approx(read(fields, None, "experts", 64) / 2, rel=0.01)


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "aqlm"}, "aqlm"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        ({"quant_method": "fp8", "ignore": ["re:("]}, "broken expression"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp": {"bits": 8}}}, "dynamic rule"),
        ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, "MIXED_PRECISION"),
        ({"quant_method": "compressed-tensors"}, "config_groups"),
    ],
)
def test_an_unknown_format_is_named(quantization, message):
    with pytest.raises(sd.InputError, match=message):
        read(LLAMA, quantization, "mlp")
