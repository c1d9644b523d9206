"""The count against the bytes of checkpoints that compressed-tensors and AutoRound write."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import specialized_decode as sd

from .configs import SMALL, build

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "moe_intermediate_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 512,
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": False,
}
# The embedding table, which is in no component, and what is not a weight or its scale.
UNCOUNTED = ("embed_tokens.weight", "weight_shape", "input_global_scale")


def stored(folder):
    tensors = (item for file in folder.glob("*.safetensors") for item in load_file(file).items())
    return sum(tensor.nbytes for name, tensor in tensors if not name.endswith(UNCOUNTED))


def counted(config, **options):
    """The bytes of all weights: without a context, a step of attention alone reads nothing else."""
    return sd.roofline(config, batch=1000, context=0, **options).to_dict()["total"]["read_bytes"]


def compress(folder, groups, ignore):
    """Has compressed-tensors write a Llama. `groups` are pairs of one of its presets and targets."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    model = build(SMALL["llama"] | SIZES, "cpu", dtype=torch.bfloat16)
    schemes = {
        f"group_{index}": quantization.preset_name_to_scheme(*group) for index, group in enumerate(groups)
    }
    config = quantization.QuantizationConfig(config_groups=schemes, ignore=ignore)
    quantization.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.fill_(1)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.parametrize(
    ("groups", "ignore"),
    [
        ([("FP8_DYNAMIC", ["re:.*self_attn.*_proj"]), ("NVFP4A16", [r"re:.*mlp\..*proj", "lm_head"])], []),
        (
            [
                ("W4A16", ["Linear"]),
                ("W8A16", ["re:model.layers.1.*proj"]),
                ("FP8_BLOCK", ["re:.*down_proj"]),
                ("W4A16_ASYM", ["model.layers.1.mlp.down_proj", "model.layers.2.self_attn.o_proj"]),
            ],
            ["lm_head", "re:.*k_proj"],
        ),
        ([("MXFP4A16", ["re:.*up_proj"]), ("MXFP8A16", ["re:.*q_proj"])], []),
    ],
)
def test_the_groups_of_compressed_tensors(tmp_path, groups, ignore):
    compress(tmp_path, groups, ignore)
    assert counted(tmp_path) == stored(tmp_path)


@pytest.mark.parametrize(("name", "preset"), [("int4", "W4A16"), ("nvfp4", "NVFP4A16")])
def test_an_assumed_format_is_the_size_that_compressed_tensors_writes(tmp_path, name, preset):
    compress(tmp_path, [(preset, ["Linear"])], ["lm_head"])
    assert counted(SMALL["llama"] | SIZES, format=name) == stored(tmp_path)


def quantize(source, out, layout, **options):
    from auto_round import AutoRound

    AutoRound(str(source), **options).quantize_and_save(str(out), layout)


def round_to_nearest(folder, scheme, layout, changes):
    """Has AutoRound write a model with experts, and returns the folder that it chose."""
    source = folder / "source"
    build(SMALL["qwen3_moe"] | SIZES, "cpu", dtype=torch.bfloat16).save_pretrained(source)
    words = Tokenizer(models.WordLevel({"a": 0}, "a"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    options = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu", "layer_config": changes}
    options["enable_torch_compile"] = False  # on torch 2.11 that fails, and leaves a layer unquantized
    # It replaces transformers' block of experts for the rest of its process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(quantize, source, folder / "out", layout, scheme=scheme, **options).result()
    return next((folder / "out").rglob("config.json")).parent


CHANGES = {
    "model.layers.0.self_attn.q_proj": {"bits": 8},
    "k_proj": {"bits": 16},
    "model.layers.1.mlp.experts.2.down_proj": {"bits": 2, "group_size": 32},
}


@pytest.mark.parametrize(
    ("scheme", "layout", "key", "changes"),
    [
        (
            "W4A16",
            "auto_round",
            "extra_config",
            CHANGES | {".*2.mlp.*": {"bits": 8}, "lm_head": {"bits": 8}},
        ),
        ("MXFP4", "auto_round", "extra_config", {"k_proj": {"bits": 16}}),
        ("W4A16", "auto_gptq", "dynamic", CHANGES),
    ],
)
def test_the_mixes_of_auto_round(tmp_path, scheme, layout, key, changes):
    folder = round_to_nearest(tmp_path, scheme, layout, dict(changes))
    config = json.loads((folder / "config.json").read_text())
    assert config["quantization_config"][key]
    # On a CPU without BF16, AutoRound may leave the other weights in FP32, whatever its config says.
    dtype = load_file(folder / "model.safetensors")["model.norm.weight"].dtype
    assert counted(config | {"dtype": str(dtype).removeprefix("torch.")}) == stored(folder)


def test_assumed_fp8_is_the_size_that_auto_round_writes(tmp_path):
    """With its scales in FP32, as we assume them. Their dtype is the writer's choice."""
    folder = round_to_nearest(tmp_path, "FP8_BLOCK", "fp8", None)
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        save_file(tensors | {name: each.float() for name, each in tensors.items() if "scale" in name}, file)
    assert counted(SMALL["qwen3_moe"] | SIZES, format="fp8") == stored(folder)
