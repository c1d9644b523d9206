"""Quantized models with random codes, as the benchmarks use them."""

import pytest
import torch
from transformers import AutoConfig

import specialized_decode as sd
from specialized_decode.models.binding import bind_wholly
from specialized_decode.models.quantized.modules import QuantizedModule
from specialized_decode.tools.loading import load_model, random_model

from ..models import CONFIGS, assert_as_transformers, random_tokens

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "linear_value_head_dim": 64,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}


@pytest.mark.parametrize("weight_format", ["fp8", "int4", "nvfp4"])
@pytest.mark.parametrize("kind", ["qwen3", "experts"])
def test_a_random_model_is_read_wholly_and_has_plausible_weights(kind, weight_format, place):
    config, device = AutoConfig.for_model(**CONFIGS[kind] | SIZES), torch.device(place["device"])
    model = random_model(config, device, weight_format=weight_format).to(place["dtype"])
    modules = [each for each in model.modules() if isinstance(each, QuantizedModule)]
    quantized = [matrix for each in modules for matrix in each.matrices(model.dtype)]
    assert {each.format.name for each in quantized} == {weight_format}
    for values in (each.dequantize() for each in quantized):
        assert 0.014 < values.std() < 0.026 and values.mean().abs() < 1e-3
    assert 0.018 < model.lm_head.weight.std() < 0.022
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == config.tie_word_embeddings
    plain = random_model(config, device)
    assert torch.equal(model.model.rotary_emb.inv_freq, plain.to(model.dtype).model.rotary_emb.inv_freq)
    bind_wholly(model)
    tokens = random_tokens(10)  # with 9, two experts tie to within the rounding of FP32
    out = sd.accelerate(model, strict=device.type == "cuda").generate(
        torch.tensor([tokens], device=device),
        max_new_tokens=3,
        return_dict_in_generate=True,
        output_logits=True,
    )
    assert_as_transformers(model, out.sequences[0, :-1].tolist(), torch.cat(out.logits))


def test_a_format_needs_random_weights_and_a_known_name():
    with pytest.raises(sd.InputError, match="one of fp8, int4, nvfp4"):
        load_model("qwen3.5-0.8b", torch.device("cpu"), random_weights=True, weight_format="int3")
    with pytest.raises(sd.InputError, match="for random weights"):
        load_model("qwen3.5-0.8b", torch.device("cpu"), weight_format="fp8")
