"""What a graph freezes shows without a GPU: each guard is broken on purpose, and the answer must then be
wrong.
"""

import pytest
import torch

import specialized_decode as sd
from specialized_decode.cache.manager import CacheManager
from specialized_decode.engine.steps import KeptSteps
from specialized_decode.models.proof.watch import Watch

from ..api.calls import batch_of
from ..api.test_called import with_lora
from ..models import make_model

pytestmark = pytest.mark.filterwarnings("ignore::specialized_decode.SlowPathWarning")


def new_weights(model):
    for parameter in model.parameters():
        parameter.data = -parameter.data


def new_scale(model):
    for module in model.modules():
        if isinstance(getattr(module, "scaling", None), dict):
            module.scaling["default"] *= -3


def differs(model, inputs):
    options = inputs | {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = model.generate(**options), type(model).generate(model, **options)
    return not torch.allclose(torch.stack(ours.logits), torch.stack(theirs.logits), atol=1e-3)


@pytest.mark.parametrize("guarded", [True, False])
@pytest.mark.parametrize(
    ("kind", "change"),
    [("hybrid", new_weights), ("gemma", new_weights), ("llama", new_scale), ("gemma", new_scale)],
)
def test_a_stale_address_and_a_frozen_value_show(kind, change, guarded, monkeypatch, graph_counts):
    model, inputs = make_model(kind), batch_of(6)
    model = sd.accelerate(with_lora(model).get_base_model() if change is new_scale else model)
    assert not differs(model, inputs) and graph_counts["replays"]
    if not guarded:
        monkeypatch.setattr(Watch, "changed", lambda *_, **__: False)
    change(model)
    assert differs(model, inputs) != guarded


@pytest.mark.parametrize("guarded", [True, False])
def test_a_graph_of_pools_that_have_moved_shows(guarded, monkeypatch):
    def grow(sequences, *sizes, **named):
        epoch = sequences.epoch
        real(sequences, *sizes, **named)
        sequences.epoch = sequences.epoch if guarded else epoch

    model, real = sd.accelerate(make_model()), CacheManager._grow
    monkeypatch.setattr(CacheManager, "_grow", grow)
    monkeypatch.setattr(KeptSteps, "_make_way", lambda *_: None)  # larger logits would drop the graph too
    assert not differs(model, batch_of(6)) and not differs(model, batch_of(4, 4))
    assert differs(model, batch_of(7)) != guarded


def test_a_replay_runs_no_python(monkeypatch, graph_counts):
    model, inputs = sd.accelerate(make_model()), batch_of(6) | {"max_new_tokens": 5}
    expected = [model.generate(**inputs) for _ in range(2)][-1]
    monkeypatch.setattr("specialized_decode.models.model.Model.run_layers", None)
    before = graph_counts["replays"]
    assert torch.equal(model.generate(**inputs), expected) and graph_counts["replays"] == before + 5
