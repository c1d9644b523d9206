import copy
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

import specialized_decode as sd
from specialized_decode.tools import loading

from ..cost.configs import PUBLISHED, SMALL
from ..models import SMOLLM2, make_model

QWEN = PUBLISHED["qwen3.5-4b"]


def test_the_command_gives_what_the_function_does(command):
    options = {"batch": 3, "context": 70, "prefill": 5, "tp": 2, "pp": 4, "measured_us": 900.5}
    options |= {"kv_dtype": "fp8", "state_dtype": "bf16", "conv_dtype": "fp32"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    expected = sd.roofline(QWEN, gpu=(3000, 800), **options)
    assert command("roofline", "qwen3.5-4b", "--gpu", "3000,800", *flags) == (0, f"{expected}\n", "")
    result = json.loads(command("roofline", "qwen3.5-4b", "--gpu", "3000,800", *flags, "--json")[1])
    assert result == expected.to_dict()
    assert list(result["components"]["mlp"]) == ["layers", "parameters", "read_bytes", "write_bytes", "flops"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_gives_the_same_however_it_was_saved(command, tmp_path, encoding):
    (folder := tmp_path / "my model").mkdir()
    fields = QWEN | {"auto_map": {"AutoConfig": "own.Config"}}
    (path := folder / "config.json").write_text(json.dumps(fields, indent=2), encoding, newline="\r\n")
    for flags in ([], ["--json"]):
        assert len({command("roofline", model, *flags)[:2] for model in (folder, path, "qwen3.5-4b")}) == 1
    before = copy.deepcopy(fields)
    results = [
        sd.roofline(config).to_dict()
        for config in (path, fields, loading.load_config(str(folder)), "Qwen3.5-4B")
    ]
    assert all(result == results[0] for result in results) and fields == before


def test_a_checkpoint_says_that_it_was_checked(command, tmp_path):
    make_model().save_pretrained(tmp_path)
    status, out, err = command("roofline", tmp_path)
    assert (
        status == 0
        and "linear_attention" in out
        and err == "The headers of 1 weight file match the config.\n"
    )


@pytest.mark.hub
def test_a_hub_name_needs_only_its_config():
    try:
        config = AutoConfig.from_pretrained(SMOLLM2)
    except OSError:
        pytest.skip("the hub cannot be reached")
    assert sd.roofline(SMOLLM2).to_dict() == sd.roofline(config).to_dict()
    assert sd.roofline(SMOLLM2).to_dict()["total"]["parameters"] == 134_515_008


@pytest.mark.parametrize(("family", "status"), [("llama", 0), ("own", 1)])
def test_remote_code_never_runs(command, tmp_path, family, status):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    fields = SMALL["llama"] | {"model_type": family, "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert command("roofline", tmp_path)[0] == status and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("outer", "inner"), [(True, False), (False, True), (True, None), (None, True)])
@pytest.mark.parametrize(("family", "text_family"), [("qwen3_5", "qwen3_5_text"), ("gemma3", "gemma3_text")])
def test_conflicting_tie_flags_are_read_as_transformers_reads_them(family, text_family, outer, inner):
    def flagged(fields, flag):
        return fields if flag is None else fields | {"tie_word_embeddings": flag}

    fields = flagged({"model_type": family, "text_config": flagged(SMALL[text_family], inner)}, outer)
    with torch.device("meta"):
        host = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(fields)))
    tied = host.get_output_embeddings().weight is host.get_input_embeddings().weight
    assert sd.roofline(fields).to_dict()["embedding_parameters"] == (0 if tied else 498 * 120)


def test_a_nested_config_without_layer_types_follows_its_interval():
    nested = {
        "model_type": "qwen3_5",
        "text_config": QWEN | {"full_attention_interval": 8, "eos_token_id": [1, 2]},
    }
    listed = QWEN | {"layer_types": (["linear_attention"] * 7 + ["full_attention"]) * 4}
    assert sd.roofline(nested).to_dict()["components"] == sd.roofline(listed).to_dict()["components"]
    assert sd.roofline(listed).to_dict()["components"]["attention"]["layers"] == 4


def test_stop_ids_of_the_generation_config_alone_are_heeded(tmp_path):
    model, prompt = make_model("llama", eos_token_id=498), torch.tensor([[3, 4]])
    free = model.generate(prompt, max_new_tokens=8)[0].tolist()
    model.save_pretrained(tmp_path)
    GenerationConfig(eos_token_id=[498, free[5]], pad_token_id=0).save_pretrained(tmp_path)
    loaded = sd.accelerate(loading.load_model(str(tmp_path), torch.device("cpu")), strict=False)
    assert loaded.generate(prompt, max_new_tokens=8)[0].tolist() == free[: free.index(free[5], 2) + 1]
    assert sd.report(loaded).to_dict()["calls"][0]["path"] == "references"


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (json.dumps(QWEN)[:90], [], "not whole JSON"),
        ("", [], "is empty"),
        ("\x80\x02\xff\x00", [], "not whole JSON"),
        ("[" * 100_000, [], "not whole JSON"),
        (" " * (16 * 2**20 + 1), [], "too large"),
        ('{"eos_token_id": 2}', [], "no model_type"),
        ('{"model_type": "llama", "hidden_size": null}', [], "hidden_size"),
        ('{"model_type": "minimax"}', [], "linear_attention"),
        (json.dumps(QWEN), ["--tp", "5"], "does not divide"),
        (json.dumps(QWEN), ["--batch", "0"], "--batch"),
        (json.dumps(QWEN), ["--gpu", "1,2,3"], "--gpu takes"),
        (json.dumps(QWEN), ["--state-dtype", "wide"], "must be one of"),
        (json.dumps(QWEN), ["--format", "int3"], "fp8, int4, nvfp4"),
        (json.dumps(QWEN | {"quantization_config": {"quant_method": "fp8"}}), ["--format", "fp8"], "already"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_gets_one_line(command, tmp_path, content, flags, message):
    (tmp_path / "config.json").write_text(content, "latin-1")
    status, out, err = command("roofline", tmp_path / "config.json", *flags)
    assert status and not out and err.count("\n") == 1 and err.startswith("error: ") and message in err


def test_a_preset_takes_a_format(command):
    status, out, _ = command("roofline", "qwen3.5-4b", "--format", "int4")
    assert (status, out) == (0, f"{sd.roofline(QWEN, format='int4')}\n")
    assert out.startswith("qwen3_5_text: decode step on int4 weights,")
