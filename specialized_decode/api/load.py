"""`load`: an accelerated model from a checkpoint, whose quantized weights stay quantized."""

import os
from typing import Any

import torch

from ..errors import InputError
from ..planner.step_planning import PlanArgument
from ..tools import loading
from ..tools.drafters import DraftOption, check_option
from .accelerate import accelerate

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def load(
    name_or_folder: str | os.PathLike[str],
    device: str | int | torch.device | None = None,
    draft: DraftOption = "auto",
    *,
    dtype: torch.dtype | None = None,
    plan: PlanArgument = None,
    strict: bool = False,
    pack_weights: bool = False,
    pure: bool = False,
) -> Any:
    """Loads a plain, FP8, INT4 or NVFP4 checkpoint as a transformers model, and accelerates it.

    The device is the current GPU if there is one. `dtype` is that of the activations and of the weights that
    are not quantized; by default it is the config's. The other options are those of `accelerate`.

    What our kernels cannot run raises `UnsupportedError`, and a damaged checkpoint `InputError`.
    """
    if not isinstance(name_or_folder, str | os.PathLike) or not (name := os.fsdecode(name_or_folder)):
        raise InputError(f"name_or_folder must be a hub name or a folder, not {name_or_folder!r:.60}")
    if dtype is not None and dtype not in _DTYPES:
        raise InputError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, not {dtype!r:.40}")
    if loading.is_shapes_only(name):
        raise InputError(f"{name} is a preset or a single file; give a checkpoint's folder or hub name")
    check_option(draft)
    model = loading.load_model(name, _device(device), dtype=dtype, lenient=False)
    return accelerate(model, plan, strict, draft=draft, pack_weights=pack_weights, pure=pure)


def _device(given: str | int | torch.device | None) -> torch.device:
    if given is None:
        return loading.default_device()
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except (RuntimeError, TypeError):
        raise InputError(f'device must be one device, such as "cuda:0" or "cpu", not {given!r:.40}') from None
    if device.type == "cpu":
        return device
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device must be the CPU or one of {torch.cuda.device_count()} GPUs, not {device}")
    return loading.default_device() if device.index is None else device
