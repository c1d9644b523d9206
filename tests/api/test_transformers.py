import copy
import gc
import inspect
import warnings

import pytest
import torch
from torch import nn
from transformers import GenerationConfig, MambaConfig, MambaForCausalLM

import specialized_decode as sd
from specialized_decode.scheduler import backend

from ..models import CONFIGS, GPU, VOCABULARY, forward, make_model
from .calls import Collector, batch_of, last_call


@pytest.mark.parametrize("kind", [*CONFIGS, "multimodal", "multimodal experts"])
def test_greedy_output_is_transformers_own(kind):
    model, inputs = make_model(kind), batch_of(9, 9)
    expected = model.generate(**inputs, max_new_tokens=12)
    assert sd.accelerate(model) is model
    assert torch.equal(model.generate(**inputs, max_new_tokens=12), expected)
    assert last_call(model).items() >= {"path": "references", "batch": 2, "rows": 2, "new_tokens": 12}.items()


@pytest.mark.parametrize("lengths", [[1], [5, 1], [3, 70, 8]], ids=str)
def test_left_padding_is_as_no_padding(place, lengths, monkeypatch):
    monkeypatch.setattr(backend, "STRETCH", 7)
    model, inputs = make_model(**place), batch_of(*lengths, device=place["device"])
    inputs = {name: nn.functional.pad(tensor, (2, 0)) for name, tensor in inputs.items()}
    output = sd.accelerate(model).generate(**inputs, max_new_tokens=20)
    assert last_call(model)["path"] == ("planned" if output.is_cuda else "references")
    assert output.shape == (len(lengths), max(lengths) + 22) and torch.equal(
        output[:, :-20], inputs["input_ids"]
    )
    for row, length in zip(output.tolist(), lengths, strict=True):
        logits = forward(model, row[-20 - length :])[-21:-1]
        assert (logits.max(1).values - logits[range(20), row[-20:]]).max() <= (
            0.15 if output.is_cuda else 1e-4
        )


def test_stop_tokens_and_the_streamer_behave_as_in_transformers():
    model, inputs = make_model(), batch_of(6, 6, 6)
    free = model.generate(**inputs, max_new_tokens=12)[:, 6:]
    for stops in ([free[0, 3]], [free[0, 3], free[1, 6], free[2, 1]], list(free[:, 0])):
        options, theirs, ours = (
            {"max_new_tokens": 12, "eos_token_id": [*map(int, stops)], "pad_token_id": 7},
            Collector(),
            Collector(),
        )
        expected = sd.restore(model).generate(**inputs, **options, streamer=theirs)
        assert torch.equal(sd.accelerate(model).generate(**inputs, **options, streamer=ours), expected)
        assert ours.seen == theirs.seen and last_call(model)["path"] == "references"


@pytest.mark.gpu
def test_stopping_early_on_the_gpu_cuts_the_same_tokens_short():
    model, inputs = sd.accelerate(make_model(**GPU), strict=True), batch_of(6, device="cuda")
    free = model.generate(**inputs, max_new_tokens=30)[0].tolist()
    for stop in {free[6], free[7], free[20]}:
        assert (
            model.generate(**inputs, max_new_tokens=30, eos_token_id=stop)[0].tolist()
            == free[: free.index(stop, 6) + 1]
        )


@pytest.mark.parametrize(
    "options",
    [
        {"max_length": 9},
        {"max_new_tokens": 1},
        {"max_new_tokens": 3, "eos_token_id": -1, "pad_token_id": 0},
        {"max_new_tokens": 3, "eos_token_id": -1, "pad_token_id": 0, "min_new_tokens": 2},
        {"generation_config": GenerationConfig(max_new_tokens=3)},
        {"max_new_tokens": 3, "use_cache": False},
    ],
)
def test_other_spellings_of_a_greedy_call(options):
    model, ids = make_model(), batch_of(5)["input_ids"]
    expected = model.generate(ids, **options)
    assert (
        torch.equal(sd.accelerate(model).generate(ids, **options), expected)
        and last_call(model)["path"] == "references"
    )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"cache_implementation": "static", "disable_compile": True}, "cache_implementation"),
        ({"return_dict_in_generate": True, "output_hidden_states": True}, "output_hidden_states"),
        ({"is_causal": False}, "is_causal"),
        ({"position_ids": torch.arange(3, 8)[None]}, "position_ids"),
        ({"attention_mask": torch.tensor([[1, 1, 1, 1, 0]])}, "ends in padding"),
    ],
)
def test_any_other_call_is_stock_and_says_why_once(options, reason):
    model, inputs = make_model("llama"), batch_of(5) | options | {"max_new_tokens": 6}

    def generate():
        torch.manual_seed(1)
        output = model.generate(**inputs)
        return getattr(output, "sequences", output)

    expected = generate()
    sd.accelerate(model)
    with pytest.warns(sd.SlowPathWarning, match=reason) as caught:
        assert torch.equal(generate(), expected) and torch.equal(generate(), expected)
    assert sum(each.category is sd.SlowPathWarning for each in caught) == 1
    assert last_call(model)["path"] == "stock" and reason in str(sd.report(model))


def test_a_hook_on_a_mixer_keeps_the_model_stock_for_as_long_as_it_is_there(place):
    model, inputs, seen = sd.accelerate(make_model(**place)), batch_of(4, device=place["device"]), []
    model(**inputs, output_hidden_states=True)  # leaves transformers' idle hooks
    model.generate(**inputs, max_new_tokens=3)
    assert last_call(model)["path"] != "stock"
    hook = model.model.layers[0].linear_attn.register_forward_hook(
        lambda module, args, out: seen.append(out.sum().item())
    )
    with pytest.warns(sd.SlowPathWarning, match="layers.0.linear_attn: it has a forward hook"):
        model.generate(**inputs, max_new_tokens=3)
    assert len(seen) == 3 and "layers.0.linear_attn stays stock: it has a forward hook" in str(
        sd.report(model)
    )
    hook.remove()
    model.generate(**inputs, max_new_tokens=3)
    assert last_call(model)["path"] != "stock"


def test_a_config_or_a_class_that_is_changed_later_is_followed(monkeypatch):
    model, stock, inputs = (
        sd.accelerate(make_model("llama")),
        make_model("llama"),
        batch_of(6) | {"max_new_tokens": 8},
    )
    model.config.num_hidden_layers = stock.config.num_hidden_layers = 1
    assert (
        torch.equal(model.generate(**inputs), stock.generate(**inputs))
        and last_call(model)["path"] == "references"
    )
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda self, x: x)
    with pytest.warns(sd.SlowPathWarning, match="LlamaMLP.forward is .* of test_transformers.py"):
        assert torch.equal(model.generate(**inputs), stock.generate(**inputs))


def test_strict_gives_every_reason_and_leaves_the_model_alone():
    model = make_model()
    mixer = model.model.layers[0].linear_attn
    del mixer.out_proj.weight
    mixer.out_proj.qweight = torch.zeros(1, dtype=torch.int32)
    mixer.in_proj_z.half()
    model.model.layers[1].mlp.up_proj = nn.Sequential(model.model.layers[1].mlp.up_proj)
    with pytest.raises(sd.UnsupportedError) as caught:
        sd.accelerate(model, strict=True)
    assert sorted(caught.value.reasons) == [
        "model.layers.0.linear_attn.in_proj_z stays stock: its weight is float16, not float32",
        "model.layers.0.linear_attn.out_proj stays stock: it is GPTQ- or AWQ-quantized (it has qweight); "
        "load the checkpoint with sd.load",
        "model.layers.1.mlp.up_proj stays stock: it has no weight",
    ]
    assert "generate" not in vars(model)
    with pytest.raises(sd.UnsupportedError, match="not on a GPU"):
        sd.accelerate(make_model(), strict=True)


@pytest.mark.gpu
def test_strict_raises_for_a_call_that_would_be_stock():
    with pytest.raises(sd.UnsupportedError, match="beam search"):
        sd.accelerate(make_model(**GPU), strict=True).generate(
            **batch_of(3, device="cuda"), num_beams=2, max_new_tokens=2
        )
    with pytest.raises(sd.UnsupportedError, match="float32, not bfloat16 or float16"):
        sd.accelerate(make_model(device="cuda", dtype=torch.float32), strict=True)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (
            lambda: MambaForCausalLM(
                MambaConfig(num_hidden_layers=1, hidden_size=16, vocab_size=VOCABULARY)
            ).eval(),
            "known family",
        ),
        (lambda: make_model(hidden_act="gelu"), "not SiLU"),
    ],
)
def test_a_model_that_we_do_not_compute_stays_stock(build, reason):
    model, inputs = build(), batch_of(6)
    expected = model.generate(**inputs, max_new_tokens=4)
    with pytest.warns(sd.SlowPathWarning, match=reason):
        sd.accelerate(model)
    assert (
        torch.equal(model.generate(**inputs, max_new_tokens=4), expected)
        and last_call(model)["path"] == "stock"
    )
    with pytest.raises(sd.UnsupportedError, match=reason):
        sd.Decoder(model)


def test_restore_undoes_any_number_of_accelerations():
    model = make_model()
    before, signature = set(vars(model)), inspect.signature(model.generate)
    sd.accelerate(sd.accelerate(model))
    assert inspect.signature(model.generate) == signature
    assert sd.restore(model) is model and set(vars(model)) == before
    assert "not accelerated" in str(sd.report(sd.restore(model)))


def test_a_copy_generates_with_its_own_weights():
    model, other, inputs = sd.accelerate(make_model()), make_model(seed=1), batch_of(5)
    twin = copy.deepcopy(model)
    twin.load_state_dict(other.state_dict())
    assert torch.equal(twin.generate(**inputs, max_new_tokens=5), other.generate(**inputs, max_new_tokens=5))
    assert last_call(twin)["path"] == "references" and not sd.report(model).to_dict()["calls"]


def test_a_call_that_fails_frees_its_slots(place):
    class Impatient(Collector):
        def put(self, tokens):
            super().put(tokens)
            if len(self.seen) == 4:
                raise KeyboardInterrupt

    model, inputs = sd.accelerate(make_model(**place)), batch_of(5, device=place["device"])
    expected = model.generate(**inputs, max_new_tokens=8)
    with pytest.raises(KeyboardInterrupt):
        model.generate(**inputs, max_new_tokens=8, streamer=Impatient())
    with pytest.raises(sd.InputError, match="outside the vocabulary"):
        model.generate(inputs["input_ids"] + VOCABULARY, max_new_tokens=8)
    assert (
        torch.equal(model.generate(**inputs, max_new_tokens=8), expected)
        and last_call(model)["path"] != "stock"
    )


@pytest.mark.gpu
def test_memory_levels_off_over_ten_accelerations():
    model, inputs, held = make_model(**GPU), batch_of(5, device="cuda"), []
    for _ in range(10):
        with warnings.catch_warnings(action="error", category=sd.SlowPathWarning):
            sd.accelerate(model).generate(**inputs, max_new_tokens=4)
        sd.restore(model)
        gc.collect(), torch.cuda.empty_cache()
        held.append(torch.cuda.memory_reserved())
    assert held[-1] <= held[2]
