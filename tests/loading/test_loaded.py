"""A loaded model as a transformers model: saved, cast, copied, adapted and changed."""

import copy
import io
import json
import pickle
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoConfig

import specialized_decode as sd
from specialized_decode.models.quantized.modules import QuantizedLinear, QuantizedModule
from specialized_decode.tools.loading import random_model

from ..models import CONFIGS, forward, random_tokens
from ..tensors import error
from .checkpoints import SIZES, as_modelopt, config_in, dequantized, quantize, save_plain, tensors_in, write
from .decoding import assert_generates

pytestmark = pytest.mark.filterwarnings("ignore:the step calls")


def same_bits(first, second):
    return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(
        *(each.cpu().reshape(-1).view(torch.uint8) for each in (first, second))
    )


def assert_saves_its_file(folder, target, device="cpu", **options):
    model = sd.load(folder, device)
    model.save_pretrained(target, **options)
    before = {name: each for name, each in tensors_in(folder).items() if "visual" not in name}
    after = tensors_in(target)
    assert before.keys() == after.keys()
    for name, tensor in before.items():  # a plain one takes the model's dtype
        assert same_bits(tensor, after[name]) or same_bits(tensor.to(model.dtype), after[name]), name
    tokens = random_tokens(9)
    assert torch.equal(forward(sd.load(target, device), tokens), forward(model, tokens))


@pytest.mark.parametrize("how", ["gptq", "awq", "fp8", "int4 with zeros", "fp8 by tensor", "nvfp4"])
def test_saving_writes_the_tensors_that_were_loaded(written, how, place, tmp_path):
    folder = written("experts", how)
    assert_saves_its_file(folder, tmp_path, place["device"], max_shard_size="1MB")
    assert config_in(tmp_path)["quantization_config"] == config_in(folder)["quantization_config"]


def test_saving_keeps_a_multimodal_files_names_and_the_scales_that_are_not_used(written, tmp_path):
    folder = as_modelopt(written("multimodal experts", "nvfp4"), tmp_path / "modelopt")
    cache_scale = {"model.language_model.layers.1.self_attn.v_scale": torch.tensor(0.3)}
    assert_saves_its_file(
        write(folder, tensors_in(folder) | cache_scale, config_in(folder)), tmp_path / "saved"
    )


def test_saving_gives_experts_that_fill_no_block_their_own_scales_again(tmp_path):
    source = save_plain(tmp_path / "plain", "experts", moe_intermediate_size=144)
    assert_saves_its_file(quantize(source, tmp_path / "quantized", "fp8 by block"), tmp_path / "saved")


def test_a_model_can_be_saved_over_its_own_files(written, tmp_path):
    source, tokens = written("hybrid", "int4"), random_tokens(9)
    model = sd.load(write(tmp_path, tensors_in(source), config_in(source)), "cpu")
    model.model.layers[0].mlp.up_proj.scales.mul_(2)
    expected = forward(model, tokens)
    model.save_pretrained(tmp_path)
    assert torch.equal(forward(model, tokens), expected)
    assert torch.equal(forward(sd.load(tmp_path, "cpu"), tokens), expected)


@pytest.mark.parametrize("fault", ["foreign", "adapter", "scales", "config"])
def test_what_would_not_load_again_is_refused_before_a_file_is_written(written, fault, tmp_path):
    model = sd.load(written("hybrid", "int4"), "cpu")
    mlp = model.model.layers[0].mlp
    if fault == "foreign":
        mlp.up_proj = sd.load(written("hybrid", "nvfp4"), "cpu").model.layers[0].mlp.up_proj
    elif fault == "adapter":
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"]))
    elif fault == "scales":
        mlp.up_proj.scales = mlp.up_proj.scales[:, :1]
    else:
        del model.config.quantization_config
    with pytest.raises(sd.Error, match="quantization_config" if fault == "config" else r"0\.mlp\.up_proj"):
        model.save_pretrained(tmp_path)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("weight_format", ["fp8", "int4", "nvfp4"])
def test_a_random_model_is_saved_as_compressed_tensors_reads_it(weight_format, tmp_path):
    config = AutoConfig.for_model(**CONFIGS["experts"] | SIZES | {"moe_intermediate_size": 256})
    model, tokens = random_model(config, torch.device("cpu"), weight_format=weight_format), random_tokens(9)
    model.save_pretrained(tmp_path)
    assert error(forward(model.float(), tokens), forward(dequantized(tmp_path), tokens)) < 1e-5


@pytest.mark.parametrize("how", ["fp8", "gptq", "nvfp4"])
def test_casts_moves_and_copies_keep_every_bit_of_codes_and_scales(written, how, place):
    def quantized(model):
        return [
            tensor
            for each in model.modules()
            if isinstance(each, QuantizedModule)
            for tensor in each.buffers()
        ]

    model = sd.load(folder := written("experts", how), place["device"])
    before, pickled = [each.clone() for each in quantized(model)], io.BytesIO()
    torch.save(model, pickled)
    copies = [
        copy.deepcopy(model).half().cpu(),
        torch.load(io.BytesIO(pickled.getvalue()), weights_only=False),
        pickle.loads(pickle.dumps(model)),
    ]
    copies += [copy.deepcopy(model).type(torch.float64), model.float().cpu().to(**place)]
    for each in copies:
        assert all(map(same_bits, before, quantized(each))) and len(quantized(each)) == len(before)
    assert {each.device.type for each in quantized(copies[0])} == {"cpu"}
    assert_generates(model, dequantized(folder))


@pytest.mark.parametrize("way", ["in place", "replaced", "data"])
@pytest.mark.parametrize("name", ["model.layers.1.self_attn.o_proj", "model.layers.0.mlp.experts.down_proj"])
def test_changed_scales_are_followed(written, name, way, place):
    model, exact = sd.load(folder := written("experts", "int4"), **place), dequantized(folder)
    assert_generates(model, exact)
    owner, _, role = (f"{name}_scales" if "experts" in name else f"{name}.scales").rpartition(".")
    scales = getattr(module := model.get_submodule(owner), role)
    if way == "in place":
        scales.mul_(-2)
    else:
        setattr(*(module, role) if way == "replaced" else (scales, "data"), scales * -2)
    exact.get_parameter(name if "experts" in name else f"{name}.weight").data.mul_(-2)
    assert_generates(model, exact)


def test_a_patch_of_our_own_module_is_noticed(written, monkeypatch):
    model, exact = (
        sd.load(folder := written("llama", "int4"), "cpu", dtype=torch.float32),
        dequantized(folder),
    )
    assert_generates(model, exact)
    own = QuantizedLinear.forward
    monkeypatch.setattr(QuantizedLinear, "forward", lambda module, x: 2 * own(module, x))
    for name, parameter in exact.named_parameters():
        parameter.data.mul_(2 if "_proj" in name else 1)
    with pytest.warns(sd.SlowPathWarning, match="QuantizedLinear.forward"):
        assert_generates(model, exact)


def test_an_adapter_trains_on_quantized_layers_and_is_called(written, place, tmp_path):
    model, exact = sd.load(folder := written("hybrid", "int4"), **place), dequantized(folder)
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(exact, config).save_pretrained(tmp_path, save_embedding_layers=False)
    model = peft.PeftModel.from_pretrained(model, tmp_path, is_trainable=True).eval()
    assert assert_generates(model, exact) in ("planned", "references")
    ids, name = torch.tensor([random_tokens(12)]), "model.layers.0.mlp.down_proj.lora_A.default.weight"
    for each in (model, exact):
        each(ids.to(each.device), labels=ids.to(each.device)).loss.backward()
    ours, theirs = model.get_base_model().get_parameter(name).grad.cpu(), exact.get_parameter(name).grad
    assert error(ours, theirs) < (1e-4 if place["device"] == "cpu" else 0.2)
    with pytest.raises(sd.UnsupportedError, match="merging an adapter"):
        model.merge_and_unload()


_PEAK = """
import re, sys, torch, specialized_decode as sd
def resident(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
small, large, device = sys.argv[1:]
sd.load(small, device)  # imports
before = resident("VmRSS")
sd.load(large, device)
print(torch.cuda.max_memory_allocated() if device == "cuda" else resident("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("layout", ["compressed-tensors", "awq"])
def test_loading_takes_little_more_memory_than_the_file(written, layout, place, tmp_path):
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 2048, "num_experts": 16}
    config = AutoConfig.for_model(**CONFIGS["experts"] | SIZES | sizes)
    random_model(config, torch.device(place["device"]), weight_format="int4").save_pretrained(tmp_path)
    if layout == "awq":  # random codes are as good in any order
        tensors, config = tensors_in(tmp_path), config_in(tmp_path)
        for name in [name.removesuffix(".weight_shape") for name in tensors if name.endswith("weight_shape")]:
            inputs = int(tensors.pop(f"{name}.weight_shape")[1])
            tensors[f"{name}.qweight"] = codes = tensors.pop(f"{name}.weight_packed").view(inputs, -1)
            tensors[f"{name}.scales"] = tensors.pop(f"{name}.weight_scale").T
            tensors[f"{name}.qzeros"] = codes[::128].clone()
        write(
            tmp_path,
            tensors,
            config | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}},
        )
    command = [sys.executable, "-c", _PEAK, written("experts", "int4"), tmp_path, place["device"]]
    peak = int(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    size = (tmp_path / "model.safetensors").stat().st_size
    assert size > 3e8 and 0.9 * size < peak < 1.05 * size + 1e8


@pytest.mark.parametrize(
    ("extra", "options", "cause"),
    [
        ("mtp.fc.weight", {}, r"holds mtp\.fc\.weight, which saving there would lose"),
        ("model.visual.norm.weight", {}, r"holds model\.visual"),
        (None, {"max_shard_size": "200KB"}, "would be left beside the new shards"),
    ],
)
@pytest.mark.parametrize("how", [None, "int4"])
def test_saving_that_would_spoil_a_folder_writes_nothing(
    plain, written, how, extra, options, cause, tmp_path
):
    source = written("hybrid", how) if how else plain("hybrid")
    tensors = tensors_in(source) | ({extra: torch.ones(2)} if extra else {})
    model = sd.load(write(tmp_path, tensors, config_in(source)), "cpu", draft=None)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    with pytest.raises(sd.InputError, match=cause):
        model.save_pretrained(tmp_path, **options)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before
    for _ in range(2):
        model.save_pretrained(tmp_path / "new", **options)


def test_shards_that_transformers_saved_over_a_single_file_never_load_the_old_weights(plain, tmp_path):
    folder = write(tmp_path, tensors_in(source := plain("llama")), config_in(source))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.model.norm.weight.data.add_(1)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    with pytest.raises(sd.InputError, match=r"both model\.safetensors and shards such as model-00001"):
        sd.load(tmp_path, "cpu")
    model.save_pretrained(tmp_path)  # removes the shards, and leaves their index
    assert torch.equal(sd.load(tmp_path, "cpu").model.norm.weight, model.model.norm.weight)


def test_an_index_may_name_the_single_file(plain, tmp_path):
    tensors = tensors_in(source := plain("llama"))
    save_file(
        {"mtp.fc.weight": torch.ones(2)}, write(tmp_path, tensors, config_in(source)) / "mtp.safetensors"
    )
    files = dict.fromkeys(tensors, "model.safetensors") | {"mtp.fc.weight": "mtp.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert torch.equal(sd.load(tmp_path, "cpu").model.norm.weight, tensors["model.norm.weight"])


def test_a_given_state_dict_is_what_is_saved(written, tmp_path):
    model = sd.load(written("experts", "gptq"), "cpu")
    state = {name: each.clone() for name, each in model.state_dict().items()}
    for name in ("norm.weight", "layers.1.self_attn.o_proj.scales", "layers.0.mlp.experts.down_proj_scales"):
        state[f"model.{name}"] *= 2
    model.save_pretrained(tmp_path, state_dict=state)
    saved = sd.load(tmp_path, "cpu").state_dict()
    assert saved.keys() == state.keys() and all(same_bits(saved[name], state[name]) for name in state)


@pytest.mark.parametrize(
    ("role", "value"), [("scales", None), ("codes", torch.ones(2)), ("weight", torch.ones(2))]
)
def test_a_state_dict_that_does_not_fit_is_refused_before_a_file_is_written(written, role, value, tmp_path):
    model, name = sd.load(written("hybrid", "int4"), "cpu"), f"model.layers.0.mlp.up_proj.{role}"
    state = {key: each for key, each in (model.state_dict() | {name: value}).items() if each is not None}
    with pytest.raises(sd.InputError, match=name):
        model.save_pretrained(tmp_path, state_dict=state)
    assert not [*tmp_path.iterdir()]


@pytest.mark.filterwarnings("ignore:target_parameters")
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "down_proj"]])
@pytest.mark.parametrize("kind", ["experts", "qwen3_moe"])
def test_an_adapter_passes_over_routed_experts(written, kind, targets):
    model = sd.load(written(kind, "int4"), "cpu", dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets))
    ids = torch.tensor([random_tokens(12)])
    model(ids, labels=ids).loss.backward()
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert trained and all(
        each.grad is not None and ".experts." not in name for name, each in trained.items()
    )


@pytest.mark.filterwarnings("ignore:target_parameters", "ignore:Unsupported layer type")
def test_an_adapter_for_routed_experts_is_refused(written, tmp_path):
    folder = written("experts", "int4")
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    peft.get_peft_model(dequantized(folder), config).save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(sd.UnsupportedError, match=r"experts\.lora_.* adapts routed experts"):
        peft.PeftModel.from_pretrained(sd.load(folder, "cpu"), tmp_path)
    with pytest.raises(sd.UnsupportedError, match=r"experts\.lora_.* adapts routed experts"):
        sd.load(folder, "cpu").load_adapter(str(tmp_path))


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_an_adapter_that_needs_a_tensor_is_told_why_there_is_none(written, options):
    model = sd.load(written("llama", "int4"), "cpu")
    with pytest.raises((sd.UnsupportedError, TypeError), match="a quantized weight is no tensor"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], **options))


def test_a_quantized_head_is_not_resized_and_nor_is_the_embedding(plain, tmp_path):
    model = sd.load(quantize(plain("llama"), tmp_path, "int4", plain=()), "cpu")
    before = model.model.embed_tokens.weight.clone()
    with pytest.raises(sd.UnsupportedError, match="a quantized LM head cannot be resized"):
        model.resize_token_embeddings(64)
    assert torch.equal(model.model.embed_tokens.weight, before)


def test_zero_points_are_not_saved_under_a_symmetric_config(written, tmp_path):
    model = sd.load(written("experts", "gptq with zeros"), "cpu")
    model.config.quantization_config["sym"] = True
    with pytest.raises(sd.UnsupportedError, match="has zero points, but"):
        model.save_pretrained(tmp_path)
