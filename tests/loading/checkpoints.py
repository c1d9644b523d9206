"""Quantized checkpoints that other libraries write at test time, and their weights as those read them."""

import copy
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from ..models import WHOLE_PANELS, make_model, word_tokenizer

SIZES = WHOLE_PANELS | {  # auto-round wants whole groups
    "num_attention_heads": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
PLAIN = ("in_proj_a", "in_proj_b", "in_proj_ba", "shared_expert_gate", "lm_head")
DEQUANTIZED = "dequantized.tensors"
_INT4 = {"scheme": "W4A16"}
IN_A_PROCESS = {  # the options of writers.py
    "gptq": _INT4 | {"layout": "auto_gptq"},
    "gptq with zeros": _INT4 | {"layout": "auto_gptq", "sym": False, "group_size": 32},
    "awq": _INT4 | {"layout": "auto_awq", "sym": False},
    "auto-round": _INT4 | {"layout": "auto_round", "group_size": 64, "disable_model_free": True},
    "auto-round as compressed": _INT4 | {"layout": "llm_compressor"},
    "fp8": {"scheme": "FP8_BLOCK", "layout": "fp8"},
    "modelopt": {},
}
COMPRESSED = {  # compressed-tensors' preset, and changes to its weights
    "int4": ("W4A16", {}),
    "int4 with zeros": ("W4A16_ASYM", {"group_size": 32}),
    "fp8 by block": ("FP8_BLOCK", {}),
    "fp8 by channel": ("FP8_DYNAMIC", {}),
    "fp8 by tensor": ("FP8", {}),
    "nvfp4": ("NVFP4", {}),
    "int8": ("W8A16", {}),
}


def save_plain(folder, kind, **changes):
    make_model(kind, dtype=torch.bfloat16, **SIZES | changes).save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


def tensors_in(folder):
    return {
        name: tensor.clone()
        for path in sorted(Path(folder).glob("*.safetensors"))
        for name, tensor in load_file(path).items()
    }


def config_in(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def write(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def quantize(source, folder, how, **options):
    if how not in [*IN_A_PROCESS]:
        return by_compressed_tensors(source, folder, how, **options)
    arguments = [Path(source).resolve(), folder, json.dumps(IN_A_PROCESS[how] | options)]
    done = subprocess.run(
        [sys.executable, "-m", f"{__package__}.writers", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return next(folder.rglob("config.json")).parent


def by_compressed_tensors(source, folder, how, plain=PLAIN, **changes):
    """Quantizes a file's matrices, whatever its model. `how` may give a scheme for each of some patterns."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        preset_name_to_scheme,
    )

    tensors, tree = tensors_in(source), nn.Module()
    for name in [name for name, each in tensors.items() if each.dim() == 2 and name.endswith(".weight")]:
        if not re.search(r"embed_tokens|visual|mlp\.gate\.", name):
            _plant(tree, name.removesuffix(".weight"), tensors.pop(name))
    groups = {}
    for target, each in ({"Linear": how} if isinstance(how, str) else how).items():
        groups[f"group_{len(groups)}"] = scheme = preset_name_to_scheme(COMPRESSED[each][0], [target])
        scheme.weights = scheme.weights.model_copy(update=COMPRESSED[each][1] | changes)
    ignore = [f"re:.*{name}$" for name in plain]
    apply_quantization_config(tree, QuantizationConfig(config_groups=groups, ignore=ignore))
    for module in tree.modules():
        if hasattr(module, "quantization_scheme"):
            _calibrate(module)
    (compressor := ModelCompressor.from_pretrained_model(tree)).compress_model(tree)
    compressor.update_config(write(folder, tensors | tree.state_dict(), config_in(source)))
    return folder


def _plant(tree, name, weight):
    *parents, last = name.split(".")
    for parent in parents:
        if parent not in tree._modules:
            tree.add_module(parent, nn.Module())
        tree = tree._modules[parent]
    tree.add_module(last, nn.Linear(*weight.shape[::-1], bias=False, device="meta"))
    tree._modules[last].weight = nn.Parameter(weight, requires_grad=False)


def _calibrate(module):
    """Gives a module the scales for the range of each of its blocks."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weights, weight = module.quantization_scheme.weights, module.weight
    rows, columns = weights.block_structure or (1, weights.group_size or weight.shape[1])
    block = weight.shape if weights.strategy == "tensor" else (rows, columns)
    low, high = (
        sign * nn.functional.max_pool2d(sign * weight[None].float(), block, ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    overall = None
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.data.copy_(overall := generate_gparam(low.min(), high.max()))
    scale, zero_point = calculate_qparams(low, high, weights, overall)
    module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
    module.weight_zero_point.data.copy_(zero_point.view_as(module.weight_zero_point))
    for name, parameter in module.named_parameters():
        if name.startswith("input_"):
            parameter.data.fill_(0.25 if name.endswith("scale") else 0)


def as_modelopt(source, folder):
    """ModelOpt's names and config file, for the FP8 and NVFP4 tensors that compressed-tensors wrote."""
    tensors, config, layers = tensors_in(source), config_in(source), {}
    for name in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        layers[name] = {"quant_algo": "FP8"}
        if f"{name}.weight_packed" in tensors:
            layers[name] = {"quant_algo": "NVFP4", "group_size": 16}
            tensors[f"{name}.weight"] = tensors.pop(f"{name}.weight_packed")
            tensors[f"{name}.weight_scale_2"] = 1 / tensors.pop(f"{name}.weight_global_scale")[0]
            tensors[f"{name}.input_scale"] = 1 / tensors.pop(f"{name}.input_global_scale")[0]
        else:
            tensors[f"{name}.weight_scale"] = tensors[f"{name}.weight_scale"].float()[0]
        if name.endswith("k_proj"):
            tensors[f"{name}.k_scale"] = torch.tensor(0.5)
    del config["quantization_config"]
    described = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    content = json.dumps({"producer": {"name": "modelopt"}, "quantization": described})
    (write(folder, tensors, config) / "hf_quant_config.json").write_text(content)
    return folder


def dequantized(folder):
    """The model in FP32, with the weights that the libraries' own dequantizers give."""
    tensors, config = tensors_in(folder), config_in(folder)
    described = config.pop("quantization_config")
    ready = load_file(path) if (path := folder / DEQUANTIZED).exists() else {}
    ends = (".scales", ".weight_scale", ".weight_scale_inv")
    for module in [name.rpartition(".")[0] for name in tensors if name.endswith(ends)]:
        names = [name for name in tensors if name.startswith(f"{module}.") and not name.endswith(".bias")]
        own = {name.rpartition(".")[2]: tensors.pop(name) for name in names}
        values = ready[module] if module in ready else _by_compressed_tensors(own, module, described)
        tensors[f"{module}.weight"] = values.contiguous()
    config = AutoConfig.for_model(**config).get_text_config()
    config.tie_word_embeddings &= "lm_head.weight" not in tensors
    with torch.device("meta"):
        kind = type(AutoModelForCausalLM.from_config(copy.deepcopy(config)))
    return kind.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32)


def _by_compressed_tensors(own, module, described):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

    if described["quant_method"] == "fp8":
        scheme, name = preset_name_to_scheme("FP8_BLOCK", []), "float-quantized"
        own["weight_scale"] = own.pop("weight_scale_inv")
    else:
        groups = described["config_groups"].values()
        group = next(each for each in groups if any(_takes(target, module) for target in each["targets"]))
        scheme, name = QuantizationScheme(**group), group.get("format") or described["format"]
    if name == "nvfp4-pack-quantized":
        return _nvfp4(own, scheme)
    own["weight_scale"] = own["weight_scale"].float()
    return BaseCompressor.get_value_from_registry(name).decompress(own, scheme)["weight"]


def _nvfp4(own, scheme):
    """compressed-tensors' `decompress` would round to BF16."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    rows, half = own["weight_packed"].shape
    codes = unpack_fp4_from_uint8(own["weight_packed"], rows, 2 * half, torch.float32)
    scales, overall = own["weight_scale"].float(), own["weight_global_scale"]
    return dequantize(codes, scales, args=scheme.weights, global_scale=overall, dtype=torch.float32)


def _takes(target, module):
    return target in ("Linear", module) or (target.startswith("re:") and re.match(target[3:], module))
