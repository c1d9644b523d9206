"""torch may convert or load a weight by swapping it, and refuses one with a weak reference or a view."""

import pytest
import torch
from torchao import quantization

import specialized_decode as sd
from specialized_decode.speculative import lm_head

from ..drafters import draft_option
from ..models import WHOLE_PANELS, assert_as_transformers, make_model
from ..tensors import error
from .calls import Pair, batch_of, last_call
from .test_called import with_lora
from .test_changed_models import assert_generates_alike
from .test_rollouts import ALWAYS, runner_of

pytestmark = pytest.mark.filterwarnings("error:generate stays stock", "ignore:the step calls")


@pytest.fixture
def _swapping(monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)


def move_away_and_back(model):
    device = model.device
    model.cpu().to(device)


def test_a_torchao_model_that_has_run_can_be_moved(place):
    """Its weights are swapped whatever the setting."""
    config = quantization.Int8WeightOnlyConfig()
    pair = Pair(place, change=lambda model: quantization.quantize_(model, config) or model)
    for _ in range(2):
        pair.check(**batch_of(6, 3, device=pair.device), max_new_tokens=5)
        move_away_and_back(pair.ours)


@pytest.mark.usefixtures("_swapping")
@pytest.mark.parametrize("kind", ["llama", "hybrid", "experts", "gemma", "lora"])
def test_swapped_weights_are_followed(place, kind):
    pair = Pair(place, change=with_lora) if kind == "lora" else Pair(place, kind)
    inputs = batch_of(6, 3, device=pair.device)
    before = assert_generates_alike(pair, **inputs)
    state = {name: each.roll(1, 0) for name, each in pair.stock.state_dict().items()}
    for assign, model in [(True, pair.ours), (False, pair.stock)]:
        model.load_state_dict(state, assign=assign)
    assert error(assert_generates_alike(pair, **inputs), before) > 0.5
    move_away_and_back(pair.ours)
    pair.check(**inputs, max_new_tokens=5)


@pytest.mark.usefixtures("_swapping")
def test_a_decoder_follows_swapped_weights(place):
    decoder = sd.Decoder(model := make_model(**place))
    decoder.step([decoder.open()], [5])
    model.load_state_dict(make_model(**place, seed=1).state_dict(), assign=True)
    assert_as_transformers(model, [5], decoder.step([decoder.open()], [5]))


@pytest.mark.usefixtures("_swapping")
def test_the_drafts_lm_head_is_rounded_again_only_for_other_memory(place, tmp_path, monkeypatch):
    def generate():
        model.generate(**batch_of(6, device=model.device), max_new_tokens=8, **ALWAYS)
        assert last_call(model)["drafted"]

    rounded, in_int4 = [], lm_head.in_int4
    monkeypatch.setattr(lm_head, "can_shrink", lambda weight: True)
    monkeypatch.setattr(lm_head, "in_int4", lambda weight: rounded.append(None) or in_int4(weight))
    model = make_model(**place, **WHOLE_PANELS)
    sd.accelerate(model, draft=draft_option(model, "mtp", tmp_path, **WHOLE_PANELS))
    generate()
    first = runner_of(model).model
    model.model.norm.weight.data = model.model.norm.weight.data.clone()
    generate()
    assert len(rounded) == 1 and runner_of(model).model is not first
    model.load_state_dict(make_model(**place, **WHOLE_PANELS, seed=1).state_dict(), assign=True)
    generate()
    assert len(rounded) == 2
