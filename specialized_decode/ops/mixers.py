"""The token mixers of our own step: one token a sequence (`Rows`), or packed tokens of any length (`Segments`)."""

import torch
from torch import Tensor

from ..kernels import attention_decode, attention_prefill, gdn_decode, gdn_prefill
from ..operands import AttentionWeights, GdnState, GdnWeights, Pages, Rows, Segments
from ..reference import attention_decode as plain_attention_decode
from ..reference import attention_prefill as plain_attention_prefill
from ..reference import gdn_decode as plain_gdn_decode
from ..reference import gdn_prefill as plain_gdn_prefill
from ..spec import AttentionSpec, GdnSpec


def misfit(spec: AttentionSpec | GdnSpec) -> str | None:
    if isinstance(spec, GdnSpec):
        return gdn_decode.misfit(spec.key_dim, spec.value_dim)
    return attention_decode.misfit(spec.head_dim)


def mix(
    inputs: tuple[Tensor, ...], weights: AttentionWeights | GdnWeights, state: Pages | GdnState, batch: Rows | Segments
) -> Tensor:
    """`inputs` are q, k, v for attention and qkv, a, b, z for GDN."""
    if isinstance(weights, GdnWeights):
        assert isinstance(state, GdnState)
        return _gdn(inputs, weights, state, batch)
    assert isinstance(state, Pages)
    q, k, v = inputs
    if isinstance(batch, Segments):
        return (attention_prefill if q.is_cuda else plain_attention_prefill).attention_prefill(q, k, v, weights, state, batch)
    return (attention_decode if q.is_cuda else plain_attention_decode).attention_decode(q, k, v, weights, state, batch)


def _gdn(inputs: tuple[Tensor, ...], weights: GdnWeights, state: GdnState, batch: Rows | Segments) -> Tensor:
    qkv, a, b, z = inputs
    if isinstance(batch, Segments):
        return (gdn_prefill if qkv.is_cuda else plain_gdn_prefill).gdn_prefill(qkv, a, b, z, weights, state, batch)
    out = torch.empty_like(z, memory_format=torch.contiguous_format)
    if qkv.is_cuda:
        gdn_decode.gdn_decode(qkv, a, b, z, weights, state, batch.slots, batch.slots, out, chained=True)
    else:
        plain_gdn_decode.gdn_decode(qkv, a, b, z, weights, state, batch.slots, batch.slots, out)
    return out
