"""Reads what precedes the first new token from the inputs that transformers has prepared, and says who can
prefill it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...models.model import Model
from ...models.parts import FusedLinear
from ...models.proof.judge import CHECKPOINTING
from ...operands import GdnWeights
from . import caches
from .arguments import CACHE_NAMES, HOST_INPUTS

_PLAIN_INPUTS = {
    "attention_mask",
    "position_ids",
    "mm_token_type_ids",
    "use_cache",
    "logits_to_keep",
    *CACHE_NAMES,
}


@dataclass(frozen=True)
class Prompt:
    kept: Tensor  # [batch, width] on the CPU: false for padding
    past: int  # columns that the cache holds
    longest: int  # columns that the last step sees
    shifts: list[int]  # by how much each row's positions run ahead of its length
    by_host: bool  # transformers runs the prefill
    cache: Any  # None if `use_cache` is off
    hands_back: bool

    @property
    def width(self) -> int:
        return self.kept.shape[1]

    @property
    def lengths(self) -> list[int]:
        return self.kept.sum(1).tolist()


def read_prompt(
    ids: Tensor, inputs: dict[str, Any], given: dict[str, Any], config: Any, count: int, model: Model | None
) -> Prompt:
    """Of a call for `count` new tokens. `inputs` are what transformers made of the arguments `given`.

    `model` is None where the host's own step is captured. Raises `UnsupportedError` if the call must stay
    stock.
    """
    embeds = inputs.get("inputs_embeds")
    size = ids.shape if embeds is None else embeds.shape[:2]
    if ids.dim() != 2 or not all(size) or ids.is_floating_point():
        raise UnsupportedError("its input_ids are not a batch of tokens")
    cache = next((inputs[name] for name in CACHE_NAMES if inputs.get(name) is not None), None)
    if cache is not None:
        caches.check_kind(cache)
    is_given = any(given.get(name) is not None for name in CACHE_NAMES)
    past = int(cache.get_seq_length()) if is_given and cache is not None else 0
    kept = _kept(inputs, given, size, past)
    longest = kept.shape[1] + count - 1

    by_host = model is None or _needs_host(model, inputs, given, kept, past)
    hands_back = cache is not None and (is_given or config.return_dict_in_generate)
    if not inputs["use_cache"] and (by_host or hands_back):
        raise UnsupportedError("use_cache is off; pass use_cache=True")
    if (past or by_host) and config.prefill_chunk_size is not None:
        raise UnsupportedError("it uses prefill_chunk_size with a filled cache, embeddings or images")
    shifts = _shifts(inputs.get("position_ids"), kept, 1 if by_host else kept.shape[1] - past)
    prompt = Prompt(kept, past, longest, shifts, by_host, cache, hands_back)
    if model is not None:
        _check_steps(model, prompt)
    return prompt


def _kept(inputs: dict[str, Any], given: dict[str, Any], size: torch.Size, past: int) -> Tensor:
    # With a cache, the ids may be the new ones alone, but not the embeddings. The mask is always whole, if it
    # was kept.
    mask = inputs.get("attention_mask")
    whole = given.get("attention_mask") if mask is None else mask
    width = size[1] if whole is None else whole.shape[-1]
    if (
        width not in (size[1], size[1] + (past if inputs.get("inputs_embeds") is None else 0))
        or width <= past
    ):
        raise UnsupportedError("its attention_mask, ids and cache do not fit together")
    kept = torch.ones(size[0], width, device="cpu") if mask is None else mask.cpu()
    if kept.shape != (size[0], width) or not ((kept == 0) | (kept == 1)).all():
        raise UnsupportedError("its attention_mask is not of zeros and ones")
    if not kept[:, -1].all():
        raise UnsupportedError("its attention_mask ends in padding; pad on the left")
    return kept.bool()


def _has_gaps(kept: Tensor) -> bool:
    """Whether padding follows a token, as in the second turn of a batch."""
    return bool((kept[:, :-1] & ~kept[:, 1:]).any())


def _needs_host(model: Model, inputs: dict[str, Any], given: dict[str, Any], kept: Tensor, past: int) -> bool:
    """A hook must see the prompt as transformers lays it out.

    Padding, which we skip, may move transformers' GDN state.
    """
    further = (value for name, value in inputs.items() if name not in _PLAIN_INPUTS)
    if (
        model.calls.sees_batch
        or any(given.get(name) is not None for name in HOST_INPUTS)
        or any(map(_is_set, further))
    ):
        return True
    gdn = [layer for layer in model.layers if isinstance(layer.mixer, GdnWeights)]
    if not gdn or kept[:, past:].all():
        return False
    if past or _has_gaps(kept):
        return True
    # Padding enters as zeros, and a bias would make something of them.
    called = (
        module
        for layer in gdn
        if not isinstance(layer.mixer_in, FusedLinear)
        for module in layer.mixer_in.modules.values()
    )
    return (
        any(isinstance(layer.mixer, GdnWeights) and layer.mixer.conv_bias is not None for layer in gdn)
        or any(
            isinstance(layer.mixer_in, FusedLinear) and layer.mixer_in.projection.shape.bias for layer in gdn
        )
        or any(getattr(inner, "bias", None) is not None for module in called for inner in module.modules())
    )


def _is_set(value: object) -> bool:
    return len(value) > 0 if isinstance(value, dict) else value is not None and value is not False


def _shifts(positions: Tensor | None, kept: Tensor, fed: int) -> list[int]:
    """From the last `fed` columns."""
    if positions is None:
        return [0] * len(kept)
    rotary = (
        positions[..., -fed:].cpu().reshape(-1, positions.shape[-2], fed)[-3:]
    )  # an image's tokens have three positions
    ahead = rotary - (kept.cumsum(1) - 1)[:, -fed:]
    if ((ahead != ahead[:1, :, -1:]) & kept[:, -fed:]).any():
        raise UnsupportedError("its positions do not run on one by one")
    return ahead[0, :, -1].tolist()


def _check_steps(model: Model, prompt: Prompt) -> None:
    if prompt.cache is not None and any(layer.drops_cache for layer in model.layers):
        raise UnsupportedError(CHECKPOINTING)
    windows = [window for spec in model.spec.mixers if (window := getattr(spec, "window", 0))]
    if windows and prompt.longest > min(windows) and _has_gaps(prompt.kept):
        raise UnsupportedError("its attention_mask has gaps, which a sliding window counts")
    if model.rope is not None and prompt.longest + max(0, *prompt.shifts) > model.rope.fixed_until:
        if any(prompt.shifts):
            raise UnsupportedError(
                "its positions are not its tokens' indices, and its frequencies follow the length"
            )
        if prompt.cache is None:
            raise UnsupportedError("use_cache is off, and its frequencies follow the length")
    if prompt.cache is not None:
        caches.check_fit(prompt.cache, model, len(prompt.kept), prompt.longest)
