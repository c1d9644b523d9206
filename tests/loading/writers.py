"""Has auto-round or ModelOpt write a checkpoint, in a process of its own, since both patch transformers.

Usage: python -m tests.loading.writers SOURCE FOLDER OPTIONS, the last in JSON.

Beside the checkpoint go its INT4 or NVFP4 weights, as the library's own dequantizer gives them.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from .checkpoints import DEQUANTIZED, PLAIN, config_in, tensors_in


def by_auto_round(source, folder, layout, **options):
    """It rounds to nearest, so it needs no data."""
    from auto_round import AutoRound

    AutoRound(
        AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16),
        AutoTokenizer.from_pretrained(source),
        iters=0,
        disable_opt_rtn=True,
        device_map="cpu",
        enable_torch_compile=False,
        ignore_layers=",".join(PLAIN),
        **options,
    ).quantize_and_save(str(folder), format=layout)
    folder = next(folder.rglob("config.json")).parent
    tensors, described = tensors_in(folder), config_in(folder)["quantization_config"]
    modules = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    roles = ("qweight", "qzeros", "scales")
    values = {name: _int4(*(tensors[f"{name}.{role}"] for role in roles), described) for name in modules}
    save_file(values, folder / DEQUANTIZED)


def _int4(codes, zeros, scales, described):
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    if described.get("packing_format", described["quant_method"]).endswith("awq"):
        return dequantize_gemm(codes, zeros, scales.float(), 4, described["group_size"]).T.contiguous()
    layer = QuantLinear(4, described["group_size"], 8 * len(codes), codes.shape[1], False)
    layer.qweight, layer.qzeros, layer.scales = codes, zeros, scales.float()
    return layer(torch.eye(8 * len(codes))).T.contiguous()


def by_modelopt(source, folder):
    """NVFP4 experts beside FP8 mixers, as in NVIDIA's releases."""
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model, recipe = AutoModelForCausalLM.from_pretrained(source), quantization.NVFP4_DEFAULT_CFG
    fp8 = {"num_bits": (4, 3), "axis": None}
    names = [f"*self_attn*{role}_quantizer" for role in ("weight", "input")]
    mixed = recipe["quant_cfg"] + [{"quantizer_name": name, "cfg": fp8} for name in names]
    quantization.quantize(model, recipe | {"quant_cfg": mixed}, lambda model: model(torch.arange(200)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    tensors, values = tensors_in(folder), {}
    for name in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        codes, scales = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"]
        if (overall := tensors.get(f"{name}.weight_scale_2")) is None:
            values[name] = codes.float() * scales
        else:
            matrix = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
            values[name] = matrix.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16})
    save_file(values, folder / DEQUANTIZED)


if __name__ == "__main__":
    options = json.loads(sys.argv[3])
    (by_auto_round if options else by_modelopt)(sys.argv[1], Path(sys.argv[2]), **options)
