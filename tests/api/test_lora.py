"""peft's LoRA as a term of our projections, against peft's own forward."""

import copy

import peft
import pytest
import torch

import specialized_decode as sd

from ..models import assert_as_transformers, make_model, random_tokens
from ..tensors import error
from .calls import Changing, Pair, batch_of, last_call
from .test_called import check, reasons_of, with_lora

pytestmark = pytest.mark.filterwarnings("error:generate stays stock", "ignore:the step calls")


def runner_of(model):
    return vars(getattr(model, "get_base_model", lambda: model)())["generate"].runners.own


def terms_of(model):
    """Of a step that calls no module."""
    bound = runner_of(model).model
    assert not bound.calls
    return [term for site in bound.linears() for term in site.projection.low_rank if term]


def layers_of(model):
    return [each for each in model.modules() if isinstance(each, peft.tuners.lora.LoraLayer)]


def assert_same_logits(model, device, path="planned"):
    """Prefill's and the steps', against the model's own forward: as close to FP32, within 1.5 times."""
    inputs = batch_of(*[9] * 16, device=device)  # one row's error is too much a matter of luck
    ours = model.generate(**inputs, max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
    assert last_call(model)["path"] == (path if device == "cuda" else "references")
    with torch.no_grad():
        theirs, exact = (
            each(ours.sequences).logits[:, 8:-1] for each in (model, copy.deepcopy(model).float())
        )
    assert error(torch.stack(ours.logits, 1), exact) < max(1.5 * error(theirs, exact), 1e-4)
    return exact


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("hybrid", {}),
        ("qwen3", {"use_rslora": True, "lora_dropout": 0.3}),
        ("llama", {"rank_pattern": {"k_proj": 128, "up_proj": 7}, "alpha_pattern": {"q_proj": 3}}),
        ("qwen2", {"targets": ["v_proj", "up_proj"]}),
        ("experts", {"targets": ["in_proj_z", "out_proj", "q_proj"]}),
    ],
)
def test_a_and_b_are_read_where_they_lie(place, kind, options, launches):
    pair = Pair(place, kind, lambda model: with_lora(model, **options))
    check(pair, 7, 2)
    held = {id(each) for name, each in pair.ours.named_parameters() if "lora_" in name}
    assert {id(each) for term in terms_of(pair.ours) for each in term[:2]} == held
    assert bool(launches["shrink"]) == (pair.device == "cuda")


def test_an_optimizer_step_is_seen_without_a_new_binding(place):
    """The terms stay smaller than the weights. Beyond that, their rounding to BF16 is most of the error."""
    model = sd.accelerate(with_lora(make_model("llama", **place)))
    optimizer, found = torch.optim.SGD(model.parameters(), lr=1), []
    for _ in range(4):
        torch.manual_seed(1)
        found.append((assert_same_logits(model.eval(), place["device"]), runner_of(model).tactics))
        for parameter in filter(lambda each: each.requires_grad, model.train().parameters()):
            parameter.grad = 0.01 * torch.randn_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
    assert error(found[-1][0], found[-2][0]) > 0.1 and found[-1][1] is found[0][1]


def test_adapters_that_are_disabled_switched_merged_and_deleted(place):
    def check_terms(count):
        assert_same_logits(model, place["device"])
        assert len(terms_of(model)) == count

    model = sd.accelerate(with_lora(make_model("llama", **place, num_hidden_layers=2)))
    check_terms(14)
    with model.disable_adapter():
        check_terms(0)
    check_terms(14)
    with_lora(model, ["q_proj"], "other").set_adapter("other")
    check_terms(2)
    model.merge_adapter()
    check_terms(0)
    model.unmerge_adapter()
    check_terms(2)
    for layer in layers_of(model):
        layer.scale_layer(-4)
    check_terms(2)
    model.delete_adapter("other")
    check_terms(14)


def test_a_streamer_may_disable_the_adapter_within_a_call(place):
    pair, inputs = (
        Pair(place, "qwen3", with_lora),
        batch_of(6, device=place["device"]) | {"max_new_tokens": 9},
    )
    ours, theirs = (Changing(each.base_model.disable_adapter_layers, 3) for each in (pair.ours, pair.stock))
    pair.replay(pair.ours.generate(**inputs, streamer=ours), **inputs, streamer=theirs)
    assert not terms_of(pair.ours)


def both_active(model):
    with_lora(model, ["q_proj"], "other").base_model.set_adapter(["default", "other"])


def hooked(model):
    for layer in layers_of(model):
        layer.lora_B["default"].register_forward_hook(lambda module, args, out: -3 * out)


def merged_and_disabled(model):
    model.merge_adapter()
    model.base_model.disable_adapter_layers()


@pytest.mark.filterwarnings("ignore:the decode step runs")
@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ({"use_dora": True}, None, "DoraLinearVariant, not plain LoRA"),
        ({"lora_bias": True}, None, "lora_B has a bias"),
        ({"rank_pattern": {"q_proj": 129}}, None, "rank 129"),
        ({}, both_active, "several active adapters"),
        ({}, hooked, "forward hook"),
        ({}, merged_and_disabled, "merged and disabled"),
        ({"targets": ["lm_head"]}, None, "LM head"),
    ],
)
def test_other_adapters_are_called(place, options, change, reason):
    model = make_model("qwen2", **place, tie_word_embeddings=False)
    model = sd.accelerate(with_lora(model, **{"targets": ["q_proj"]} | options))
    if change:
        assert_same_logits(model, place["device"])
        change(model)
        sd.accelerate(model)
    assert reason in str(reasons_of(model))
    assert_same_logits(model, place["device"], "uncaptured" if change is hooked else "planned")


def test_dropout_is_called_only_while_it_drops():
    model = sd.accelerate(with_lora(make_model("llama"), ["q_proj"], lora_dropout=0.5))
    model.train().generate(**batch_of(4), max_new_tokens=2)
    assert "with dropout; call eval()" in str(reasons_of(model))
    assert_same_logits(model.eval(), "cpu")
    assert terms_of(model)


def test_a_patch_of_peft_and_a_forward_that_reads_more_are_called(monkeypatch):
    model, kind = sd.accelerate(with_lora(make_model("llama"), ["q_proj"])), peft.tuners.lora.Linear
    with monkeypatch.context() as patch, pytest.warns(sd.SlowPathWarning, match="runs uncaptured"):
        patch.setattr(kind, "_cast_input_dtype", lambda self, x, dtype: -x)
        assert_same_logits(model, "cpu")
    monkeypatch.setattr(sd.models.lora, "_NAMES", sd.models.lora._NAMES - {"scaling"})
    assert_same_logits(model, "cpu")
    assert "scaling, which we do not know" in str(reasons_of(model))


def test_scores_and_a_decoders_drafts(place):
    model, tokens = with_lora(make_model("hybrid", **place)), random_tokens(12)
    decoder = sd.Decoder(model)
    decoder.prefill([slot := decoder.open()], [tokens[:8]])
    assert not decoder._runner.model.calls
    assert_as_transformers(model, tokens, decoder.verify([slot], [tokens[8:]])[:, -1])
    with torch.no_grad():
        expected = model(torch.tensor([tokens], device=place["device"])).logits[:, -1, :9].float().softmax(1)
    found = sd.score(model, tokens[:7], [tokens[7:]], [*range(9)], apply_softmax=True)
    assert error(found, expected) < (0.1 if place["device"] == "cuda" else 1e-4)
