"""Causal attention over pages, a sequence at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..operands import PAGE, AttentionWeights, Norm, Pages, PrefillMetadata
from .glue import rms_norm, rotate, widen


def _turn(x: Tensor, norm: Norm | None, positions: Tensor, weights: AttentionWeights) -> Tensor:
    x = rms_norm(widen(x), norm) if norm else widen(x)
    angles = (positions[:, None, None].float() * weights.frequencies).to(x.dtype)
    return rotate(x, angles.cos() * weights.rotary_scale, angles.sin() * weights.rotary_scale)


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
) -> Tensor:
    dim = pages.keys.shape[3]
    window = weights.window or position + len(q)
    context = torch.arange(max(0, position - window + 1), position + len(q), device=q.device)
    old, new = context[: -len(q)], context[-len(q) :]
    heads = q.unflatten(1, (-1, 2 * dim if weights.gated else dim))
    query = _turn(heads[..., :dim], weights.q_norm, new, weights)
    key = _turn(k.unflatten(1, (-1, dim)), weights.k_norm, new, weights)

    def extended(pool: Tensor, own: Tensor) -> Tensor:
        own = own.to(pool.dtype)
        if write:
            pool[pages.table[slot, new // PAGE].long(), :, new % PAGE] = own
        return widen(torch.cat([pool[pages.table[slot, old // PAGE].long(), :, old % PAGE], own])).transpose(
            0, 1
        )[None]

    keys, values = extended(pages.keys, key), extended(pages.values, v.unflatten(1, (-1, dim)))
    visible = (context <= new[:, None]) & (context > new[:, None] - window)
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
