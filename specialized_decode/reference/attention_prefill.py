"""Causal attention over pages, a sequence at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..operands import AttentionWeights, Norm, Pages, PrefillMetadata
from .glue import rms_norm, rotate, widen


def _turn(
    x: Tensor, norm: Norm | None, positions: Tensor, weights: AttentionWeights, cos_sin: Tensor | None
) -> Tensor:
    x = rms_norm(widen(x), norm) if norm else widen(x)
    if cos_sin is not None:
        return rotate(x, *cos_sin[:, None].to(x.dtype).chunk(2, dim=-1))
    angles = (positions[:, None, None].float() * weights.frequencies).to(x.dtype)
    return rotate(x, angles.cos() * weights.rotary_scale, angles.sin() * weights.rotary_scale)


def append(
    k: Tensor, v: Tensor, weights: AttentionWeights, pages: Pages, slots: Tensor, positions: Tensor
) -> None:
    """Writes each token's key and value to its page."""
    for pool, own in zip(pages, _new_entries(k, v, weights, pages, positions, None), strict=False):
        pool[_places(pages, slots, positions)] = own


def _places(pages: Pages, slots: Tensor | int, positions: Tensor) -> tuple[Tensor, slice, Tensor]:
    size = pages.keys.shape[2]
    return pages.table[slots, positions // size].long(), slice(None), positions % size


def _new_entries(
    k: Tensor, v: Tensor, weights: AttentionWeights, pages: Pages, positions: Tensor, cos_sin: Tensor | None
) -> tuple[Tensor, Tensor]:
    keys, values = (each.unflatten(1, (-1, pages.keys.shape[3])) for each in (k, v))
    keys = _turn(keys, weights.k_norm, positions, weights, cos_sin)
    return keys.to(pages.keys.dtype), values.to(pages.values.dtype)


def run_sequence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: AttentionWeights,
    pages: Pages,
    slot: int,
    position: int,
    *,
    write: bool = True,
    cos_sin: Tensor | None = None,
) -> Tensor:
    dim = pages.keys.shape[3]
    window = weights.window or position + len(q)
    first = max(min(weights.first_seen, position), position - window + 1)
    context = torch.arange(first, position + len(q), device=q.device)
    old, new = context[: -len(q)], context[-len(q) :]
    heads = q.unflatten(1, (-1, 2 * dim if weights.gated else dim))
    query = _turn(heads[..., :dim], weights.q_norm, new, weights, cos_sin)

    def extended(pool: Tensor, own: Tensor) -> Tensor:
        if write:
            pool[_places(pages, slot, new)] = own
        held = pool[_places(pages, slot, old)]
        return widen(torch.cat([held, own])).transpose(0, 1)[None]

    keys, values = map(extended, pages[:2], _new_entries(k, v, weights, pages, new, cos_sin))
    visible = (context <= (new[:, None] if weights.causal else new[-1])) & (context > new[:, None] - window)
    out = F.scaled_dot_product_attention(
        query.transpose(0, 1)[None], keys, values, visible, scale=weights.scale, enable_gqa=True
    )
    out = out[0].transpose(0, 1)
    if weights.gated:
        out = out * widen(heads[..., dim:]).sigmoid()
    return out.flatten(1).to(q.dtype)


def attention_prefill(
    q: Tensor, k: Tensor, v: Tensor, weights: AttentionWeights, pages: Pages, segments: PrefillMetadata
) -> Tensor:
    out = q.new_zeros(len(q), q.shape[1] // (2 if weights.gated else 1))
    for start, length, position, slot, write_slot in segments.all:
        own = slice(start, start + length)
        out[own] = run_sequence(q[own], k[own], v[own], weights, pages, slot, position, write=write_slot >= 0)
    return out
