import dataclasses

import pytest
import torch

import specialized_decode as sd
from specialized_decode import jit
from specialized_decode.models.binding import bind
from specialized_decode.plan import Choice
from specialized_decode.planner import making, shipped
from specialized_decode.planner.store import check_covers, environment_of
from specialized_decode.tactics import Skinny
from specialized_decode.tools.loading import load_config, random_model
from specialized_decode.tools.presets import PRESETS

from ..gpus import H100
from ..models import GPU, assert_as_transformers, make_model

TOKENS = {"nvidia-h100-80gb-hbm3": (1, 2, 4, 8), "nvidia-h200": making.DEFAULT_TOKENS}
WHOLE = {"qwen3.5-4b": making.DEFAULT_TOKENS}  # on every card
UNPLANNED = {("nvidia-h100-80gb-hbm3", "qwen3.5-35b-a3b")}


@pytest.mark.parametrize("preset", PRESETS)
def test_each_card_has_a_plan_that_runs_the_preset(preset, monkeypatch):
    monkeypatch.setattr("specialized_decode.ops.eligibility.check_device", lambda device: None)
    config = load_config(preset)
    config.num_hidden_layers = 4
    shapes = {site.projection.shape for site in bind(random_model(config, torch.device("meta"))).linears()}
    cards = [folder for folder in shipped.FOLDER.iterdir() if (folder.name, preset) not in UNPLANNED]
    for folder in cards:
        plan = sd.Plan.load(folder / f"{preset}.json")
        gpu = dataclasses.replace(H100, name=plan._environment.gpu)
        assert shipped.folder_for(gpu) == folder and plan.confirmed
        assert plan.tokens == WHOLE.get(preset, TOKENS[folder.name])
        for tokens in plan.tokens:
            check_covers(plan, shapes, tokens, gpu)
    assert cards


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize(("tactic", "is_taken"), [(Skinny(24, 2, 3), True), (Skinny(7, 2, 3), False)])
def test_a_shipped_plan_spares_the_measuring_unless_it_fails_its_check(
    empty_cache, tmp_path, monkeypatch, tactic, is_taken
):
    model = make_model(**GPU)
    monkeypatch.setattr(shipped, "FOLDER", tmp_path)
    (folder := shipped.folder_for(jit.gpu_of(model.device))).mkdir()
    elsewhere = dataclasses.replace(environment_of(model.device), torch="2.0")
    sd.Plan(elsewhere, [Choice(site.projection.shape, 1, tactic, ()) for site in bind(model).linears()]).save(
        folder / "a.json"
    )
    (folder / "._a.json").write_bytes(b"\0\5")
    searches, search = [], making.search
    monkeypatch.setattr(
        making, "search", lambda *args, **named: searches.append(args) or search(*args, **named)
    )
    decoder = sd.Decoder(model)
    assert_as_transformers(model, [5], decoder.step([decoder.open()], [5]))
    assert (
        (sd.report(decoder).to_dict()["modules"][0]["tactics"][1] == str(tactic))
        == is_taken
        == (not searches)
    )
