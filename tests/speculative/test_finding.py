"""Where a drafter comes from, and what is said when it cannot be had."""

import copy
import gc
import json
import pickle
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import specialized_decode as sd

from ..api.calls import batch_of, last_call
from ..drafters import Block, Head
from ..models import make_model, word_tokenizer

ALWAYS = {"num_assistant_tokens": 2, "num_assistant_tokens_schedule": "constant"}


@pytest.fixture
def checkpoint(tmp_path):
    make_model().save_pretrained(folder := tmp_path / "model")
    tensors = load_file(folder / "model.safetensors") | Head().tensors()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def call_of(model, **options):
    model.generate(**batch_of(5), max_new_tokens=9, **options)
    return last_call(model)


def rewrite(path, change):
    change(tensors := load_file(path))
    save_file(tensors, path, {"format": "pt"})


def test_the_head_is_found_by_default_and_can_be_turned_off(checkpoint):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    for model in (sd.load(checkpoint, "cpu"), sd.accelerate(loaded)):
        assert "the MTP head drafts" in str(sd.report(model)) and call_of(model, **ALWAYS)["rounds"]
        assert (
            call_of(model, use_mtp=True, **ALWAYS)["rounds"]
            and call_of(model, use_mtp=False)["rounds"] is None
        )
    loaded.generation_config.update(**ALWAYS)
    with sd.Scheduler(loaded) as scheduler:
        assert scheduler.submit([1, 2], sd.SamplingParams(9)).result().rounds
    with sd.Scheduler(sd.accelerate(loaded, draft=None)) as scheduler:
        assert not scheduler.submit([1, 2], sd.SamplingParams(9)).result().rounds
    assert call_of(loaded, **ALWAYS)["rounds"] is None


def test_a_hub_models_head_is_taken_from_the_cache_alone(checkpoint, tmp_path, monkeypatch):
    snapshots = tmp_path / "hub" / "models--some--model" / "snapshots"
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    model.config.name_or_path, model.config._commit_hash = "some/model", "a" * 40
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("it went to the network"))
    assert "was not found on disk" in call_of(sd.accelerate(model))["reason"]
    snapshots.mkdir(parents=True)
    checkpoint.rename(snapshots / ("a" * 40))
    assert call_of(sd.accelerate(model), **ALWAYS)["rounds"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda own: own.pop("mtp.fc.weight"), "the checkpoint lacks mtp.fc.weight"),
        (
            lambda own: own.update({"mtp.norm.weight": torch.ones(3)}),
            r"mtp.norm.weight must be floats of size \[120",
        ),
        (lambda own: own["mtp.fc.weight"].fill_(torch.inf), "mtp.fc.weight holds a NaN or an infinity"),
    ],
)
def test_a_damaged_head_leaves_plain_steps_unless_it_was_asked_for(checkpoint, change, cause):
    rewrite(checkpoint / "model.safetensors", change)
    with pytest.warns(sd.SlowPathWarning, match=f"nothing is drafted: {cause}"):
        model = sd.load(checkpoint, "cpu")
    assert call_of(model)["path"] == "references" and "nothing is drafted" in last_call(model)["reason"]
    with pytest.raises(sd.InputError, match=cause):
        call_of(model, use_mtp=True)
    with pytest.raises(sd.InputError, match=cause):
        sd.accelerate(model, draft="mtp")
    assert call_of(model)["path"] == "references"


@pytest.mark.filterwarnings("error:nothing is drafted")
def test_a_checkpoint_without_a_head_or_with_more_says_so(checkpoint):
    rewrite(
        checkpoint / "model.safetensors", lambda own: own.update({"mtp.layers.1.x.weight": torch.ones(1)})
    )
    assert "mtp.layers.1.x.weight has no place" in call_of(sd.load(checkpoint, "cpu"))["reason"]
    make_model().save_pretrained(checkpoint)
    assert "the checkpoint has no MTP head" in call_of(sd.load(checkpoint, "cpu"))["reason"]
    with pytest.raises(sd.InputError, match="the checkpoint has no MTP head"):
        sd.load(checkpoint, "cpu", draft="mtp")
    with pytest.raises(sd.UnsupportedError, match="LlamaForCausalLM has no MTP head"):
        sd.accelerate(make_model("llama"), draft="mtp")
    for draft in (True, "", "none", "MTP"):
        with pytest.raises(sd.InputError, match='draft must be "auto"'):
            sd.accelerate(make_model(), draft=draft)
    with pytest.raises(sd.InputError, match=r"use_mtp is on, .*accelerated without a drafter"):
        call_of(sd.accelerate(make_model(), draft=None), use_mtp=True)


def test_hidden_files_are_passed_over_and_a_subfolder_is_not_searched(checkpoint):
    (checkpoint / "._mtp.safetensors").write_bytes(b"\0\5\26\7")
    assert call_of(sd.load(checkpoint, "cpu", draft="mtp"), **ALWAYS)["rounds"]
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.parent, subfolder=checkpoint.name)
    assert "was not found on disk" in call_of(sd.accelerate(model))["reason"]


@pytest.mark.gpu
def test_a_head_that_does_not_fit_leaves_plain_steps(checkpoint, monkeypatch):
    monkeypatch.setattr("specialized_decode.jit.allocatable_bytes", lambda device: 2**30)
    with pytest.warns(sd.SlowPathWarning, match="do not fit in the GPU's memory"):
        model = sd.load(checkpoint, dtype=torch.bfloat16)
    model.generate(**batch_of(5, device="cuda"), max_new_tokens=4)
    assert last_call(model)["path"] == "planned" and last_call(model)["rounds"] is None


@pytest.mark.filterwarnings("ignore::specialized_decode.SlowPathWarning")
def test_drafts_pause_while_the_model_has_a_hook(checkpoint):
    model = sd.load(checkpoint, "cpu")
    with model.model.layers[0].register_forward_hook(lambda *_: None):
        assert "nothing is drafted: the model has hooks" in call_of(model)["reason"]
    assert call_of(model, **ALWAYS)["rounds"]


def test_a_pipelines_filled_in_settings_do_not_fix_the_depth(checkpoint):
    model = sd.load(checkpoint, "cpu")
    transformers.pipeline("text-generation", model=model, tokenizer=word_tokenizer(), device="cpu")(
        "w3.", max_new_tokens=40
    )
    assert "drafting paused" in last_call(model)["reason"]
    assert call_of(model, num_assistant_tokens=20, num_assistant_tokens_schedule="constant")["rounds"] == 8


def test_copies_draft_for_themselves_and_restore_frees_the_head(checkpoint):
    model = sd.load(checkpoint, "cpu")
    assert all(
        call_of(each, **ALWAYS)["rounds"]
        for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    )
    weight = weakref.ref(model.generate.runners.own.drafter._fc.projection.weights[0])
    sd.restore(model), gc.collect()
    assert weight() is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_size": 64}, "it is for another model: its hidden_size is 64, and the model's 120"),
        ({"vocab_size": 500}, "its vocab_size is 500"),
        ({"num_target_layers": 32}, "its num_target_layers is 32"),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 7]}}, "its target_layer_ids must be"),
        (
            {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [0]}},
            "fc.weight must be floats of size",
        ),
        ({"dflash_config": {"mask_token_id": 499}}, "its mask_token_id, 499, is not in"),
        ({"dflash_config": {}}, "it is no DFlash drafter"),
        ({"block_size": 1}, "its block_size must be an integer of 2 or more"),
        ({"hidden_act": "gelu"}, "its hidden_act is 'gelu'"),
        ({"num_key_value_heads": 0}, "its num_key_value_heads must be an integer of 1 or more"),
        ({"layer_types": ["linear_attention"] * 2}, "its layer_types has 'linear_attention'"),
        ({"rope_parameters": {"rope_type": "new", "rope_theta": 1e4}}, "its rope type is new"),
    ],
    ids=str,
)
def test_a_dflash_drafter_that_does_not_fit_is_refused_by_name(tmp_path, change, cause):
    path = Block(model := make_model()).save(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(sd.Error, match=f"cannot draft with {tmp_path}: .*{cause}"):
        sd.accelerate(model, draft=tmp_path)
    assert "not accelerated" in str(sd.report(model))


def test_a_dflash_drafter_whose_files_are_missing_or_cut_short(tmp_path):
    path = Block(model := make_model()).save(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(sd.InputError, match=r"model\.safetensors is not a whole safetensors file"):
        sd.accelerate(model, draft=tmp_path)
    path.unlink()
    with pytest.raises(sd.InputError, match=r"it has no model\.safetensors"):
        sd.accelerate(model, draft=str(tmp_path))
    with pytest.raises(sd.InputError, match="there is no file or folder"):
        sd.accelerate(model, draft=tmp_path / "nowhere")


@pytest.mark.gpu
def test_a_saved_plan_has_the_drafters_tactics_and_rounds(checkpoint, tmp_path, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16).cuda()
    sd.make_plan(model, (1, 2, 4, 8)).save(path := tmp_path / "plan.json")
    assert sd.Plan.load(path).to_dict()["rounds"]
    monkeypatch.setattr("specialized_decode.planner.step_planning.Planner", None)  # nothing is measured again
    sd.accelerate(model, plan=path, strict=True)
    for options in ({}, ALWAYS):
        model.generate(**batch_of(5, device="cuda"), max_new_tokens=9, **options)
    assert last_call(model)["drafted"]
