"""Reads peft's LoRA layers in place. What cannot be read raises `UnsupportedError`, and is then called."""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UnsupportedError
from ..kernels.lora import MAX_RANK
from ..operands import LowRank
from ..ops import eligibility
from .proof.judge import Judge
from .proof.source import identity_of

_FORWARD = ("peft.tuners.lora.layer", "Linear.forward")
_STATE = ("scaling", "lora_variant", "merged_adapters", "_active_adapter")  # changed in place
_TABLES = ("lora_A", "lora_B", "lora_dropout")
# All that the `forward` we know refers to. A release of peft that has more may compute something else.
_NAMES = {
    *_STATE,
    *_TABLES,
    *("base_layer", "disable_adapters", "merged", "unmerge", "active_adapters", "forward"),
    *("_check_forward_args", "_mixed_batch_forward", "_cast_input_dtype", "VARIANT_KWARG_KEYS"),
    *("pop", "keys", "weight", "dtype", "to"),
}


def is_lora(module: nn.Module) -> bool:
    return identity_of(type(module).forward, "peft") == _FORWARD


def base_of(module: Any) -> nn.Module:
    return module.base_layer if is_lora(module) else module


def term_of(module: Any, like: Tensor, judge: Judge) -> LowRank | None:
    """What a LoRA layer adds to its base layer's outputs now. `like` is as the activations."""
    judge.check_stand_in(module)
    if unknown := set(type(module).forward.__code__.co_names) - _NAMES:
        raise UnsupportedError(f"its LoRA has a {min(unknown)}, which we do not know")
    for name in _STATE:
        judge.reads.collection(vars(module), name)
    for name in _TABLES:
        judge.check_stand_in(getattr(module, name))
    if module.merged and module.disable_adapters:
        raise UnsupportedError("its adapters are merged and disabled, so its next call unmerges them")
    active = [name for name in module.active_adapters if name in module.lora_A]
    if module.merged or module.disable_adapters or not active:
        return None
    if len(active) > 1:
        raise UnsupportedError("it has several active adapters")
    (name,) = active
    if name in module.lora_variant:
        raise UnsupportedError(f"its adapter is a {type(module.lora_variant[name]).__name__}, not plain LoRA")
    _check_no_dropout(module.lora_dropout[name], judge)
    a, b = (_factor(getattr(module, role)[name], role, like, judge) for role in ("lora_A", "lora_B"))
    if a.dtype != b.dtype or len(a) != b.shape[1]:
        raise UnsupportedError("its lora_A and lora_B do not fit together")
    if not 0 < len(a) <= MAX_RANK:
        raise UnsupportedError(f"its adapter has rank {len(a)}, and the kernels take up to {MAX_RANK}")
    if not isinstance(scale := module.scaling[name], int | float):
        raise UnsupportedError("its scaling is not a Python number")
    return LowRank(a, b, scale)


def _check_no_dropout(module: Any, judge: Judge) -> None:
    judge.check_stand_in(module, "Identity", "Dropout")
    if judge.is_a(module, "Dropout") and module.training and module.p:
        raise UnsupportedError("its adapter is in training mode, with dropout; call eval()")


def _factor(module: Any, role: str, like: Tensor, judge: Judge) -> Tensor:
    judge.check_stand_in(module, "Linear")
    weight = getattr(module, "weight", None)
    eligibility.check_tensor(weight, role, tuple(dict.fromkeys([like.dtype, torch.float32])))
    assert isinstance(weight, Tensor)
    eligibility.check_linear(module, weight.dtype)
    if type(weight) not in (Tensor, nn.Parameter) or weight.device != like.device:
        raise UnsupportedError(f"its {role} is a {type(weight).__name__} on {weight.device}")
    if module.bias is not None:
        raise UnsupportedError(f"its {role} has a bias")
    if weight.is_cuda:
        eligibility.check_alignment(weight, role)
    return weight
