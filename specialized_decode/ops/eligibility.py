"""Whether a module can be read in place of being called. Each function gives the reason why not, or None.

No other code may assume that a module has a `.weight`.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..kernels._launching import is_aligned
from . import toolchain

_PACKED = {"qweight": "GPTQ- or AWQ-quantized", "weight_packed": "quantized with packed weights"}
_SCALES = (
    "weight_scale",
    "weight_scale_inv",
    "scales",
    "scale_weight",
    "gate_up_proj_scale_inv",
    "gate_up_proj_scale",
)
_EXPERT_LAYOUT = {"has_gate": True, "has_bias": False, "is_transposed": False, "is_concatenated": True}
_EXPERT_LAYOUT |= {"has_post_expert_norm": False, "_is_expert_parallel": False}
_OWN_GEMMS = ("_use_min_latency_gemm", "use_skinny_gemm")


class Transparent:
    """Marks a `forward` of ours that computes what the module's own does."""


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def device_refusal(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"it is on {device}, not on an NVIDIA GPU"
    fault = toolchain.cuda_fault(device)
    return str(fault) if fault else None


def step_refusal(device: torch.device) -> str | None:
    """Our own step needs Triton too."""
    if reason := device_refusal(device):
        return reason
    fault = toolchain.triton_fault(device) if device.type == "cuda" else None
    return str(fault) if fault else None


def activations_of(embedding: nn.Module, model: nn.Module) -> Tensor:
    """An empty tensor with the device and dtype of a model's activations.

    A quantized embedding may not show the dtype.
    """
    tensors = (*embedding.parameters(), *model.parameters())
    found = next(
        (each for each in tensors if each.is_floating_point() and each.element_size() > 1), tensors[0]
    )
    return torch.empty(0, device=found.device, dtype=found.dtype)


def placement_refusal(modules: Mapping[str, nn.Module], like: Tensor) -> str | None:
    """For a whole model, whose activations are as `like`. On a CPU any dtype will do."""
    for name, module in modules.items():
        for role, tensor in module._parameters.items():
            if tensor is not None and tensor.device != like.device:
                return f"{name}.{role} is on {tensor.device}, and the embedding on {like.device}"
    if like.device.type == "cpu":
        return None
    if like.dtype != torch.bfloat16:
        return device_refusal(like.device) or f"its weights are {name_of(like.dtype)}, not bfloat16"
    return step_refusal(like.device)


def tensor_refusal(tensor: object, role: str, dtypes: tuple[torch.dtype, ...]) -> str | None:
    if not isinstance(tensor, Tensor):
        return f"it has no {role}"
    # vLLM's parameter classes only add loaders; a subclass that takes over dispatch may hold anything.
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.layout != torch.strided:
        return f"its {role} is a {type(tensor).__name__}, not a plain tensor"
    if tensor.dtype not in dtypes:
        return f"its {role} is {name_of(tensor.dtype)}, not {' or '.join(map(name_of, dtypes))}"
    if not tensor.is_contiguous():
        return f"its {role} is not contiguous"
    return None


def alignment_refusal(tensor: Tensor, role: str) -> str | None:
    return None if is_aligned(tensor.view(-1), 8) else f"its {role} does not start on a 16-byte boundary"


def quantization_refusal(module: nn.Module) -> str | None:
    """It also finds an adapter's wrapper, whose `weight` is its base layer's."""
    for attribute, kind in _PACKED.items():
        if getattr(module, attribute, None) is not None:
            return f"it is {kind} (it has {attribute})"
    if scale := next((name for name in _SCALES if getattr(module, name, None) is not None), None):
        return f"it is quantized (it has {scale})"
    return "it is wrapped by an adapter (it has base_layer)" if hasattr(module, "base_layer") else None


def experts_refusal(module: nn.Module) -> str | None:
    odd = [name for name, usual in _EXPERT_LAYOUT.items() if getattr(module, name, usual) != usual]
    return f"its {odd[0]} is {getattr(module, odd[0])}" if odd else None


def embedding_refusal(module: nn.Module) -> str | None:
    if reason := quantization_refusal(module):
        return reason
    return None if getattr(module, "max_norm", None) is None else "it renormalizes its rows"


def linear_refusal(module: nn.Module, dtype: torch.dtype) -> str | None:
    """For `nn.Linear`, and for layers that call `quant_method.apply`."""
    if reason := quantization_refusal(module):
        return reason
    if _is_conv1d(module):
        return "it is a Conv1D, whose weight lies transposed"
    if hasattr(module, "parametrizations"):
        return "its weight is parametrized"
    weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
    if reason := tensor_refusal(weight, "weight", (dtype,)):
        return reason
    assert isinstance(weight, Tensor)
    if weight.dim() != 2:
        return f"its weight has {weight.dim()} dimensions, not 2"
    if any(getattr(module, flag, False) for flag in _OWN_GEMMS) or type(module).__name__ == "GateLinear":
        return "it has a low-latency GEMM of its own"
    if not calls_quant_method(module) and type(module).forward is not nn.Linear.forward:
        return f"it is a {type(module).__name__}, which is no nn.Linear or has a forward of its own"
    if bias is not None and (reason := tensor_refusal(bias, "bias", (dtype,))):
        return reason
    if bias is not None and (bias.shape != weight.shape[:1] or bias.device != weight.device):
        return "its bias does not match its weight"
    return None


def is_linear(module: nn.Module) -> bool:
    """Whether it is a linear layer of any kind, readable or not."""
    return (
        isinstance(module, nn.Linear) or _is_conv1d(module) or any(hasattr(module, name) for name in _PACKED)
    )


def _is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"


def calls_quant_method(module: nn.Module) -> bool:
    return callable(getattr(getattr(module, "quant_method", None), "apply", None))
