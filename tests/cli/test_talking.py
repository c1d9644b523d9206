"""`chat`, the options of `generate` that shape its text, and a LoRA folder as MODEL."""

import io
import json
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import specialized_decode as sd
from specialized_decode.tools import loading

from ..chat_models import byte_tokenizer, save_chat_model
from ..models import forward, make_model
from ..tensors import error


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(loading, "default_device", lambda: torch.device("cpu"))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("base"))


def reply(model, messages, count=6, thinking=False, **options):
    inputs = byte_tokenizer().apply_chat_template(
        messages, add_generation_prompt=True, enable_thinking=thinking, return_tensors="pt"
    )
    return model.generate(**inputs, max_new_tokens=count, **options)[0, -count:].tolist()


def said(role, text):
    return {"role": role, "content": text}


def tokens(command, model, *options):
    status, out, err = command("generate", model, "--prompt", "Hi", "--max-new-tokens", 6, "--json", *options)
    assert status == 0, err
    return json.loads(out)["tokens"]


def test_chat_keeps_the_conversation_until_it_is_cleared(command, base, monkeypatch):
    model, system = AutoModelForCausalLM.from_pretrained(base), said("system", "Be kind. " * 9)
    first = bytes(reply(model, [system, said("user", "Hé")])).decode()
    second = bytes(reply(model, [system, said("user", "Hé"), said("assistant", first), said("user", "So?")]))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffHé\r\n\nSo?\n/clear\nHé".encode())))
    options = "--system", system["content"], "--max-new-tokens", 6, "--temperature", 0
    status, out, err = command("chat", base, *options, "--no-thinking")
    assert status == 0 and out.splitlines() == [first, second.decode(), first]
    assert err.count("; 64 of the prompt's") == 2
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Hé".encode())))
    _, out, err = command("chat", base, *options)
    assert (
        out == "\n"
        and bytes(reply(model, [system, said("user", "Hé")], thinking=True)).decode().strip() in err
    )


def test_generate_takes_a_system_prompt_the_thinking_switch_and_a_penalty(command, base):
    model, messages = AutoModelForCausalLM.from_pretrained(base), [said("system", "No."), said("user", "Hi")]
    found = tokens(command, base, "--system", "No.", "--no-thinking", "--repetition-penalty", 3)
    assert found == reply(model, messages, repetition_penalty=3.0)
    assert tokens(command, base, "--thinking") == reply(model, messages[1:], thinking=True)


def test_generate_samples_when_asked_and_a_seed_repeats_its_text(command, base):
    hot, greedy = ["--temperature", 3], tokens(command, base)
    seeded = tokens(command, base, *hot, "--seed", 1)
    assert seeded == tokens(command, base, *hot, "--seed", 1) != tokens(command, base, *hot, "--seed", 2)
    assert tokens(command, base, *hot) != tokens(command, base, *hot)
    for narrow in (["--top-k", 1], ["--top-p", 0.001], ["--min-p", 1]):
        assert tokens(command, base, *hot, *narrow) == greedy != seeded


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--top-p", 2], "top_p must be from 0 to 1"),
        (["--raw", "--system", "a"], "need the model's chat template"),
        (["--thinking"], "no switch for thinking"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(command, folder, options, message):
    status, _, err = command("generate", folder, *options)
    assert status == 1 and message in err


@pytest.fixture
def adapted(base, tmp_path):
    config = peft.LoraConfig(
        target_modules=["in_proj_qkv", "down_proj"], init_lora_weights=False, lora_alpha=64
    )
    (model := peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)).save_pretrained(
        tmp_path
    )
    return model


def test_an_adapter_of_the_multimodal_class_fits_the_text_model(tmp_path):
    make_model("multimodal").save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(
        target_modules=r".*(language_model.*up_proj|visual.*qkv)", init_lora_weights=False
    )
    theirs = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(tmp_path / "base"), config)
    theirs.save_pretrained(tmp_path / "lora")
    assert error(forward(sd.load(tmp_path / "lora", "cpu"), [5, 6]), forward(theirs, [5, 6])) < 1e-5


def test_generate_ends_with_the_tokenizers_end_of_turn(command, base, monkeypatch):
    first = tokens(command, base)[0]
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(first)
    monkeypatch.setattr(loading, "load_tokenizer", lambda *_, **__: tokenizer)
    assert tokens(command, base) == [first]


def test_a_lora_folder_is_its_base_model_with_the_adapter(command, base, adapted, tmp_path):
    assert tokens(command, tmp_path, "--no-thinking") == reply(adapted, [said("user", "Hi")])
    assert tokens(command, tmp_path) != tokens(command, base)
    model = sd.load(tmp_path, "cpu")
    assert reply(model, [said("user", "Hi")]) == reply(adapted, [said("user", "Hi")])
    assert sd.report(model).to_dict()["calls"][-1]["path"] == "references"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("names", "no layer takes"),
        ("lacking", "it lacks"),
        ("weights", "has no adapter_model"),
        ("base", "./gone"),
        ("rank", "size mismatch"),
        ("alora", "has alora_invocation_tokens"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(command, adapted, tmp_path, fault, message):
    tensors = load_file(weights := tmp_path / "adapter_model.safetensors")
    weights.unlink()
    if fault == "names":
        tensors = {name.replace(".layers.", ".blocks."): each for name, each in tensors.items()}
    elif fault == "lacking":
        tensors.popitem()
    elif fault != "weights":
        changes = {"base": {"base_model_name_or_path": "./gone"}, "rank": {"r": 2}}
        fields = json.loads((config := tmp_path / "adapter_config.json").read_text())
        config.write_text(json.dumps(fields | changes.get(fault, {"alora_invocation_tokens": [1]})))
    if fault != "weights":
        save_file(tensors, weights)
    status, _, err = command("generate", tmp_path)
    assert status == 1 and message in err
