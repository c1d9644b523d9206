"""Copies sequences between transformers' `DynamicCache` and our slots.

In our pages a token's position is its index. A host's may be ahead or behind by a `shift`, as after an image. Rotary attention
sees only differences of position, so keys are turned back by that shift on the way in, and on by it on the way out.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import cache_utils

from ..operands import PAGE, AttentionWeights, GdnState, Pages, upload
from ..reference.glue import rotate
from ..runtime.engine import Engine
from ..spec import GdnSpec

_WHOLE_LAYERS = (cache_utils.DynamicLayer, type(None))  # a cache without a config adds its layers as they are written


def kind_refusal(cache: Any) -> str | None:
    if type(cache) is not cache_utils.DynamicCache:
        return f"its cache is a {type(cache).__name__}"
    return "its cache is offloaded" if cache.offloading else None


def cache_refusal(cache: Any, engine: Engine, batch: int) -> str | None:
    if reason := kind_refusal(cache):
        return reason
    mixers, past = engine.model.spec.mixers, cache.get_seq_length()
    if all(isinstance(spec, GdnSpec) for spec in mixers):
        return "it uses the cache of a model without attention"
    for index, spec in enumerate(mixers):
        layer = cache.layers[index] if index < len(cache.layers) else None
        if isinstance(spec, GdnSpec):
            fits = type(layer) is cache_utils.LinearAttentionLayer and not getattr(layer, "record_past", False)
            held = cache.layers[index].recurrent_states[0] if fits and past else None
            size = (batch, spec.value_heads, spec.key_dim, spec.value_dim)
        else:
            slides = type(layer) is cache_utils.DynamicSlidingWindowLayer and not getattr(layer, "record_past", False)
            fits = getattr(layer, "sliding_window", None) == spec.window if slides else type(layer) in _WHOLE_LAYERS
            columns = min(past, spec.window - 1) if slides else past
            held, size = getattr(layer, "keys", None), (batch, spec.kv_heads, columns, spec.head_dim)
        if not fits or (past and (held is None or held.shape != size or held.device != engine.sequences.device)):
            return f"layer {index} of its cache does not fit the model and the batch"
    return None


def _turned(keys: Tensor, shifts: Sequence[int], weights: Any) -> Tensor:
    """`keys` are [batch, heads, tokens, head dim]."""
    assert isinstance(weights, AttentionWeights)
    if not any(shifts):
        return keys
    wide = torch.promote_types(keys.dtype, torch.float32)
    angles = upload(shifts, keys.device).view(-1, 1, 1, 1) * weights.frequencies.double()
    return rotate(keys, angles.cos().to(wide), angles.sin().to(wide)).to(keys.dtype)


def _places(pages: Pages, slots: Sequence[int], lengths: Sequence[int], columns: int) -> tuple[Tensor, ...]:
    """For the last `columns` of sequences that are padded on the left: each token's row, column, page and offset."""
    positions = torch.tensor(lengths, device="cpu")[:, None] + torch.arange(-columns, 0, device="cpu")
    rows, at = (positions >= 0).nonzero(as_tuple=True)
    found = torch.stack([rows, at, torch.tensor(slots, device="cpu")[rows], positions[rows, at]]).to(pages.table.device)
    return found[0], found[1], pages.table[found[2], found[3] // PAGE], found[3] % PAGE


def read(cache: Any, engine: Engine, slots: Sequence[int], lengths: Sequence[int], shifts: Sequence[int]) -> None:
    """Fills empty slots with the last `lengths` tokens of each of the cache's rows."""
    sequences, places = engine.sequences, dict[int, tuple[Tensor, ...]]()  # by the columns that a layer has kept
    sequences.reserve(dict(zip(slots, lengths, strict=True)))
    index = upload(slots, sequences.device)
    for layer, state, held in zip(engine.model.layers, sequences.states(), cache.layers, strict=False):
        if isinstance(state, GdnState):
            assert state.conv is not None
            state.recurrent[index] = held.recurrent_states[0].mT.to(state.recurrent.dtype)
            state.conv[index] = held.conv_states[0][..., -state.conv.shape[2] :].to(state.conv.dtype)
        else:
            if (kept := held.keys.shape[2]) not in places:
                places[kept] = _places(state, slots, lengths, kept)
            rows, columns, page, offset = places[kept]
            keys = _turned(held.keys, [-shift for shift in shifts], layer.mixer)
            for pool, source in ((state.keys, keys), (state.values, held.values)):
                pool[page, :, offset] = source[rows, :, columns].to(pool.dtype)
    sequences.lengths.update(zip(slots, lengths, strict=True))


def extend(cache: Any, engine: Engine, slots: Sequence[int], lengths: Sequence[int], shifts: Sequence[int], count: int) -> None:
    """Appends the last `count` columns of sequences of those `lengths`, and replaces the GDN state. Padding becomes zeros."""
    index, places = upload(slots, engine.sequences.device), None
    for number, (layer, state) in enumerate(zip(engine.model.layers, engine.sequences.states(), strict=True)):
        if isinstance(state, GdnState):
            assert state.conv is not None
            width = state.conv.shape[2] + 1  # the host keeps one input more, which it never reads
            inputs = F.pad(state.conv[index], (1, 0))[..., -count:]
            cache.update_conv_state(inputs, number, conv_kernel_size=width)
            cache.update_recurrent_state(state.recurrent[index].mT.contiguous(), number)
            if (seen := getattr(cache.layers[number], "cumulative_length_linear", None)) is not None:
                seen.add_(count - inputs.shape[2])
        else:
            rows, columns, page, offset = places = places or _places(state, slots, lengths, count)
            keys, values = (pool.new_zeros(len(slots), pool.shape[1], count, pool.shape[3]) for pool in state[:2])
            keys[rows, :, columns], values[rows, :, columns] = state.keys[page, :, offset], state.values[page, :, offset]
            cache.update(_turned(keys, shifts, layer.mixer), values, number)
