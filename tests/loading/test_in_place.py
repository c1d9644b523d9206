"""`accelerate` on the quantized modules that transformers and compressed-tensors make."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations import finegrained_fp8

import specialized_decode as sd

from ..models import forward, random_tokens
from .checkpoints import as_modelopt, config_in, dequantized, tensors_in, write
from .decoding import assert_close, assert_generates, assert_on_our_step, reasons_of, take_our_tactics


@pytest.fixture(autouse=True)
def _our_tactics(monkeypatch):
    take_our_tactics(monkeypatch)


def by_transformers(folder, place):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=place["dtype"]).to(place["device"])


@pytest.fixture
def fp8_model(written, monkeypatch):
    """Gives transformers' own FP8 modules, and the model in FP32. Without a GPU it would expand them."""

    def load(place):
        folder, quantizer = written("experts", "fp8"), "transformers.quantizers.quantizer_finegrained_fp8"
        monkeypatch.setattr(
            f"{quantizer}.FineGrainedFP8HfQuantizer.validate_environment", lambda *_, **__: None
        )
        plain = ["lm_head", *config_in(folder)["quantization_config"]["ignored_layers"]]
        config = AutoConfig.from_pretrained(folder)
        config.quantization_config = FineGrainedFP8Config(modules_to_not_convert=plain).to_dict()
        model = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=place["dtype"])
        assert isinstance(model.model.layers[0].mlp.experts, finegrained_fp8.FP8Experts)
        return model.to(place["device"]), dequantized(folder)

    return load


def test_transformers_fp8_modules_are_read_where_they_lie(fp8_model, place, launches):
    model, exact = fp8_model(place)
    assert_on_our_step(sd.accelerate(model), exact, launches)
    ours, theirs = model.model.layers[0], exact.model.layers[0]
    ours.mlp.experts.down_proj_scale_inv.data = ours.mlp.experts.down_proj_scale_inv * -2
    ours.linear_attn.out_proj.weight_scale_inv.data.mul_(-2)
    for weight in (theirs.mlp.experts.down_proj, theirs.linear_attn.out_proj.weight):
        weight.data.mul_(-2)
    assert_generates(model, exact)


@pytest.mark.filterwarnings("ignore:the step calls")
def test_fp8_modules_that_compute_something_else_are_not_read(fp8_model):
    model, _ = fp8_model({"device": "cpu", "dtype": torch.float32})
    model.model.layers[0].mlp.experts.limit = 7.0
    model.model.layers[1].self_attn.o_proj.block_size = (64, 64)
    assert reasons_of(sd.accelerate(model)) == {
        "model.layers.0.mlp.experts": "it has a limit",
        "model.layers.1.self_attn.o_proj": "it is quantized in blocks of (64, 64), not of 128 x 128",
    }


@pytest.mark.parametrize(
    "how", ["int4 with zeros", "fp8 by block", "fp8 by channel", "fp8 by tensor", "nvfp4"]
)
def test_compressed_tensors_modules_are_read_and_stay_compressed(written, how, place, launches):
    model = sd.accelerate(by_transformers(folder := written("hybrid", how), place))
    assert_on_our_step(model, dequantized(folder), launches)
    assert model.model.layers[0].mlp.up_proj.quantization_status == "compressed"


@pytest.mark.parametrize("way", ["forward", "prefill"])
def test_once_compressed_tensors_has_expanded_its_weights_the_report_names_load(written, way):
    folder, place = written("hybrid", "int4"), {"device": "cpu", "dtype": torch.float32}
    model, exact, prompt = (
        sd.accelerate(by_transformers(folder, place)),
        dequantized(folder),
        random_tokens(9),
    )
    assert_generates(model, exact)
    if way == "forward":
        forward(model, prompt)
    else:  # transformers' own prefill takes embeddings
        embeddings = model.get_input_embeddings()(torch.tensor([prompt]))
        output = model.generate(
            inputs_embeds=embeddings, max_new_tokens=5, return_dict_in_generate=True, output_logits=True
        )
        assert_close(exact, model, prompt + output.sequences[0, :-1].tolist(), torch.cat(output.logits))
    with pytest.warns(sd.SlowPathWarning, match=r"sd\.load"):
        assert_generates(model, exact)
    assert "sd.load" in str(sd.report(model))


@pytest.mark.parametrize("how", ["int8", "fp8 by channel"])
def test_a_compressed_module_that_is_not_read_is_never_called_unscaled(written, how):
    folder, place = written("hybrid", how), {"device": "cpu", "dtype": torch.float32}
    model, stock = by_transformers(folder, place), by_transformers(folder, place)
    if how != "int8":
        model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    with pytest.warns(sd.SlowPathWarning, match="stays stock.*(int8 weights|forward hook)"):
        sd.accelerate(model, pure=True)
    ids = torch.tensor([random_tokens(9)])
    assert torch.equal(model.generate(ids, max_new_tokens=6), stock.generate(ids, max_new_tokens=6))


def test_a_modelopt_file_that_transformers_has_loaded_unscaled_gets_a_warning(written, tmp_path):
    folder = as_modelopt(written("hybrid", "fp8 by tensor"), tmp_path)
    described = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}
    write(folder, tensors_in(folder), config_in(folder) | described)
    with pytest.warns(sd.SlowPathWarning, match=r"without their scales.*sd\.load"):
        sd.accelerate(AutoModelForCausalLM.from_pretrained(folder))
