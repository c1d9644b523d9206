import pytest
import torch
from safetensors.torch import load_file

from specialized_decode.cache.manager import CacheManager
from specialized_decode.cli.dump import compare_and_save
from specialized_decode.models import model as layer_loop
from specialized_decode.models import parts
from specialized_decode.tools.comparing import _check
from specialized_decode.tools.inspecting import Inspection
from specialized_decode.tools.loading import random_model

from ..models import WHOLE_PANELS, make_model
from ..tensors import NAN, error


@pytest.mark.parametrize(("context", "width"), [(1, 1), (70, 1), (62, 4)])
@pytest.mark.parametrize(("kind", "in_layers"), [("hybrid", 3 * 7), ("experts", 3 * 6), ("next", 2 * 6 + 7)])
def test_a_sound_step_passes_every_check(place, tmp_path, context, width, kind, in_layers):
    result = compare_and_save(Inspection(make_model(kind, **place), None, 3, context, width=width), tmp_path)
    assert result["fault"] is None and result["passed"] == in_layers + 3 and not list(tmp_path.iterdir())


def test_a_step_with_quantized_weights_beside_plain_ones_passes_every_check(place, tmp_path):
    config = make_model(**WHOLE_PANELS).config
    model = random_model(config, torch.device(place["device"]), weight_format="fp8").to(place["dtype"])
    result = compare_and_save(Inspection(model, None, 3, 70), tmp_path)
    assert result["fault"] is None and result["passed"] == 3 * 7 + 3


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda out: out[1, 7].fill_(NAN), "1 of its 360 values are not finite"),
        (lambda out: out[2].mul_(1.05), "from the reference"),
    ],
)
def test_a_planted_fault_is_found_at_its_stage_and_its_tensors_are_saved(
    place, tmp_path, monkeypatch, spoil, fault
):
    model, project = make_model(**place), parts.project
    inspection = Inspection(model, None, 3, 9)

    def faulty(x, projection, *args, **options):
        outputs = project(x, projection, *args, **options)
        if projection.weights[0] is model.model.layers[1].mlp.down_proj.weight:
            spoil(outputs[0])
        return outputs

    monkeypatch.setattr(parts, "project", faulty)
    result = compare_and_save(inspection, tmp_path)
    assert result["stage"] == "model.layers.1.mlp.down_proj" and fault in result["fault"]
    saved = load_file(result["tensors"])
    again = (
        saved["input_0"].float() @ model.model.layers[1].mlp.down_proj.weight.float().cpu().T
        + saved["input_1"]
    )
    assert error(saved["expected"], again) < 1e-5 and not error(saved["output"], again) < 5e-3


def test_a_state_that_is_written_wrongly_is_found_though_the_output_is_right(place, tmp_path, monkeypatch):
    inspection, mix = Inspection(make_model(**place), None, 1, 9), layer_loop.mix

    def faulty(inputs, weights, state, batch):
        out = mix(inputs, weights, state, batch)
        state[0].mul_(0.9)
        return out

    monkeypatch.setattr(layer_loop, "mix", faulty)
    assert (
        compare_and_save(inspection, tmp_path)["stage"] == "model.layers.0.linear_attn, its recurrent state"
    )


def test_drafts_that_are_accepted_wrongly_are_found(place, tmp_path, monkeypatch):
    inspection, accept = Inspection(make_model(**place), None, 1, 9, width=4), CacheManager.accept
    monkeypatch.setattr(
        CacheManager,
        "accept",
        lambda self, pending, taken: accept(self, pending, [taken[0]._replace(tokens=3)]),
    )
    assert (
        compare_and_save(inspection, tmp_path)["stage"] == "model.layers.0.linear_attn, its recurrent state"
    )


def test_one_wrong_value_in_a_wide_row_is_found():
    output = (expected := torch.randn(2, 50000)).clone()
    output[1, 9] += expected[1].abs().max() / 10
    assert _check("head", output, expected).fault == "1 of its values are far from the reference"
