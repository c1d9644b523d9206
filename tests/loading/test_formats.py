"""`load` on the files that other libraries write, against those libraries' dequantizers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import specialized_decode as sd
from specialized_decode.models.quantized.modules import QuantizedExperts, QuantizedLinear

from ..api.test_accuracy import text_for
from ..cut_smollm2 import save_cut
from ..models import forward, random_tokens, separately, word_tokenizer
from ..tensors import error
from .checkpoints import (
    COMPRESSED,
    IN_A_PROCESS,
    PLAIN,
    as_modelopt,
    config_in,
    dequantized,
    quantize,
    save_plain,
    tensors_in,
    write,
)
from .decoding import assert_close, assert_generates, assert_on_our_step, reasons_of, take_our_tactics

LOADED = [how for how in (*IN_A_PROCESS, *COMPRESSED) if how != "int8"]
THE_CUT = "the cut of SmolLM2"


def pytest_generate_tests(metafunc):
    if "trained" in metafunc.fixturenames:
        names = metafunc.config.getoption("--checkpoint") or [pytest.param(THE_CUT, marks=pytest.mark.hub)]
        metafunc.parametrize(
            "trained", names, indirect=True, scope="module", ids=lambda name: Path(name).name
        )


@pytest.fixture(scope="module")
def trained(request, tmp_path_factory):
    if request.param != THE_CUT:
        return request.param
    save_cut(folder := tmp_path_factory.mktemp("cut"))
    return folder


@pytest.fixture(autouse=True)
def _our_tactics(monkeypatch):
    take_our_tactics(monkeypatch)


def assert_same_weights(model, exact):
    """Every quantized weight is the other library's, bit for bit."""
    roles = {QuantizedLinear: ["weight"], QuantizedExperts: ["gate_up_proj", "down_proj"]}
    quantized = {
        f"{name}.{role}": getattr(module, role)
        for name, module in model.named_modules()
        for role in roles.get(type(module), [])
    }
    assert quantized
    for name, weight in quantized.items():
        ours, theirs = weight.dequantize(), exact.get_parameter(name).flatten(0, -2)
        # The libraries combine NVFP4's two scales first, which rounds once more.
        torch.testing.assert_close(ours, theirs, atol=0, rtol=3e-7 if weight.format.name == "nvfp4" else 0)


@pytest.mark.parametrize("how", LOADED)
def test_each_layout_holds_the_weights_that_its_library_reads(written, how):
    model, exact = sd.load(folder := written("experts", how), "cpu", dtype=torch.float32), dequantized(folder)
    assert_same_weights(model, exact)
    tokens = random_tokens(30)
    assert error(forward(model, tokens), forward(exact, tokens)) < 1e-5
    assert not reasons_of(model)


@pytest.mark.parametrize("how", ["fp8", "awq", "int4", "nvfp4"])
def test_a_hybrid_with_experts_decodes_on_our_step(written, how, place, launches):
    assert_on_our_step(sd.load(folder := written("experts", how), **place), dequantized(folder), launches)


def test_a_gptq_hybrid_with_experts_runs_in_fp16_beside_plain_gates(written, place, launches):
    model = sd.load(folder := written("experts", "gptq"), place["device"])
    mixer = model.model.layers[0].linear_attn
    assert model.dtype == mixer.in_proj_a.weight.dtype == mixer.conv1d.weight.dtype == torch.float16
    assert not mixer.in_proj_z.format.zeros and (mixer.in_proj_z.scales < 0).any()
    assert_on_our_step(model, dequantized(folder), launches)


@pytest.mark.parametrize("how", ["gptq", "fp8 by block", "int4 with zeros", "nvfp4"])
def test_a_trained_model_decodes_on_our_step(trained, how, place, launches, tmp_path):
    folder = quantize(trained, tmp_path, how, **{"group_size": 64} if how == "gptq" else {})
    assert_on_our_step(sd.load(folder, **place), dequantized(folder), launches, text_for(trained)[:100])


@pytest.mark.parametrize("kind", ["llama", "next", "qwen3_moe", "multimodal", "multimodal experts"])
def test_each_family_loads(written, kind, launches):
    model = sd.load(folder := written(kind, "int4 with zeros"), "cpu", dtype=torch.float32)
    assert_on_our_step(model, dequantized(folder), launches)


@pytest.mark.parametrize("how", ["fp8 by block", "fp8 by tensor", "nvfp4"])
def test_experts_may_fill_no_block(how, tmp_path):
    source = save_plain(tmp_path / "plain", "experts", hidden_size=192, moe_intermediate_size=144)
    model = sd.load(folder := quantize(source, tmp_path / "quantized", how), "cpu")
    assert_same_weights(model, dequantized(folder))


@pytest.mark.parametrize("quantizes_head", [False, True])
def test_a_tied_head_stays_tied_unless_the_file_has_a_quantized_one(
    plain, quantizes_head, tmp_path, launches
):
    tensors = tensors_in(plain("qwen3"))
    tensors |= {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()} if quantizes_head else {}
    source = write(tmp_path / "plain", tensors, config_in(plain("qwen3")))
    folder = quantize(source, tmp_path / "quantized", "int4", plain=())
    model = sd.load(folder, "cpu", dtype=torch.float32)
    model.tie_weights()
    assert (getattr(model.lm_head, "weight", None) is model.model.embed_tokens.weight) != quantizes_head
    assert_on_our_step(model, exact := dequantized(folder), launches)
    query, items = random_tokens(6), [random_tokens(3), random_tokens(1)]
    assert (
        error(sd.score(model, query, items, [1, 2]).log(), separately(exact, query, items, [1, 2])[0]) < 1e-4
    )


def test_modelopts_mix_loads_from_its_own_config_file(plain, place, launches, tmp_path):
    schemes = {"re:.*attn.*": "fp8 by tensor", "re:.*(mlp|lm_head).*": "nvfp4"}
    source = quantize(plain("multimodal experts"), tmp_path / "mix", schemes, plain=PLAIN[:-1])
    tensors = tensors_in(folder := as_modelopt(source, tmp_path / "modelopt"))
    drafter = {
        "mtp.fc.weight": torch.zeros(8, 8).to(torch.float8_e4m3fn),
        "mtp.fc.weight_scale": torch.ones(()),
    }
    model = sd.load(write(folder, tensors | drafter, config_in(folder)), **place)
    assert (model.lm_head.format.name, model.model.layers[1].self_attn.k_proj.format.name) == ("nvfp4", "fp8")
    assert_on_our_step(model, dequantized(source), launches)


@pytest.mark.filterwarnings("ignore:the step calls")
def test_a_mix_that_no_launch_takes_is_called_inside_the_graph(plain, place, tmp_path):
    schemes = {"re:.*(q_proj|up_proj)": "int4", "re:.*(k_proj|o_proj)": "fp8 by channel"}
    model = sd.load(folder := quantize(plain("llama"), tmp_path, schemes), **place)
    assert assert_generates(model, dequantized(folder)) in ("planned", "references")
    assert "one quantized format" in reasons_of(model)["model.layers.0.self_attn.q_proj"]
    assert any(step.captured for step in model.generate.runners.own._steps.values())


@pytest.mark.filterwarnings("ignore:generate captures")
def test_a_family_without_a_step_of_ours_loads_too(written):
    model = sd.load(folder := written("gemma", "int4"), "cpu", dtype=torch.float32)
    assert assert_generates(model, dequantized(folder)) != "stock"


def test_drafts_are_verified_on_quantized_weights(written, place):
    model, exact = sd.load(folder := written("experts", "int4"), **place), dequantized(folder)
    decoder, history = sd.Decoder(model), random_tokens(30)
    decoder.prefill([slot := decoder.open()], [history])
    for count in (1, 4, 0):
        logits = decoder.verify([slot], [draft := random_tokens(4)])
        assert_close(exact, model, history + draft, logits[0])
        decoder.accept([slot], [count])
        history += draft[:count]


@pytest.mark.parametrize(
    ("changes", "stored", "zeros"),
    [
        ({}, 0x7777F3F0, [1, 0, 4, 0, 8, 8, 8, 8]),
        ({"meta": {"quantizer": ["gptqmodel:4.0"]}}, 0x7776F2F0, [1, 0, 4, 0, 8, 8, 8, 8]),
        ({"checkpoint_format": "gptq_v2"}, 0x7777F3F0, [0, 15, 3, 15, 7, 7, 7, 7]),
    ],
)
def test_gptqs_zero_points_are_read_as_their_writer_meant_them(written, changes, stored, zeros, tmp_path):
    tensors, config = tensors_in(folder := written("experts", "gptq")), config_in(folder)
    name = "model.layers.1.self_attn.o_proj"
    tensors[f"{name}.qzeros"][0, 0], tensors[f"{name}.qweight"][0, :8] = stored, 0
    config["quantization_config"] |= changes | {"sym": False}
    model = sd.load(write(tmp_path / "changed", tensors, config), "cpu")
    first_column = model.get_submodule(name).matrix(model.dtype).dequantize()[:8, 0]
    assert (-first_column / tensors[f"{name}.scales"][0, :8]).tolist() == zeros
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(tensors_in(tmp_path / "saved")[f"{name}.qzeros"], tensors[f"{name}.qzeros"])


def test_a_plain_checkpoint_loads_with_its_dtype_and_its_defaults(plain, written, tmp_path):
    for source in (plain("hybrid"), written("hybrid", "int4")):
        folder = write(tmp_path / source.name, tensors_in(source), config_in(source))
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
        model = sd.load(folder, "cpu")
        assert model.dtype == torch.bfloat16 and model.generation_config.eos_token_id == [7, 9]
        assert not model.training and model.name_or_path == str(folder)
        assert "not accelerated" not in str(sd.report(model))


def test_the_command_line_loads_with_no_quantization_library(written, tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["auto_round", "compressed_tensors", "accelerate"]))
from specialized_decode.cli import main
main()
"""
    source = written("llama", "int4")
    word_tokenizer().save_pretrained(folder := write(tmp_path, tensors_in(source), config_in(source)))
    arguments = ["generate", folder, "--prompt", "w5. w6. w7.", "--raw", "--max-new-tokens", "4", "--json"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    model = sd.load(folder)
    expected = model.generate(torch.tensor([[5, 6, 7]], device=model.device), max_new_tokens=4)[0, 3:]
    assert json.loads(done.stdout)["tokens"] == expected.tolist()
