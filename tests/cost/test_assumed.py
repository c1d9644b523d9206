"""`format`, which counts a model as if it were quantized."""

import pytest
import torch

import specialized_decode as sd
from specialized_decode.formats import Fp8, Int4, Nvfp4

from .configs import PUBLISHED, SMALL, build

FORMATS = {"fp8": Fp8(128, True, "float32"), "int4": Int4(128, False, "float16"), "nvfp4": Nvfp4()}
KEPT = ("lm_head", "in_proj_a", "in_proj_b", "in_proj_ba", "shared_expert_gate")


def total(config, **options):
    """The bytes of a step so large that it reads every expert."""
    return sd.roofline(config, batch=10**5, context=0, **options).to_dict()["total"]["read_bytes"]


def matrices(model):
    """The shapes of what is to be quantized, from transformers' modules."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and not name.endswith(KEPT):
            yield module.weight.shape
        elif name.endswith(".experts"):
            for gate_and_up, down in zip(module.gate_up_proj, module.down_proj, strict=True):
                yield from (each.shape for each in (*gate_and_up.chunk(2), down))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "fields",
    [PUBLISHED["qwen3.5-4b"], *(SMALL[each] for each in ("llama", "qwen3_5_moe_text", "qwen3_next"))],
    ids=lambda fields: fields["model_type"],
)
def test_each_matrix_takes_what_its_format_class_does(fields, name):
    saved = sum(2 * n * k - FORMATS[name].matrix_bytes(n, k) for n, k in matrices(build(fields)))
    assert total(fields) - total(fields, format=name) == saved > 0


def test_a_rank_counts_its_own_slice():
    result = sd.roofline("llama-3.1-8b", tp=2, format="nvfp4").to_dict()["components"]["mlp"]
    assert result["read_bytes"] == 32 * (3 * Nvfp4().matrix_bytes(7168, 4096) + 2 * 4096)


def test_a_folder_is_checked_as_it_is_stored(tmp_path):
    build(SMALL["llama"], "cpu", dtype=torch.bfloat16).save_pretrained(tmp_path)
    assert total(tmp_path, format="int4") == total(SMALL["llama"], format="int4") < total(tmp_path)


def test_a_quantized_config_takes_no_format():
    with pytest.raises(sd.InputError, match=r"already declares a quantization \(awq\).*as fp8"):
        total(SMALL["llama"] | {"quantization_config": {"quant_method": "awq"}}, format="fp8")


@pytest.mark.parametrize("name", ["int3", "", 4, ["fp8"]])
def test_an_unknown_format_is_named(name):
    with pytest.raises(sd.InputError, match="format must be one of fp8, int4, nvfp4, not"):
        total(SMALL["llama"], format=name)
