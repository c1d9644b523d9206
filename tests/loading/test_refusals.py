"""What `load` cannot run, and damaged files. Nothing may load unscaled."""

import json
import re

import pytest
import torch

import specialized_decode as sd
from specialized_decode.checkpoints.shards import Shards
from specialized_decode.tools.loading import load_model

from .checkpoints import as_modelopt, config_in, quantize, tensors_in, write

OUT, EXPERT = "model.layers.1.self_attn.o_proj", "model.layers.2.mlp.experts.3.up_proj"
WEIGHTS = ("config_groups", "group_0", "weights")
FP8 = torch.float8_e4m3fn


@pytest.fixture
def nothing_is_read(monkeypatch):
    monkeypatch.setattr(Shards, "read", lambda _, name: pytest.fail(f"{name} was read"))
    monkeypatch.setattr(
        "transformers.PreTrainedModel.from_pretrained", lambda *_, **__: pytest.fail("transformers was asked")
    )


def changed(source, folder, tensors=None, keys=(), value=None):
    """A copy. `tensors` has a function for each to change, which gives None to drop it."""
    held, config = tensors_in(source), config_in(source)
    held |= {name: change(held.get(name)) for name, change in (tensors or {}).items()}
    if keys:
        inner = config["quantization_config"]
        for key in keys[:-1]:
            inner = inner[key]
        inner[keys[-1]] = value
    return write(folder, {name: each for name, each in held.items() if each is not None}, config)


def with_first(value):
    def change(tensor):
        (tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor).view(-1)[0] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("how", "keys", "value", "words"),
    [
        ("gptq", ["desc_act"], True, "desc_act is True: the columns are in act-order"),
        ("gptq", ["bits"], 8, "bits is 8: only 4"),
        ("gptq", ["group_size"], -1, "group_size is -1: only 32 or 64 or 128"),
        ("gptq", ["checkpoint_format"], "marlin", "checkpoint_format is 'marlin'"),
        ("gptq", ["dynamic"], {"+:.*up_proj": {"bits": 3}}, "dynamic.+:.*up_proj.bits is 3"),
        ("gptq", ["rotation"], "hadamard", "rotation is 'hadamard': the weights are rotated"),
        ("gptq", ["adapter"], {"rank": 8}, "low-rank correction"),
        ("gptq", ["shuffle"], 3, "shuffle is 3: that key is not known"),
        ("gptq", ["quant_method"], "hqq", "quant_method is 'hqq'"),
        ("awq", ["version"], "gemv", "version is 'gemv'"),
        ("fp8", ["weight_block_size"], [64, 64], "weight_block_size is [64, 64]"),
        ("fp8", ["fmt"], "e5m2", "fmt is 'e5m2'"),
        (
            "int4",
            [*WEIGHTS, "actorder"],
            "group",
            "weights.actorder is 'group': the columns are in act-order",
        ),
        ("int4", [*WEIGHTS, "num_bits"], 8, "weights.num_bits is 8"),
        ("int4", [*WEIGHTS, "codebook"], 16, "weights.codebook is 16"),
        ("int4", ["transform_config"], {"config_groups": {"u": {}}}, "transform_config"),
        ("int4", ["sparsity_config"], {"format": "sparse-24-bitmask"}, "the weights are sparse"),
        ("nvfp4", [*WEIGHTS, "group_size"], 32, "weights.group_size is 32: only 16"),
    ],
)
def test_a_config_is_refused_by_its_key(written, how, keys, value, words, tmp_path, request):
    folder = changed(written("experts", how), tmp_path, None, keys, value)
    request.getfixturevalue("nothing_is_read")
    with pytest.raises(sd.UnsupportedError, match=re.escape(words)):
        sd.load(folder, "cpu")


@pytest.mark.parametrize(
    ("key", "value"),
    [("shuffle", None), ("static_groups", True), ("damp_percent", 0.1), ("pack_impl", "cpu")],
)
def test_a_key_that_is_off_or_changes_no_value_is_passed_over(written, key, value, tmp_path):
    assert sd.load(changed(written("experts", "gptq"), tmp_path, None, [key], value), "cpu")


@pytest.mark.parametrize(
    ("how", "name", "change", "words"),
    [
        ("fp8", f"{OUT}.weight_scale_inv", lambda _: None, "lacks"),
        ("fp8", f"{EXPERT}.weight_scale_inv", lambda _: None, "lacks"),
        ("fp8", f"{OUT}.weight_scale_inv", lambda old: old.float().T, r"must be float32 \[2, 1\]"),
        ("fp8", f"{OUT}.weight", lambda old: old.bfloat16(), "must be float8_e4m3fn"),
        ("gptq", f"{EXPERT}.scales", lambda old: old[:1], r"must be float16 \[2, 128\]"),
        ("gptq", f"{OUT}.qzeros", lambda _: None, "lacks"),
        ("awq", f"{OUT}.qweight", lambda _: None, "lacks"),
        ("int4 with zeros", f"{OUT}.weight_zero_point", lambda _: None, "lacks"),
        ("nvfp4", f"{EXPERT}.weight_global_scale", lambda _: None, "lacks"),
        ("nvfp4", f"{OUT}.weight_scale", lambda old: old.float(), "must be float8_e4m3fn"),
        ("int4", f"{OUT}.pre_quant_scale", lambda _: torch.ones(128), "may change its values"),
        ("int4", f"{OUT}.rotation.weight", lambda _: torch.eye(128), "may change its values"),
        ("awq", "model.layers.0.mlp.act.scales", lambda _: torch.ones(128), "only linear layers"),
        ("fp8", "model.embed_tokens.weight", lambda old: old.to(FP8), "only linear layers"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named_before_any_is_read(
    written, how, name, change, words, tmp_path, request
):
    folder = changed(written("experts", how), tmp_path, {name: change})
    request.getfixturevalue("nothing_is_read")
    with pytest.raises(sd.Error, match=words) as caught:
        sd.load(folder, "cpu")
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("how", "name", "change", "words"),
    [
        ("fp8", f"{OUT}.weight", with_first(0x7F), "NaN"),
        ("fp8", f"{EXPERT}.weight", with_first(0xFF), "NaN"),
        ("nvfp4", f"{OUT}.weight_scale", with_first(0x7F), "NaN"),
        ("nvfp4", f"{OUT}.weight_global_scale", with_first(0), "is 0"),
        ("gptq", f"{OUT}.scales", with_first(torch.inf), "infinity"),
        ("gptq", f"{EXPERT}.g_idx", lambda old: old.flip(0), "act-order"),
        ("gptq", f"{OUT}.bias", lambda _: torch.ones(256), "is not zero"),
        ("int4", f"{OUT}.weight_zero_point", lambda _: torch.zeros(32, 1, dtype=torch.int32), "is not zero"),
        ("int4", f"{OUT}.weight_shape", lambda old: old - 1, "must be"),
        ("int4", "model.norm.weight", lambda _: None, "lacks"),
        ("int4", "model.layers.0.rotation", lambda _: torch.eye(4), "no place"),
    ],
)
def test_a_tensor_with_values_that_cannot_run_is_named(written, how, name, change, words, tmp_path):
    with pytest.raises(sd.Error, match=words) as caught:
        sd.load(changed(written("experts", how), tmp_path, {name: change}), "cpu")
    assert name in str(caught.value)


def test_missing_zero_points_are_noticed_where_other_modules_have_none(plain, tmp_path):
    schemes = {"re:.*attn.*": "int4 with zeros", "re:.*mlp.*": "int4"}
    sd.load(source := quantize(plain("hybrid"), tmp_path / "mix", schemes, group_size=32), "cpu")
    with pytest.raises(sd.InputError, match=f"lacks {OUT}.weight_zero_point"):
        sd.load(changed(source, tmp_path / "damaged", {f"{OUT}.weight_zero_point": lambda _: None}), "cpu")


def test_a_layers_experts_must_have_one_format(plain, tmp_path):
    schemes = {r"re:.*experts\.[012].*": "int4", r"re:.*experts\.3.*": "fp8 by channel"}
    with pytest.raises(sd.UnsupportedError, match=r"experts\.3\.gate_proj is not stored as"):
        sd.load(quantize(plain("experts"), tmp_path, schemes), "cpu")


@pytest.mark.parametrize("how", ["fp8", "gptq"])
def test_codes_without_a_quantization_config_are_not_taken_for_weights(written, how, tmp_path):
    config = config_in(source := written("experts", how))
    del config["quantization_config"]
    with pytest.raises(sd.InputError, match="the config has no quantization_config"):
        sd.load(write(tmp_path, tensors_in(source), config), "cpu")


def test_modelopts_other_algorithms_are_refused(written, tmp_path):
    path = as_modelopt(written("hybrid", "nvfp4"), tmp_path) / "hf_quant_config.json"
    path.write_text(path.read_text().replace('"NVFP4"', '"NVFP4_AWQ"', 1))
    with pytest.raises(sd.UnsupportedError, match=r"quantized_layers\..*quant_algo is 'NVFP4_AWQ'"):
        sd.load(tmp_path, "cpu")


def test_a_cut_file_and_an_adapter_beside_it_are_named(written, tmp_path):
    path = changed(written("hybrid", "int4"), tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(sd.InputError, match=r"model\.safetensors is not a whole safetensors file"):
        sd.load(tmp_path, "cpu")
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(sd.UnsupportedError, match=r"adapter_config\.json"):
        sd.load(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"name_or_folder": 7}, "a hub name or a folder"),
        ({"name_or_folder": "qwen3.5-4b"}, "a preset"),
        ({"name_or_folder": "./no/such/folder"}, "no file or folder"),
        ({"device": "auto"}, "one device"),
        ({"device": "cuda:99"}, "the CPU or one of"),
        ({"dtype": torch.int8}, "dtype must be"),
    ],
)
def test_bad_arguments_are_named(plain, arguments, words):
    with pytest.raises(sd.InputError, match=words):
        sd.load(**{"name_or_folder": plain("hybrid")} | arguments)


@pytest.mark.parametrize(
    ("how", "name", "word", "changes", "words"),
    [
        ("gptq", OUT, -0x77777778, {}, f"{OUT}.qzeros gives a zero point of 9"),
        ("gptq", EXPERT, 0, {}, f"{EXPERT}.qzeros gives a zero point of 1"),
        ("auto-round", OUT, 0, {}, f"{OUT}.qzeros gives a zero point of 1"),
        ("gptq", OUT, 0x77777777, {"checkpoint_format": "gptq_v2"}, "qzeros gives a zero point of 7"),
        ("gptq", OUT, 0, {"dynamic": {"+:.*up_proj": {"sym": False}}}, f"{OUT}.qzeros"),
        ("gptq", OUT, 0, {"sym": False, "dynamic": {"+:.*o_proj": {"sym": True}}}, f"{OUT}.qzeros"),
        ("gptq", OUT, 0, {"checkpoint_format": "gptq", "format": "gptq_v2"}, "its format is 'gptq_v2'"),
    ],
)
def test_zero_points_must_agree_with_the_config(written, how, name, word, changes, words, tmp_path):
    tensors, config = tensors_in(source := written("experts", how)), config_in(source)
    tensors[f"{name}.qzeros"][-1, -1] = word
    config["quantization_config"] |= changes
    with pytest.raises(sd.InputError, match=words):
        sd.load(write(tmp_path, tensors, config), "cpu")


def test_a_rule_may_give_a_module_zero_points(written, tmp_path):
    zeroed, rules = {f"{OUT}.qzeros": torch.zeros_like}, {"+:.*o_proj": {"sym": False}}
    model = sd.load(changed(written("experts", "gptq"), tmp_path, zeroed, ["dynamic"], rules), "cpu")
    assert model.get_submodule(OUT).format.zeros


def test_gptqs_own_config_file_must_state_the_same_version(written, tmp_path):
    path = changed(written("experts", "gptq"), tmp_path, None, ["sym"], False) / "quantize_config.json"
    path.write_text(json.dumps({"checkpoint_format": "gptq"}))
    sd.load(tmp_path, "cpu")
    path.write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    with pytest.raises(sd.InputError, match=r"checkpoint_format is 'gptq_v2' in quantize_config\.json"):
        sd.load(tmp_path, "cpu")


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32])
def test_integers_are_not_taken_for_plain_weights(plain, dtype, tmp_path):
    folder = changed(plain("experts"), tmp_path, {f"{EXPERT}.weight": lambda old: old.to(dtype)})
    with pytest.raises(sd.InputError, match=f"{EXPERT}.weight .* has no quantization_config"):
        load_model(str(folder), torch.device("cpu"))


def test_load_refuses_a_plain_checkpoints_unknown_tensor_and_the_commands_do_not(plain, tmp_path):
    known = ("mtp.fc.weight", "model.visual.x.weight", f"{OUT}.k_scale", "model.layers.1.rotary_emb.inv_freq")
    source = changed(plain("hybrid"), tmp_path / "known", dict.fromkeys(known, lambda _: torch.ones(2)))
    sd.load(source, "cpu")
    folder = changed(source, tmp_path / "unknown", {f"{OUT}.bias": lambda _: torch.ones(256)})
    with pytest.raises(sd.UnsupportedError, match=f"{OUT}.bias has no place"):
        sd.load(folder, "cpu")
    assert load_model(str(folder), torch.device("cpu")).get_submodule(OUT).bias is None


@pytest.mark.parametrize(("how", "surplus"), [(None, "layers"), ("gptq", "layers"), ("gptq", "experts")])
def test_a_file_with_more_than_its_config_is_named_so(plain, written, how, surplus, tmp_path):
    config = config_in(source := written("experts", how) if how else plain("experts"))
    fewer = {"num_hidden_layers": 2, "layer_types": config["layer_types"][:2]}
    config |= fewer if surplus == "layers" else {"num_experts": 2}
    with pytest.raises(sd.UnsupportedError, match=rf"{surplus}\.2\..* no place in the model that the config"):
        sd.load(write(tmp_path, tensors_in(source), config), "cpu")


@pytest.mark.parametrize(
    ("how", "name"), [(None, "model.norm.weight"), ("int4", "model.norm.weight"), (None, f"{EXPERT}.weight")]
)
def test_a_misshapen_plain_tensor_is_named(plain, written, how, name, tmp_path):
    source = written("experts", how) if how else plain("experts")
    with pytest.raises(sd.InputError, match=rf"{name} must be \[.*not \[5"):
        sd.load(changed(source, tmp_path, {name: lambda old: old[:5]}), "cpu")
