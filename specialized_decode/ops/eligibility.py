"""Checks that a module can be read in place of being called. Each check raises `UnsupportedError`.

No other code may assume that a module has a `.weight`.
"""

from collections.abc import Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from ..errors import UnsupportedError
from ..formats.quantized import SCALE_TYPES
from ..kernels._launching import is_aligned
from . import toolchain

LOAD = "load the checkpoint with sd.load"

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


def check_device(device: torch.device) -> None:
    """Checks that our CUDA kernels run on the device."""
    if device.type != "cuda" or torch.version.hip:
        raise UnsupportedError(f"it is on {device}, not on an NVIDIA GPU")
    toolchain.check_cuda(device)


def check_step_device(device: torch.device) -> None:
    """Checks that our own step runs on the device, for which it needs Triton too."""
    check_device(device)
    if device.type == "cuda":
        toolchain.check_triton(device)


def activations_of(embedding: nn.Module, model: nn.Module) -> Tensor:
    """An empty tensor with the device and dtype of a model's activations.

    A quantized embedding may not show the dtype.
    """
    tensors = chain(embedding.parameters(), model.parameters())
    found = next((each for each in tensors if each.is_floating_point() and each.element_size() > 1), None)
    found = [*embedding.parameters(), *model.parameters()][0] if found is None else found
    return torch.empty(0, device=found.device, dtype=found.dtype)


def check_placement(modules: Mapping[str, nn.Module], like: Tensor) -> None:
    """Checks the devices and the dtype of a whole model, whose activations are as `like`.

    On a CPU any dtype will do.
    """
    for name, module in modules.items():
        for role, tensor in module._parameters.items():
            if tensor is not None and tensor.device != like.device:
                raise UnsupportedError(
                    f"{name}.{role} is on {tensor.device}, and the embedding on {like.device}"
                )
    if like.device.type == "cpu":
        return
    if like.dtype not in (torch.bfloat16, torch.float16):
        check_device(like.device)
        raise UnsupportedError(f"its weights are {name_of(like.dtype)}, not bfloat16 or float16")
    check_step_device(like.device)


def check_tensor(tensor: object, role: str, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise UnsupportedError(f"it has no {role}")
    # vLLM's parameter classes only add loaders; a subclass that takes over dispatch may hold anything.
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.layout != torch.strided:
        raise UnsupportedError(f"its {role} is a {type(tensor).__name__}, not a plain tensor")
    if tensor.dtype not in dtypes:
        raise UnsupportedError(
            f"its {role} is {name_of(tensor.dtype)}, not {' or '.join(map(name_of, dtypes))}"
        )
    if not tensor.is_contiguous():
        raise UnsupportedError(f"its {role} is not contiguous")


def scale_dtype(tensor: object, role: str) -> str:
    """The name of the dtype of some scales, which must be one that the kernels read."""
    check_tensor(tensor, role, tuple(getattr(torch, name) for name in SCALE_TYPES))
    assert isinstance(tensor, Tensor)
    return name_of(tensor.dtype)


def check_alignment(tensor: Tensor, role: str) -> None:
    if not is_aligned(tensor.view(-1), 8):
        raise UnsupportedError(f"its {role} does not start on a 16-byte boundary")


def check_unquantized(module: nn.Module) -> None:
    """Checks that a module is neither quantized nor an adapter's wrapper, whose `weight` is
    its base layer's.
    """
    remedy = "" if calls_quant_method(module) else f"; {LOAD}"  # a serving engine has its own loader
    for attribute, kind in _PACKED.items():
        if getattr(module, attribute, None) is not None:
            raise UnsupportedError(f"it is {kind} (it has {attribute}){remedy}")
    if hasattr(module, "codes") and hasattr(module, "format"):
        raise UnsupportedError(f"it is quantized ({module.format})")
    if scale := next((name for name in _SCALES if getattr(module, name, None) is not None), None):
        raise UnsupportedError(f"it is quantized (it has {scale}){remedy}")
    if hasattr(module, "base_layer"):
        raise UnsupportedError("it is wrapped by an adapter (it has base_layer)")


def check_experts(module: nn.Module) -> None:
    check_unquantized(module)
    check_expert_layout(module)


def check_expert_layout(module: nn.Module) -> None:
    for name, usual in _EXPERT_LAYOUT.items():
        if (found := getattr(module, name, usual)) != usual:
            raise UnsupportedError(f"its {name} is {found}")


def check_embedding(module: nn.Module) -> None:
    check_unquantized(module)
    if getattr(module, "max_norm", None) is not None:
        raise UnsupportedError("it renormalizes its rows")


def check_linear(module: nn.Module, dtype: torch.dtype) -> None:
    """Checks that an `nn.Linear`, or a layer that calls `quant_method.apply`, is a plain GEMM in `dtype`."""
    check_unquantized(module)
    if _is_conv1d(module):
        raise UnsupportedError("it is a Conv1D, whose weight lies transposed")
    if hasattr(module, "parametrizations"):
        raise UnsupportedError("its weight is parametrized")
    weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
    check_tensor(weight, "weight", (dtype,))
    assert isinstance(weight, Tensor)
    if weight.dim() != 2:
        raise UnsupportedError(f"its weight has {weight.dim()} dimensions, not 2")
    if any(getattr(module, flag, False) for flag in _OWN_GEMMS) or type(module).__name__ == "GateLinear":
        raise UnsupportedError("it has a low-latency GEMM of its own")
    if not calls_quant_method(module) and type(module).forward is not nn.Linear.forward:
        raise UnsupportedError(
            f"it is a {type(module).__name__}, which is no nn.Linear or has a forward of its own"
        )
    if bias is not None:
        check_tensor(bias, "bias", (dtype,))
        if bias.shape != weight.shape[:1] or bias.device != weight.device:
            raise UnsupportedError("its bias does not match its weight")


def is_linear(module: nn.Module) -> bool:
    """Whether a module is a linear layer of any kind, readable or not."""
    return (
        isinstance(module, nn.Linear) or _is_conv1d(module) or any(hasattr(module, name) for name in _PACKED)
    )


def _is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"


def calls_quant_method(module: nn.Module) -> bool:
    return callable(getattr(getattr(module, "quant_method", None), "apply", None))
