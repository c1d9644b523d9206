"""Copies sequences between transformers' `DynamicCache` and our slots.

In our pages a token's position is its index. A host's may be ahead or behind by a `shift`, as after an image.
Rotary attention sees only differences of position, so keys are turned back by that shift on the way in, and
on by it on the way out.

The cache has a column for padding too. `kept` is [batch, columns] on the CPU, and true for the others.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from ...engine.model_runner import ModelRunner
from ...errors import UnsupportedError
from ...models.model import Model
from ...operands import PAGE, AttentionWeights, GdnState, Pages, upload
from ...reference.glue import rotate
from ...spec import AttentionSpec, GdnSpec
from .generation_code import check_cache_code

_Places = tuple[Tensor, ...]


def check_kind(cache: Any) -> None:
    if type(cache) is not cache_utils.DynamicCache:
        raise UnsupportedError(f"its cache is a {type(cache).__name__}")
    if any(getattr(layer, "record_past", False) for layer in cache.layers):
        raise UnsupportedError("its cache records its past")
    if cache.offloading:
        raise UnsupportedError("its cache is offloaded")
    check_cache_code(cache)


def check_fit(cache: Any, model: Model, batch: int, longest: int) -> None:
    """Checks that transformers' steps would compute what ours do, up to `longest` columns of this cache."""
    _check_numbering(cache, [layer.cache_index for layer in model.layers])
    if not any(isinstance(spec, AttentionSpec) for spec in model.spec.mixers):
        raise UnsupportedError("it uses the cache of a model without attention")
    past = int(cache.get_seq_length())
    for own, spec in zip(model.layers, model.spec.mixers, strict=True):
        index = own.cache_index
        # Without a config, a cache adds its layers as they are written.
        layer: Any = cache.layers[index] if index < len(cache.layers) else None
        if isinstance(spec, GdnSpec):
            fits = type(layer) is cache_utils.LinearAttentionLayer
            held = layer.recurrent_states[0] if fits and past else None
            size = (batch, spec.value_heads, spec.key_dim, spec.value_dim)
        else:
            slides = type(layer) is cache_utils.DynamicSlidingWindowLayer
            window = layer.sliding_window if slides else math.inf
            if window < min(spec.window or math.inf, longest):
                raise UnsupportedError(
                    f"its cache keeps a window of {window} in layer {index}, which has none; remove it "
                    "from the config"
                )
            fits = slides or type(layer) in (cache_utils.DynamicLayer, type(None))
            held, size = (
                getattr(layer, "keys", None),
                (batch, spec.kv_heads, int(min(past, window - 1)), spec.head_dim),
            )
        if not fits or (
            past and (held is None or held.shape != size or held.device != model.embedding.device)
        ):
            raise UnsupportedError(f"layer {index} of its cache does not fit the model and the batch")


def _check_numbering(cache: Any, indices: Sequence[Any]) -> None:
    """transformers asks each kind's first layer for the length, and the last GDN layer for its state."""
    kinds = [type(layer) for layer in cache.layers]
    asked = {0, *map(kinds.index, kinds)}
    asked.update([index for index, kind in enumerate(kinds) if kind is cache_utils.LinearAttentionLayer][-1:])
    room = len(kinds) if cache.layer_class_to_replicate is None else math.inf
    fits = all(isinstance(index, int) and 0 <= index < room for index in indices)
    if fits and len(set(indices)) == len(indices) and asked <= set(indices):
        return
    raise UnsupportedError(
        "its layers' layer_idx do not fit its cache; number them from 0, and set the config's layers to match"
    )


def _turned(keys: Tensor, shifts: Sequence[int], weights: Any) -> Tensor:
    """`keys` are [batch, heads, tokens, head dim]."""
    assert isinstance(weights, AttentionWeights)
    if not any(shifts):
        return keys
    wide = torch.promote_types(keys.dtype, torch.float32)
    angles = upload(shifts, keys.device).view(-1, 1, 1, 1) * weights.frequencies.double()
    return rotate(keys, angles.cos().to(wide), angles.sin().to(wide)).to(keys.dtype)


def _places(pages: Pages, slots: Sequence[int], kept: Tensor, columns: int) -> _Places:
    """For the tokens in the last `columns`: each one's row, column, page and offset."""
    positions = (kept.cumsum(1) - 1)[:, -columns:]
    rows, at = kept[:, -columns:].nonzero(as_tuple=True)
    found = torch.stack([rows, at, torch.tensor(slots, device="cpu")[rows], positions[rows, at]]).to(
        pages.table.device
    )
    return found[0], found[1], pages.table[found[2], found[3] // PAGE], found[3] % PAGE


def write_pages(
    pages: Pages, held: Sequence[Tensor], slots: Sequence[int], kept: Tensor, places: _Places | None = None
) -> None:
    """`held` are the keys and the values of the last columns, each [batch, heads, columns, head dim]."""
    rows, columns, page, offset = places or _places(pages, slots, kept, held[0].shape[2])
    for pool, source in zip(pages[:2], held, strict=True):
        pool[page, :, offset] = source[rows, :, columns].to(pool.dtype)


def read_pages(
    pages: Pages, slots: Sequence[int], kept: Tensor, count: int, places: _Places | None = None
) -> tuple[Tensor, Tensor]:
    """The keys and the values of the last `count` columns. Padding becomes zeros."""
    rows, columns, page, offset = places or _places(pages, slots, kept, count)
    keys, values = (pool.new_zeros(len(slots), pool.shape[1], count, pool.shape[3]) for pool in pages[:2])
    keys[rows, :, columns], values[rows, :, columns] = (pool[page, :, offset] for pool in pages[:2])
    return keys, values


def read(cache: Any, runner: ModelRunner, slots: Sequence[int], kept: Tensor, shifts: Sequence[int]) -> None:
    """Fills empty slots with the cache's rows."""
    sequences, places = runner.cache, dict[int, _Places]()  # by the columns that a layer still has
    lengths = dict(zip(slots, kept.sum(1).tolist(), strict=True))
    sequences.reserve(lengths)
    index = upload(slots, sequences.device)
    for layer, state in zip(runner.model.layers, sequences.states(), strict=True):
        held = cache.layers[layer.cache_index]
        if isinstance(state, GdnState):
            assert state.conv is not None
            state.recurrent[index] = held.recurrent_states[0].mT.to(state.recurrent.dtype)
            state.conv[index] = held.conv_states[0].to(state.conv.dtype)
        else:
            if (count := held.keys.shape[2]) not in places:
                places[count] = _places(state, slots, kept, count)
            keys = _turned(held.keys, [-shift for shift in shifts], layer.mixer)
            write_pages(state, (keys, held.values), slots, kept, places[count])
    sequences.lengths.update(lengths)


def extend(
    cache: Any, runner: ModelRunner, slots: Sequence[int], kept: Tensor, shifts: Sequence[int], count: int
) -> None:
    """Appends the last `count` columns, and replaces the GDN state."""
    index, places = upload(slots, runner.cache.device), None
    for layer, state in zip(runner.model.layers, runner.cache.states(), strict=True):
        number = layer.cache_index
        if isinstance(state, GdnState):
            assert state.conv is not None
            inputs = state.conv[index]
            cache.update_conv_state(inputs, number, conv_kernel_size=state.conv.shape[2])
            cache.update_recurrent_state(state.recurrent[index].mT.contiguous(), number)
            if (seen := getattr(cache.layers[number], "cumulative_length_linear", None)) is not None:
                seen.add_(count - inputs.shape[2])
        else:
            places = places or _places(state, slots, kept, count)
            keys, values = read_pages(state, slots, kept, count, places)
            cache.update(_turned(keys, shifts, layer.mixer), values, number)
