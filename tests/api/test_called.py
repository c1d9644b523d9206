"""Quantized, adapted and hooked modules, which our step calls as they are."""

import copy
import warnings

import peft
import pytest
import torch
from torch import nn
from torchao import quantization

import specialized_decode as sd

from ..models import GPU, VOCABULARY, assert_as_transformers, make_model, random_tokens, separately
from ..quantized import Fp8, Gptq, Packed, as_gptq
from ..tensors import error
from .calls import Pair, batch_of, cache_of, last_call

pytestmark = pytest.mark.filterwarnings(
    "error:generate stays stock", "ignore:the step calls", "ignore:the decode step runs"
)


def modules_of(model):
    return {
        each["name"].removeprefix("model.layers."): each for each in sd.report(model).to_dict()["modules"]
    }


def reasons_of(model):
    return {name: each["reason"] for name, each in modules_of(model).items() if each["reason"]}


def check(pair, *lengths, path="planned", **options):
    output = pair.check(**batch_of(*lengths, device=pair.device), **{"max_new_tokens": 10} | options)
    assert last_call(pair.ours)["path"] == (path if pair.device == "cuda" else "references")
    steps = vars(getattr(pair.ours, "get_base_model", lambda: pair.ours)())[
        "generate"
    ].runners.own._steps.values()
    assert any(step.captured for step in steps) == (path == "planned")
    return output


def with_lora(model, targets="all-linear", name="default", **options):
    torch.manual_seed(len(name))
    config = peft.LoraConfig(
        r=4, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM", **options
    )
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
        return model.eval()
    return peft.get_peft_model(model, config).eval()


def with_dora(model, **options):
    """An adapter that our step calls."""
    return with_lora(model, use_dora=True, **options)


@pytest.mark.parametrize("kind", ["hybrid", "experts"])
def test_another_librarys_modules_are_decided_before_the_first_request(place, kind, launches):
    with pytest.warns(sd.SlowPathWarning, match=r"in_proj_qkv: it is GPTQ- or AWQ-quantized.*sd\.load"):
        pair = Pair(place, kind, as_gptq, pure=True)
    quantized = [
        f"{index}.linear_attn.{name}" for index in (0, 2) for name in ("in_proj_qkv", "in_proj_z", "out_proj")
    ]
    quantized += [f"{index}.mlp.experts" for index in range(3) if kind == "experts"]
    assert sorted(reasons_of(pair.ours)) == sorted(quantized)
    check(pair, 9, 4)
    if pair.device == "cuda":
        neighbours = ["0.linear_attn.in_proj_a", "0.linear_attn.in_proj_b", "1.self_attn.q_proj"]
        neighbours += ["0.mlp.shared_expert.up_proj" if kind == "experts" else "0.mlp.up_proj"]
        assert (
            all(2 in modules_of(pair.ours)[name]["tactics"] for name in neighbours) and launches["gdn_decode"]
        )


@pytest.mark.gpu
def test_neighbours_take_their_tactic_in_the_graph_and_before_it(launches, monkeypatch):
    from specialized_decode.planner.step_planning import StepPlanning
    from specialized_decode.tactics import Shape, Skinny

    monkeypatch.setattr(StepPlanning, "tactics", lambda *_: {Shape((6,), 120): Skinny(8, 4, 2)})
    model, inputs = (
        sd.accelerate(as_gptq(make_model(**GPU)), pure=True),
        batch_of(5, device="cuda") | {"max_new_tokens": 9},
    )
    first = model.generate(**inputs)
    assert launches["skinny"] == 2 * 4 and launches["gdn_decode"] == 2 * 2  # one eager step, and the capture
    assert torch.equal(model.generate(**inputs), first) and launches["skinny"] == 2 * 4
    assert not any("forward" in vars(module) for module in model.modules())


def test_experts_that_cannot_be_captured_run_uncaptured_and_say_so(place):
    pair = Pair(place, "experts", lambda model: as_gptq(model, reads_back=True), pure=True)
    with pytest.warns(
        sd.SlowPathWarning, match=r"runs uncaptured: its capture failed in .*GptqExperts.*tolist"
    ) as caught:
        check(pair, 6, path="uncaptured")
        check(pair, 6, path="uncaptured", do_sample=True, top_k=1)
    assert ("run uncaptured" in str(sd.report(pair.ours))) == (pair.device == "cuda")
    assert sum("uncaptured" in str(each.message) for each in caught) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "path"), [("experts", "planned"), ("gemma", "routed")])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 1}], ids=str)
def test_an_fp16_model_takes_our_step(kind, path, options):
    pair = Pair({"device": "cuda", "dtype": torch.float16}, kind)
    pair.check(**batch_of(7, 3, device="cuda"), max_new_tokens=12, **options)
    assert last_call(pair.ours)["path"] == path


def test_each_kind_of_module_gives_its_own_output_and_a_reason(place):
    def change(model):
        first, second = model.model.layers
        first.self_attn.k_proj, first.mlp.down_proj = Packed(first.self_attn.k_proj), Fp8(first.mlp.down_proj)
        model.lm_head = Gptq(model.lm_head.weight)
        nn.utils.parametrizations.weight_norm(second.self_attn.o_proj)
        quantization.quantize_(
            second.mlp, quantization.Int8WeightOnlyConfig(), lambda module, name: name == "up_proj"
        )
        assert second.mlp.up_proj.weight.dtype == place["dtype"]
        return model

    pair = Pair(place, "mistral", change, pure=True)
    check(pair, 11, 3)
    check(pair, 5, do_sample=True, top_k=1)
    expected = {
        "0.self_attn.k_proj": "weight_packed",
        "0.mlp.down_proj": "weight_scale_inv",
        "lm_head": "qweight",
    }
    expected |= {"1.self_attn.o_proj": "parametrized", "1.mlp.up_proj": "not a plain tensor"}
    assert reasons_of(pair.ours).keys() == expected.keys()
    assert all(reason in reasons_of(pair.ours)[name] for name, reason in expected.items())
    query, items = random_tokens(6), [random_tokens(3), random_tokens(1)]
    assert (
        error(
            sd.score(pair.ours, query, items, [1, 2]).log(), separately(pair.stock, query, items, [1, 2])[0]
        )
        < pair.tolerance / 5
    )


@pytest.mark.parametrize(
    "config", [quantization.Int8WeightOnlyConfig, quantization.Int8DynamicActivationInt8WeightConfig]
)
def test_torchao_quantizes_a_model_that_has_run(config):
    pair = Pair({"device": "cpu", "dtype": torch.float32})
    check(pair, 4)
    for model in (pair.ours, pair.stock):
        quantization.quantize_(model, config())
    pair.tolerance = 0.1  # an activation's rounding may fall the other way
    check(pair, 8, 8)
    assert len(reasons_of(pair.ours)) == sum(isinstance(module, nn.Linear) for module in pair.ours.modules())


@pytest.mark.gpu
def test_torchao_on_every_linear_module():
    pair = Pair(
        GPU,
        "experts",
        lambda model: quantization.quantize_(model, quantization.Int8WeightOnlyConfig()) or model,
    )
    check(pair, 8, 3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("hybrid", {"use_dora": True}),
        ("next", {"targets": ["in_proj_ba", "v_proj", "down_proj"]}),
        ("llama", {"targets": ["embed_tokens", "q_proj"], "modules_to_save": ["lm_head", "norm"]}),
    ],
)
def test_a_peft_model_is_accelerated_and_restored_as_it_is(place, kind, options):
    pair = Pair(place, kind, lambda model: with_lora(model, **options))
    assert isinstance(pair.ours, peft.PeftModel) and "adapter" in str(reasons_of(pair.ours))
    check(pair, 7, 2)
    assert "not accelerated" in str(sd.report(sd.restore(pair.ours)))


def test_adapters_that_are_attached_switched_scaled_and_merged(place):
    pair = Pair(place, "qwen3")
    check(pair, 6)

    def both(change):
        pair.ours, pair.stock = (change(model) or model for model in (pair.ours, pair.stock))
        torch.manual_seed(5)
        return check(pair, 6, max_new_tokens=16).tolist()

    def rescale(model):
        for module in model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.set_scale("other", -2)

    outputs = [
        both(lambda model: with_lora(model, ["q_proj", "down_proj"])),
        both(lambda model: with_lora(model, ["q_proj", "down_proj"], "other").set_adapter("other")),
        both(rescale),
        both(lambda model: model.base_model.disable_adapter_layers()),
    ]
    assert len({str(each) for each in outputs}) == 4
    both(lambda model: model.base_model.enable_adapter_layers())
    pair.ours, pair.stock = pair.ours.merge_and_unload(), pair.stock.merge_and_unload()
    pair.check(**batch_of(6, device=pair.device), max_new_tokens=8)
    assert not reasons_of(pair.ours)


def test_a_decoder_follows_an_adapter_between_two_steps(place):
    model, tokens = with_lora(make_model(**place), ["lm_head"]), random_tokens(12)
    decoder = sd.Decoder(model)
    decoder.prefill([slot := decoder.open()], [tokens[:4]])
    for count in range(5, 13):
        (model.base_model.disable_adapter_layers if count > 8 else model.base_model.enable_adapter_layers)()
        assert_as_transformers(model, tokens[:count], decoder.step([slot], [tokens[count - 1]]))


HOOKED = [
    "model.embed_tokens",
    "model.layers.1",
    "model.layers.0.input_layernorm",
    "model.layers.2.linear_attn.out_proj",
]
HOOKED += [
    "model.layers.1.mlp",
    "model.layers.0.mlp.act_fn",
    "model.layers.0.mlp.gate_proj",
    "model.norm",
    "lm_head",
]


@pytest.mark.parametrize("pure", [False, True])
@pytest.mark.parametrize("name", HOOKED)
def test_a_hook_steers_the_last_token_of_one_row_with_a_coefficient_that_changes(place, name, pure):
    """A pure hook may keep its coefficient in a tensor."""
    steering = {"coefficient": torch.zeros((), **place)}

    def steer(module, args, output):
        output = output.clone()
        output[1, -1] += steering["coefficient"] * output[1, -1].roll(1)
        return output

    def change(model):
        model.get_submodule(name).register_forward_hook(steer)
        return model

    pair, outputs = Pair(place, change=change, pure=pure), []
    pair.tolerance *= 3
    for coefficient in (2.0, -1.0):
        steering["coefficient"] = steering["coefficient"].fill_(coefficient) if pure else coefficient
        torch.manual_seed(0)
        outputs.append(check(pair, 6, 4, 5, max_new_tokens=12, path="planned" if pure else "uncaptured"))
    assert (
        not torch.equal(*outputs)
        and torch.equal(outputs[0][0], outputs[1][0])
        and last_call(pair.ours)["rows"] == 3
    )
    assert reasons_of(pair.ours) == {name.removeprefix("model.layers."): "it has a forward hook"}


@pytest.mark.parametrize(
    "name", ["model.layers.1", "model.layers.0.post_attention_layernorm", "model.layers.0.mlp.gate_proj"]
)
def test_a_hook_that_collects_sees_what_it_would_have_seen(place, name):
    pair, inputs, seen = Pair(place), batch_of(6, 6, device=place["device"]), ([], [])
    free = pair.ours.generate(**inputs, max_new_tokens=9)
    for model, kept in zip((pair.ours, pair.stock), seen, strict=True):
        model.get_submodule(name).register_forward_pre_hook(
            lambda module, args, kept=kept: kept.append(args[0])
        )
        model.get_submodule(name).register_forward_hook(lambda module, args, out, kept=kept: kept.append(out))
    with warnings.catch_warnings(action="ignore"):
        pair.check(
            on_host=True,
            **inputs,
            max_new_tokens=12,
            eos_token_id=[int(free[0, -5]), int(free[1, -2])],
            pad_token_id=0,
        )
    assert last_call(pair.ours)["path"] == ("uncaptured" if pair.device == "cuda" else "references")
    assert len(seen[0]) == len(seen[1]) > 8 and all(a.shape == b.shape for a, b in zip(*seen, strict=True))
    assert all(error(a, b) < pair.tolerance / 3 for a, b in zip(*seen, strict=True))


def test_a_hook_that_fails_leaves_the_sequences_as_they_were(place):
    model, tokens = make_model(**place), random_tokens(6)
    twin, decoder = copy.deepcopy(model), sd.Decoder(model)
    decoder.prefill([slot := decoder.open()], [tokens[:5]])
    for hook, kind in (
        (lambda *_: 1 / 0, ZeroDivisionError),
        (lambda module, args, out: out[0, 0], sd.UnsupportedError),
    ):
        with model.model.layers[2].mlp.register_forward_hook(hook), pytest.raises(kind):
            decoder.step([slot], tokens[5:])
    assert_as_transformers(twin, tokens, decoder.step([slot], tokens[5:]))


@pytest.mark.parametrize("kind", ["llama", "gemma"])
def test_under_autocast_modules_in_fp32_keep_the_call_stock(kind):
    model, inputs = make_model(kind, dtype=torch.bfloat16), batch_of(5) | {"max_new_tokens": 5}
    model.lm_head = copy.deepcopy(model.lm_head).float()
    with (
        torch.autocast("cpu", dtype=torch.bfloat16),
        pytest.warns(sd.SlowPathWarning, match="autocast is on"),
    ):
        assert torch.equal(model.generate(**inputs), sd.accelerate(model).generate(**inputs))


def test_hooks_that_write_in_place_under_inference_mode(place):
    def change(model):
        totals = {}
        model.model.layers[0].input_layernorm.register_forward_pre_hook(
            lambda module, args: (args[0].add_(1),)
        )
        model.model.layers[1].mlp.register_forward_hook(
            lambda module, args, out: out + 0 * totals.setdefault(0, out.sum()).add_(1)
        )
        return model

    pair = Pair(place, change=change)
    with torch.inference_mode():
        pair.check(**batch_of(5, device=pair.device), max_new_tokens=8)


def test_a_head_in_fp32_gives_its_logits_unrounded(place):
    model = make_model("llama", device=place["device"], dtype=torch.bfloat16)
    model.lm_head.float().register_forward_pre_hook(lambda module, args: args[0].float())
    inputs = batch_of(5, device=place["device"]) | {"max_new_tokens": 4}
    output = sd.accelerate(model, pure=True).generate(
        **inputs, output_logits=True, return_dict_in_generate=True
    )
    assert last_call(model)["path"] != "stock" and all(
        (each != each.bfloat16()).any() for each in output.logits
    )
    assert (
        model.generate(**inputs, do_sample=True).shape
        == model.generate(**inputs).shape
        == output.sequences.shape
    )


def test_another_activation_calls_the_feed_forward(place):
    pair = Pair(place, "llama", hidden_act="gelu")
    check(pair, 5)
    assert reasons_of(pair.ours) == dict.fromkeys(
        ["0.mlp", "1.mlp"], "its activation is GELUActivation, not SiLU"
    )


def test_offloaded_weights_stay_stock(tmp_path):
    from accelerate import dispatch_model

    places = {
        "model.embed_tokens": "cpu",
        "model.layers.0": "cpu",
        "model.layers.1": "disk",
        "model.norm": "cpu",
        "lm_head": "cpu",
    }
    model, inputs = (
        dispatch_model(make_model("llama"), places | {"model.rotary_emb": "cpu"}, offload_dir=tmp_path),
        batch_of(4),
    )
    expected = model.generate(**inputs, max_new_tokens=5)
    with pytest.warns(sd.SlowPathWarning, match="layers.1.* is on meta"):
        sd.accelerate(model)
    assert (
        torch.equal(model.generate(**inputs, max_new_tokens=5), expected)
        and last_call(model)["path"] == "stock"
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("dora", "name"), [(False, "q_proj"), (True, "q_proj.base_layer")])
def test_a_plan_from_before_an_adapter_still_serves(dora, name):
    model = make_model("llama", **GPU)
    model = with_lora(sd.accelerate(model, plan=sd.make_plan(model, tokens=[1])), ["q_proj"], use_dora=dora)
    assert model.generate(**batch_of(4, device="cuda"), max_new_tokens=5).max() < VOCABULARY
    assert last_call(model)["path"] == "planned" and 1 in modules_of(model)[f"0.self_attn.{name}"]["tactics"]


@pytest.mark.parametrize("lora", [False, True], ids=["alone", "lora"])
def test_bitsandbytes_modules_are_captured(place, lora):
    import bitsandbytes

    def quantized(model):
        for layer in model.model.layers:
            plain = layer.mlp.up_proj
            layer.mlp.up_proj = bitsandbytes.nn.Linear4bit(
                128, 256, bias=False, compute_dtype=place["dtype"], quant_type="nf4"
            )
            layer.mlp.up_proj.load_state_dict(plain.state_dict())
            layer.mlp.up_proj.to(place["device"])
        model.is_loaded_in_4bit = True
        return with_lora(model, ["up_proj"]) if lora else model

    pair = Pair(place, "qwen3", quantized, hidden_size=128, intermediate_size=256)
    pair.tolerance = 0.3
    for _ in range(3):  # its modules set themselves up in the first call
        check(pair, 8, 3)


def test_a_decoder_shows_a_hook_each_prompt_whole(place):
    model, seen = make_model(**place), []
    model.model.layers[1].mlp.register_forward_hook(
        lambda module, args, output: seen.append(output.shape[:2])
    )
    decoder = sd.Decoder(model)
    decoder.prefill(slots := [decoder.open(), decoder.open()], [random_tokens(5), random_tokens(3)])
    decoder.step(slots, [1, 2])
    assert seen == [(1, 5), (1, 3), (2, 1)]


def test_an_unknown_module_runs_uncaptured_and_names_the_keyword(place):
    with pytest.warns(
        sd.SlowPathWarning, match="in_proj_qkv: it is a Gptq, which has code of its own; .* pure=True"
    ):
        check(Pair(place, "hybrid", as_gptq), 9, 4, path="uncaptured")


@pytest.mark.parametrize("kind", ["llama", "gemma"])
@pytest.mark.parametrize(
    "options",
    [{"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [3, 4]}, {"use_dora": True}],
    ids=str,
)
def test_pefts_other_modules_are_captured_once(kind, options, graph_counts):
    pair = Pair(
        {"device": "cpu", "dtype": torch.float32}, kind, lambda model: with_lora(model, ["q_proj"], **options)
    )
    for _ in range(3):
        before = graph_counts["captures"]
        pair.check(**batch_of(5), max_new_tokens=6)
    assert graph_counts["captures"] == before > 0


def test_a_patch_of_a_lora_variant_is_seen(monkeypatch):
    pair = Pair(
        {"device": "cpu", "dtype": torch.float32},
        "llama",
        lambda model: with_lora(model, ["v_proj"], use_dora=True),
    )
    check(pair, 5), check(pair, 5)
    variant = peft.tuners.lora.variants.DoraLinearVariant
    monkeypatch.setattr(
        variant, "forward", staticmethod(lambda *args, own=variant.forward, **named: -own(*args, **named))
    )
    check(pair, 5, path="uncaptured")


def test_what_a_peft_models_own_forward_does_is_not_passed_over():
    activated, hooked = (
        with_lora(make_model("llama"), alora_invocation_tokens=[33, 21]),
        with_lora(make_model("llama")),
    )
    hooked.register_forward_hook(lambda module, args, output: type(output)(logits=-output.logits))
    query, items = [5, 9, 33, 21], [[78], [4, 5]]
    for model, reason in ((activated, "depends on the whole prompt"), (hooked, "has a forward hook")):
        with pytest.warns(sd.SlowPathWarning, match=reason):
            assert (
                error(sd.score(model, query, items, [1, 2]).log(), separately(model, query, items, [1, 2])[0])
                < 1e-5
            )
        with pytest.raises(sd.UnsupportedError, match=reason):
            sd.Decoder(model)


def with_one_scale(model):
    config = quantization.Int8DynamicActivationInt8WeightConfig(granularity=quantization.PerTensor())
    quantization.quantize_(model, config)
    return model


@torch.no_grad()
def test_activations_that_share_one_scale_are_given_the_tokens_that_generate_gives_them():
    model, tokens = with_one_scale(make_model("llama")), random_tokens(12)
    prefilled = model(torch.tensor([tokens]), logits_to_keep=1)
    stepped = model(torch.tensor([[5]]), past_key_values=cache_of(prefilled))
    assert (
        error(stepped.logits[0, -1], model(torch.tensor([[*tokens, 5]])).logits[0, -1]) > 0.01
    )  # transformers' own two ways
    decoder = sd.Decoder(model)
    assert error(decoder.prefill([slot := decoder.open()], [tokens]), prefilled.logits[0]) < 1e-4
    assert error(decoder.step([slot], [5]), stepped.logits[0]) < 1e-4
    with pytest.warns(sd.SlowPathWarning, match="a forward pass of its own"):
        scores = sd.score(model, tokens[:8], [tokens[8:]], [1, 2, 3])
    assert error(scores, prefilled.logits[0].softmax(1)[:, 1:4]) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "gemma"])
def test_code_that_mixes_rows_sees_a_finished_rows_padding(place, kind):
    def mixing(model):
        model.model.layers[0].mlp.register_forward_hook(
            lambda module, args, output: output + 9 * args[0].roll(1, 0)
        )
        return model

    pair = Pair(place, kind, mixing, pure=True)
    inputs = batch_of(6, 6, device=pair.device) | {"max_new_tokens": 10, "pad_token_id": 0}
    pair.check(on_host=True, **inputs, eos_token_id=int(pair.ours.generate(**inputs)[1, 7]))


@pytest.mark.gpu
def test_bitsandbytes_8_bits_read_outliers_back_and_run_uncaptured():
    import bitsandbytes

    def quantized(model):
        mlp = model.model.layers[0].mlp
        plain, mlp.up_proj = (
            mlp.up_proj,
            bitsandbytes.nn.Linear8bitLt(128, 256, bias=False, has_fp16_weights=False, threshold=2.0),
        )
        mlp.up_proj.load_state_dict(plain.state_dict())
        return model.cuda()

    pair = Pair(GPU, "qwen3", quantized, hidden_size=128, intermediate_size=256)
    check(pair, 8, 3, path="uncaptured")
