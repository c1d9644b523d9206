"""Linear modules that compressed-tensors holds in their compressed form.

Such a module cannot be called: its `forward` needs the weight that a hook on the whole model expands, at the
first call of the model's own `forward`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from ...errors import UnsupportedError
from ...formats import Fp8, Int4, Nvfp4, Quantized
from ...ops import eligibility
from ..proof.judge import Judge
from ..proof.source import identity_of
from ..proof.wrappers import active_hooks

_FORWARD = "set_forward_quantized.<locals>.quantized_forward"
_EXPANDING = "ModelCompressor.add_decompress_hook.<locals>.ct_decompress_hook"
_FP8_SCALES = {"block": (128, True), "channel": (1, False), "tensor": (None, False)}


def is_compressed(module: nn.Module) -> bool:
    return vars(module).get("quantization_status") == "compressed" and "quantization_scheme" in vars(module)


def check_unexpanded(modules: Iterable[nn.Module]) -> None:
    if any(vars(module).get("quantization_status") == "decompressed" for module in modules):
        raise UnsupportedError(
            f"compressed-tensors expanded its weights when the model's forward ran; {eligibility.LOAD}"
        )


def uncallable(called: Mapping[str, nn.Module]) -> dict[str, str]:
    """Gives a reason for each of these modules that cannot be called."""
    reason = f"it would have to be called, which compressed-tensors' modules cannot be; {eligibility.LOAD}"
    return {name: reason for name, module in called.items() if is_compressed(module)}


def only_expands(model: nn.Module) -> bool:
    """Whether a model has no hook but the one that expands its weights, which changes no logit."""
    return all(_is(hook, _EXPANDING) for hook in active_hooks(model))


def format_of(module: Any, judge: Judge) -> tuple[Quantized, tuple[str, ...]]:
    """A module's format, and the names of its tensors."""
    own, reads = vars(module), judge.reads
    judge.check_stand_in(module, "Linear", wrapped=True)
    forward = own.get("forward")
    if not _is(getattr(forward, "__func__", None), _FORWARD) or forward.__self__ is not module:
        raise UnsupportedError("its forward is not that of compressed-tensors")
    reads.entry(own, "quantization_status")
    reads.members(vars(scheme := reads.entry(own, "quantization_scheme")))
    if scheme.weights is None or scheme.output_activations is not None:
        raise UnsupportedError(
            "its outputs are quantized" if scheme.weights else "only its inputs are quantized"
        )
    reads.members(vars(weights := scheme.weights))
    if getattr(module, "weight_g_idx", None) is not None:
        raise UnsupportedError("its columns are in act-order")
    kind = weights.type, weights.num_bits, weights.strategy
    if kind == ("float", 4, "tensor_group") and weights.group_size == 16 and weights.symmetric:
        return Nvfp4(divides=True), ("weight_packed", "weight_scale", "weight_global_scale")
    if kind == ("int", 4, "group") and weights.group_size in Int4.GROUPS:
        roles = ("weight_packed", "weight_scale", *["weight_zero_point"] * (not weights.symmetric))
        return Int4(weights.group_size, not weights.symmetric, _scale_dtype(module)), roles
    is_square = weights.strategy != "block" or list(weights.block_structure) == [128, 128]
    if kind[:2] == ("float", 8) and weights.strategy in _FP8_SCALES and is_square and weights.symmetric:
        return Fp8(*_FP8_SCALES[weights.strategy], _scale_dtype(module)), ("weight", "weight_scale")
    shown = [getattr(each, "value", each) for each in kind]
    size = f" of {size}" if (size := weights.group_size or weights.block_structure) else ""
    raise UnsupportedError(f"our kernels do not read its {shown[0]}{shown[1]} weights by {shown[2]}{size}")


def _scale_dtype(module: Any) -> str:
    return eligibility.scale_dtype(getattr(module, "weight_scale", None), "weight_scale")


def _is(function: object, name: str) -> bool:
    identity = identity_of(function, "compressed_tensors")
    return identity is not None and identity[1] == name
