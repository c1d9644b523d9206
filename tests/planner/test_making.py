import dataclasses
import json

import pytest
import torch
from torch import nn

import specialized_decode as sd
from specialized_decode.engine import routing
from specialized_decode.planner import search
from specialized_decode.planner.timing import Stopwatch, Timing

from ..models import GPU, assert_as_transformers, make_model
from ..tensors import random


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((nn.Linear(8, 8).bfloat16(),), sd.PlanError, "not on an NVIDIA GPU"),
        ((nn.ReLU(),), sd.PlanError, "no linear layer"),
        ((nn.ReLU(), [1, 65]), sd.InputError, "from 1 to 64, not 65"),
        ((nn.ReLU(), []), sd.InputError, "empty"),
        (("qwen3.5-4b",), sd.InputError, "torch module"),
    ],
)
def test_what_cannot_be_planned_says_why(arguments, kind, message):
    with pytest.raises(kind, match=message):
        sd.make_plan(*arguments)


def test_a_bad_plan_that_the_user_named_is_an_error(tmp_path, monkeypatch):
    (path := tmp_path / "plan.json").write_text("{")
    monkeypatch.setenv("SPECIALIZED_DECODE_PLAN", str(path))
    for entry in (sd.accelerate, sd.Decoder, sd.route):
        with pytest.raises(sd.PlanError, match="not whole JSON"):
            entry(make_model())


@pytest.mark.gpu
@pytest.mark.alone
def test_a_saved_plan_serves_every_entry_point_without_measuring(tmp_path, monkeypatch):
    model, path = make_model(**GPU), tmp_path / "plan.json"
    plan = sd.make_plan(model, tokens=(1, 3))
    plan.save(path)
    assert plan.confirmed and plan.tokens == (1, 3) and sd.Plan.load(path) == plan
    assert all(choice["trials"][0]["tactic"] == {"name": "stock"} for choice in plan.to_dict()["choices"])

    monkeypatch.setattr(search, "Subject", None)
    assert sd.make_plan(model, tokens=(1, 3)) == plan  # from the store
    monkeypatch.setenv("SPECIALIZED_DECODE_CACHE", str(tmp_path / "empty"))
    decoder = sd.Decoder(model, path)
    assert_as_transformers(model, [5], decoder.step([decoder.open(), decoder.open()], [5, 6])[0])
    assert set(sd.report(decoder).to_dict()["modules"][0]["tactics"]) == {3}
    assert sd.route(model.lm_head, (8,), plan) and set(routing.route_of(model.lm_head).tactics) == {1, 3}
    assert "the plan has no" in sd.route(nn.Linear(8, 8, **GPU), plan=plan).reason
    sd.accelerate(model, plan).generate(torch.ones(4, 2, dtype=torch.long, device="cuda"), max_new_tokens=3)
    assert sd.report(model).to_dict()["calls"][0]["path"] == "stock step"
    with pytest.raises(sd.PlanError, match="another model"):
        sd.accelerate(make_model("llama", **GPU), plan)


@pytest.mark.gpu
@pytest.mark.alone
def test_a_plan_from_elsewhere_is_measured_again():
    model = make_model(**GPU)
    data = sd.make_plan(model, tokens=(1,)).to_dict()
    for choice in data["choices"]:
        choice["tactic"] = {"name": "skinny", "rows": 7, "warps": 1, "stages": 1}
    plan = sd.Plan._from_bytes(json.dumps(data).encode())
    with pytest.raises(sd.PlanError, match="no such variant"):
        sd.Decoder(model, plan)
    plan._environment = dataclasses.replace(plan._environment, gpu="another")
    with pytest.raises(sd.PlanError, match="gpu was another"):
        sd.accelerate(model, plan, strict=True)
    with pytest.warns(sd.SlowPathWarning, match="planned again"):
        decoder = sd.Decoder(model, plan)
    assert_as_transformers(model, [5], decoder.step([decoder.open()], [5]))


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("trouble", ["noisy", "no memory"])
def test_planning_on_a_crowded_gpu_warns_works_and_keeps_nothing(empty_cache, monkeypatch, trouble):
    def crowded(*_):
        if trouble == "no memory":
            raise torch.OutOfMemoryError
        return Timing(100, 60)

    monkeypatch.setattr(Stopwatch, "_time_once", crowded)
    model = make_model(**GPU)
    decoder = sd.Decoder(model)
    with pytest.warns(sd.SlowPathWarning, match=trouble):
        assert_as_transformers(model, [5], decoder.step([decoder.open()], [5]))
    assert not (empty_cache / "plans").exists()


@pytest.mark.gpu
@pytest.mark.alone
def test_a_hosts_own_step_confirms_the_plan():
    model, x = (
        nn.Sequential(nn.Linear(512, 1024, **GPU), nn.Dropout(), nn.Linear(1024, 512, **GPU)),
        random(2, 512, device="cuda"),
    )
    assert not sd.make_plan(model, (2,)).confirmed
    generator = torch.cuda.get_rng_state()
    assert sd.make_plan(model, (2,), step=lambda tokens: model(x[:tokens])).confirmed
    assert torch.equal(generator, torch.cuda.get_rng_state())
    with pytest.raises(sd.PlanError, match="cannot be captured"):
        sd.make_plan(model, (2,), step=lambda tokens: model(x[:tokens]).sum().item())
    assert not any(map(routing.route_of, model))
