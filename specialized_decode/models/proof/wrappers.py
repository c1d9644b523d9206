"""Recognizes, by their code, the wrappers and hooks that trainers leave on a model and that do not change its
logits.
"""

from types import MethodType
from typing import Any

import torch
from torch import nn

from .code import UnprovenError
from .source import closure_of, described, identity_of
from .watch import Reads

_AUTOCAST = ("torch.amp.autocast_mode", "autocast_decorator.<locals>.decorate_autocast")
_TO_FP32 = ("accelerate.utils.operations", "ConvertOutputsToFp32.__call__")
_WRAPPERS = {  # each with the variable that holds what it wraps
    _AUTOCAST: "func",
    ("accelerate.utils.operations", "convert_outputs_to_fp32.<locals>.forward"): "model_forward",
    (
        "trl.trainer.utils",
        "add_fused_lm_head.<locals>._fused_forward",
    ): "original_forward",  # idle without `fused_lm_head`
    ("torch._dynamo.eval_frame", "_TorchDynamoContext.__call__.<locals>.compile_wrapper"): "fn",
    ("torch._dynamo.external_utils", "wrap_inline.<locals>.inner"): "fn",
}
_IDLE_HOOKS = {  # the last of their qualified names
    "output_capturing_hook",  # stays behind once hidden states have been asked for
    "make_inputs_require_grads",  # for gradient checkpointing
    "make_inputs_require_grad",  # peft's
}


def autocast_of(model: nn.Module, reads: Reads) -> torch.dtype | None:
    """The dtype of the autocast that the wrappers of a model's `forward` turn on.

    Raises for one that is not known.
    """
    forward, own = reads.entry(vars(model), "forward"), reads.attribute(type(model), "forward")
    autocast = None
    while forward is not None and forward is not own:
        identity = identity_of(forward, "torch", "accelerate", "trl")
        if isinstance(forward, MethodType) and getattr(forward.__self__, "__dict__", None) is vars(model):
            forward = forward.__func__
        elif identity in _WRAPPERS:
            closure = closure_of(forward)
            if identity == _AUTOCAST:  # the innermost counts
                autocast = _dtype_of(closure["autocast_instance"], model)
            forward = closure.get(_WRAPPERS[identity], "")
        elif identity_of(type(forward).__call__, "accelerate") == _TO_FP32:
            forward = reads.entry(vars(forward), "model_forward")
        else:
            raise UnprovenError(f"its forward has been replaced by {described(forward)}")
    return autocast


def _dtype_of(autocast: Any, model: Any) -> torch.dtype | None:
    return autocast.fast_dtype if autocast._enabled and autocast.device == model.device.type else None


def active_hooks(module: nn.Module) -> list[Any]:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return [hook for hook in hooks if not _is_idle(hook)]


def _is_idle(hook: object) -> bool:
    identity = identity_of(hook, "transformers", "peft")
    return identity is not None and identity[1].rpartition(".")[2] in _IDLE_HOOKS
