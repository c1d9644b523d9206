"""FP32 weights under BF16 autocast decode from a copy, which no write may leave stale."""

import warnings

import pytest
import torch
from accelerate.state import AcceleratorState

import specialized_decode as sd

from ..models import make_model
from ..tensors import error
from .calls import Changing, batch_of, cache_of, last_call
from .test_called import with_lora
from .test_lora import runner_of
from .test_trainers import assert_ours, prepared

pytestmark = pytest.mark.filterwarnings("error:generate stays stock", "ignore:the step calls")
OUTPUTS = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def autocast(model):
    return torch.autocast(model.device.type, torch.bfloat16)


def distance(model, output, first=0):
    """From the model's own forward as it is now, from that new token on."""
    with torch.no_grad(), autocast(model):
        theirs = model(output.sequences).logits[0, -7:-1]
    return error(torch.cat(output.logits)[first:], theirs[first:])


def check(model):
    output = model.generate(**batch_of(8, device=model.device), **OUTPUTS)
    assert_ours(model)
    bound = 0.25 if runner_of(model).model.spec.experts else 0.05  # rounding may change a router's choice
    assert runner_of(model).cache.dtype == torch.bfloat16 and distance(model, output) < bound
    return output


def flip_head(model):
    """Through `.data`, which no version counts."""
    model.lm_head.weight.data.neg_()


@pytest.mark.parametrize("kind", ["hybrid", "qwen2", "experts"])
@pytest.mark.parametrize("by_wrapper", [True, False], ids=["wrapper", "caller"])
def test_each_call_sees_the_weights_as_they_are(place, kind, by_wrapper, graph_counts):
    """Without gradients the graphs are kept, and so must the copy's addresses be."""
    model = sd.accelerate(make_model(kind, place["device"], torch.float32)).requires_grad_(False)
    model = prepared(model) if by_wrapper else model
    for turn in range(4):
        with torch.autocast(place["device"], torch.bfloat16, enabled=not by_wrapper):
            captures = graph_counts["captures"]
            check(model.train(turn % 2 == 0))
        for name, parameter in model.named_parameters():
            parameter.data.mul_(1 if "mlp.gate." in name else -1 if parameter.dim() == 2 else 1.1)
    assert graph_counts["captures"] == captures > 0
    assert all(parameter.dtype == torch.float32 for parameter in model.parameters())


def test_an_adapter_and_new_parameters_take_no_second_copy(place):
    def addresses():
        check(model)
        return {
            each.data_ptr() for site in runner_of(model).model.linears() for each in site.projection.tensors
        }

    model = sd.accelerate(prepared(make_model("llama", place["device"], torch.float32)))
    first = addresses()
    model.load_state_dict({name: -each for name, each in model.state_dict().items()}, assign=True)
    model.tie_weights()
    assert addresses() == first
    model = with_lora(model)
    assert addresses() == first and not runner_of(model).model.calls


def test_the_autocast_of_a_peft_model_counts_for_calls_through_it(place):
    """accelerate wraps the outer forward, which `generate` never calls."""
    model = prepared(with_lora(sd.accelerate(make_model("hybrid", place["device"], torch.float32))))
    output, runner = check(model), runner_of(model)
    sd.score(model, [1, 2], [[3]], [4, 5])
    assert runner_of(model) is runner
    mask = torch.ones_like(output.sequences)
    with pytest.warns(sd.SlowPathWarning, match="stays stock"):
        options = {"attention_mask": mask, "past_key_values": cache_of(output), "output_hidden_states": True}
        assert distance(model, model.generate(output.sequences, **options, **OUTPUTS)) < 0.05
    with warnings.catch_warnings(action="ignore"):
        inner, inputs = model.get_base_model(), batch_of(8, device=model.device) | OUTPUTS
        ours, theirs = inner.generate(**inputs), type(inner).generate(inner, **inputs)
    assert error(torch.cat(ours.logits), torch.cat(theirs.logits)) < 1e-4


@pytest.mark.parametrize("role", ["streamer", "stopping_criteria", "logits_processor"])
def test_a_write_within_a_call_is_followed(place, role):
    model = sd.accelerate(
        prepared(make_model("llama", place["device"], torch.float32, tie_word_embeddings=False))
    )
    code = Changing(lambda: flip_head(model), 2)
    given = {"streamer": code, "stopping_criteria": [code], "logits_processor": [code.process]}[role]
    output = model.generate(**batch_of(8, device=model.device), **OUTPUTS, **{role: given})
    assert_ours(model)
    assert distance(model, output, 2) < 0.05 < distance(model, output)


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_a_cache_goes_back_and_forth(place, kind):
    model = sd.accelerate(prepared(make_model(kind, place["device"], torch.float32)))
    output = check(model)
    for generate in (type(model).generate.__get__(model), model.generate):
        mask = torch.ones_like(output.sequences)
        output = generate(output.sequences, attention_mask=mask, past_key_values=cache_of(output), **OUTPUTS)
        assert distance(model, output) < 0.05
    assert_ours(model)


def test_without_autocast_no_copy_is_read(place, recwarn):
    model = sd.accelerate(make_model("llama", place["device"], torch.float32))
    with autocast(model):
        check(model)
    inputs = batch_of(8, device=model.device) | OUTPUTS
    with (
        pytest.warns(sd.SlowPathWarning, match="float32") if model.device.type == "cuda" else torch.no_grad()
    ):
        ours = model.generate(**inputs)
    assert error(torch.cat(ours.logits), torch.cat(type(model).generate(model, **inputs).logits)) < 1e-4


def test_a_copy_that_does_not_fit_stays_stock(place, monkeypatch):
    def resize(storage, size):
        if size > 20_000:
            raise torch.OutOfMemoryError
        return real(storage, size)

    real = torch.UntypedStorage.resize_
    model = prepared(make_model("llama", place["device"], torch.float32))
    with (
        monkeypatch.context() as patch,
        pytest.warns(sd.SlowPathWarning, match="no memory for a bfloat16 copy"),
    ):
        patch.setattr(torch.UntypedStorage, "resize_", resize)
        sd.accelerate(model).generate(**batch_of(8, device=model.device), max_new_tokens=2)
    assert last_call(model)["path"] == "stock"
    check(model)


def test_hooks_and_fp16_autocast_stay_stock():
    model, inputs = sd.accelerate(make_model("llama")), batch_of(8) | {"max_new_tokens": 2}
    with torch.autocast("cpu", torch.float16), pytest.warns(sd.SlowPathWarning, match="another dtype"):
        model.generate(**inputs)
    model.model.layers[0].register_forward_hook(lambda *_: None)
    with autocast(model), pytest.warns(sd.SlowPathWarning, match="bfloat16 in the place of float32"):
        model.generate(**inputs)
