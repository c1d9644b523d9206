"""Finds the BF16 autocast that a call brings along, as against that in the model's own `forward`."""

import contextlib
import inspect
from typing import Any

import torch

from .families import is_a, layers_of_wrapping
from .proof.code import UnprovenError
from .proof.watch import Reads
from .proof.wrappers import autocast_of


def is_fp32_under_bf16_autocast(model: Any) -> bool:
    """By this thread's autocast, or by that of the `PeftModel` through which the model is being called.

    A trainer wraps only the outermost `forward`. Its rollouts are meant to be that forward's.
    """
    if not (torch._C._is_any_autocast_enabled() or "peft_config" in vars(model)):
        return False
    if model.dtype != torch.float32:
        return False
    if torch.is_autocast_enabled(kind := model.device.type):
        return torch.get_autocast_dtype(kind) == torch.bfloat16
    return _has_bf16_autocast(_calling_peft_model(model))


def as_its_forward(model: Any) -> contextlib.AbstractContextManager[object]:
    """The BF16 autocast in the `forward` of a `PeftModel` around FP32 weights, for what passes that over."""
    *outers, inner = layers_of_wrapping(model)
    is_on = any(map(_has_bf16_autocast, outers)) and inner.dtype == torch.float32
    return torch.autocast(inner.device.type, torch.bfloat16) if is_on else contextlib.nullcontext()


def _has_bf16_autocast(outer: Any) -> bool:
    with contextlib.suppress(UnprovenError):
        return is_a(outer, "peft", "PeftModel") and autocast_of(outer, Reads()) == torch.bfloat16
    return False


def _calling_peft_model(model: Any) -> Any:
    """Nothing leads from a model to the `PeftModel` around it, but the call's stack."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "generate" and frame.f_globals.get("__name__") == "peft.peft_model":
            outer: Any = frame.f_locals.get("self")
            is_around = is_a(outer, "peft", "PeftModel") and vars(outer.get_base_model()) is vars(model)
            return outer if is_around else None
    return None
