"""Steps on packed weights, through the public interface."""

import copy
import json

import pytest
import torch

import specialized_decode as sd
from specialized_decode.planner import making

from ..models import GPU, assert_as_transformers, forward, make_model, random_tokens
from ..tensors import same_bits

pytestmark = pytest.mark.filterwarnings(
    "error:generate stays stock", "error:no weights are packed", "error:.* stays unpacked"
)


def logits_of(model, tokens, **options):
    """Of the decode step after the first new token, with all the tokens that it has seen."""
    ids = torch.tensor([tokens], device=model.device)
    output = model.generate(
        ids, max_new_tokens=2, do_sample=False, output_logits=True, return_dict_in_generate=True, **options
    )
    return output.sequences[0, :-1].tolist(), output.logits[1]


def flip_an_exponent_bit(model):
    """Through `.data`, so that the tensor's version stays as it is. The weight grows by 2 ** 128 or so."""
    model.lm_head.weight.data.view(torch.int16)[7, 11] ^= 0x4000


def test_on_the_cpu_the_option_changes_nothing():
    model, tokens = make_model(), random_tokens(5)
    expected = logits_of(sd.accelerate(model), tokens)[1]
    assert same_bits(logits_of(sd.accelerate(model, pack_weights=True), tokens)[1], expected)
    decoder = sd.Decoder(model, pack_weights=True)
    decoder.refresh_weights()
    assert_as_transformers(model, [5], decoder.step([decoder.open()], [5]))


def test_another_family_says_that_nothing_is_packed():
    with pytest.warns(sd.SlowPathWarning, match="no weights are packed: the model's own step"):
        sd.accelerate(make_model("gpt2"), pack_weights=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["hybrid", "qwen2", "llama", "next"])
def test_generate_reads_the_packed_copy_and_sees_one_flipped_bit(kind, only_packed, launches):
    model, tokens = sd.accelerate(make_model(kind, **GPU), strict=True, pack_weights=True), random_tokens(9)
    seen, before = logits_of(model, tokens)
    assert_as_transformers(sd.restore(copy.deepcopy(model)), seen, before)
    assert (
        launches["packed"]
        and "packed weights take" in str(sd.report(model))
        and "at 1: Packed(" in str(sd.report(model))
    )
    packed, captured = launches["pack"], launches["packed"]
    flip_an_exponent_bit(model)
    assert logits_of(model, tokens)[1][0, 7].abs() > 1e30
    flip_an_exponent_bit(model)
    assert same_bits(logits_of(model, tokens)[1], before) and (launches["pack"], launches["packed"]) == (
        packed + 2,
        captured,
    )
    assert same_bits(logits_of(copy.deepcopy(model), tokens)[1], before) and launches["packed"] > captured


@pytest.mark.gpu
def test_a_decoder_repacks_when_it_is_told_or_torch_has_counted_a_write(only_packed):
    decoder = sd.Decoder(model := make_model(**GPU), pack_weights=True)

    def step():
        logits = decoder.step([slot := decoder.open()], [5])
        decoder.close(slot)
        return logits

    before = step()
    flip_an_exponent_bit(model)
    assert same_bits(step(), before)
    decoder.refresh_weights()
    assert step()[0, 7].abs() > 1e30
    model.load_state_dict(make_model(**GPU, seed=1).state_dict())
    assert_as_transformers(model, [5], step())
    with torch.no_grad():
        model.model.layers[0].mlp.down_proj.weight[:, ::2] = 0
    with pytest.warns(sd.SlowPathWarning, match="layers.0.mlp.down_proj stays unpacked"):
        assert_as_transformers(model, [5], step())
    tactics = {module["name"]: module["tactics"][1] for module in sd.report(decoder).to_dict()["modules"]}
    assert [name for name, tactic in tactics.items() if not tactic.startswith("Packed")] == [
        "model.layers.0.mlp.down_proj"
    ]


@pytest.mark.gpu
def test_scoring_and_large_batches_never_read_a_copy(only_packed, launches):
    model = sd.accelerate(make_model(**GPU), pack_weights=True)
    model.lm_head.weight.data.neg_(), model.model.layers[0].mlp.down_proj.weight.data.neg_()
    expected = forward(model, [3, 4, 5])[-1].float().log_softmax(0)[:9]
    assert (sd.score(model, [3, 4], [[5]], list(range(9)))[0].log().cpu() - expected.cpu()).abs().max() < 0.2
    model.generate(torch.ones(17, 3, dtype=torch.long, device="cuda"), max_new_tokens=3)
    assert not launches["packed"]


@pytest.mark.gpu
def test_a_plan_with_packed_shapes_serves_with_and_without_them(tmp_path, monkeypatch):
    model = make_model("llama", **GPU)
    sd.make_plan(model, (1,), pack_weights=True).save(path := tmp_path / "plan.json")
    saved = json.loads(path.read_text())
    packed = [
        trial
        for choice in saved["choices"]
        for trial in choice["trials"]
        if trial["tactic"]["name"] == "packed"
    ]
    assert saved["version"] == 2 and packed and all(trial["us"] for trial in packed)
    monkeypatch.setattr(making.Planner, "for_own_step", None)
    for pack_weights in (False, True):
        decoder = sd.Decoder(model, path, pack_weights=pack_weights)
        assert_as_transformers(model, [5], decoder.step([decoder.open()], [5]))
