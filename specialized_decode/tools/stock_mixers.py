"""The mixers as transformers runs them without extra packages: torch's own operations on a dense cache."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..operands import PAGE, AttentionWeights, GdnState, GdnWeights, Norm, Pages
from ..ops.mixers import separated
from ..reference.glue import rotate

StockMixer = Callable[..., Tensor]


def stock_mixer(weights: AttentionWeights | GdnWeights, state: Pages | GdnState, context: int) -> StockMixer:
    """A function of the mixer's inputs.

    Row i continues slot i, from a copy of `state`, at the position `context - 1`.
    """
    if isinstance(weights, GdnWeights):
        assert isinstance(state, GdnState)
        mix, held = _gdn(weights, state), state
        return (lambda qkvz, ba: mix(*separated(qkvz, ba, held))) if weights.interleaved else mix
    assert isinstance(state, Pages)
    return _attention(weights, state, context)


def _normed(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return F.rms_norm(x.float(), x.shape[-1:], norm.weight.float() + int(norm.offset), norm.eps).to(x.dtype)


def _gdn(weights: GdnWeights, state: GdnState) -> StockMixer:
    assert state.conv is not None and weights.conv_weight is not None
    recurrent, taps = state.recurrent.clone(), weights.conv_weight
    history = state.conv[..., 1:].clone()  # the oldest input is never read
    _, heads, value_dim, key_dim = recurrent.shape

    def mix(qkv: Tensor, a: Tensor, b: Tensor, z: Tensor) -> Tensor:
        window = torch.cat([history, qkv[..., None]], dim=2)
        history.copy_(window[..., 1:])
        x = (window * taps.float()).sum(2)
        x = F.silu(x if weights.conv_bias is None else x + weights.conv_bias)
        qk = F.normalize(x[:, : -heads * value_dim].unflatten(1, (2, -1, 1, key_dim)), dim=-1)
        q, k = qk.expand(-1, -1, -1, heads // qk.shape[2], -1).flatten(2, 3).unbind(1)
        recurrent.mul_(
            torch.exp(-weights.a_log.float().exp() * F.softplus(a.float() + weights.dt_bias))[..., None, None]
        )
        v = x[:, -heads * value_dim :].unflatten(1, (heads, -1, 1))
        recurrent.addcmul_((v - recurrent @ k[..., None]) * b.sigmoid()[..., None, None], k[:, :, None])
        out = _normed((recurrent @ q[..., None]).squeeze(3) * weights.scale, weights.norm)
        return (out.flatten(1) * F.silu(z)).to(z.dtype)

    return mix


def _attention(weights: AttentionWeights, pages: Pages, context: int) -> StockMixer:
    table, dim = pages.table[:, : -(-context // PAGE)], pages.keys.shape[3]
    seen = slice(max(0, context - (weights.window or context)), context)
    keys, values = (pool[table].transpose(1, 2).flatten(2, 3)[:, :, seen].contiguous() for pool in pages[:2])
    angles = (context - 1) * weights.frequencies
    cos, sin = ((each * weights.rotary_scale).to(keys.dtype) for each in (angles.cos(), angles.sin()))

    turned = partial(rotate, cos=cos, sin=sin)

    def mix(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads = q.unflatten(1, (-1, 2 * dim if weights.gated else dim))
        keys[:, :, -1], values[:, :, -1] = (
            turned(_normed(k.unflatten(1, (-1, dim)), weights.k_norm)),
            v.unflatten(1, (-1, dim)),
        )
        query = turned(_normed(heads[..., :dim], weights.q_norm))[:, :, None]
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = F.scaled_dot_product_attention(
                query, keys, values, scale=weights.scale, enable_gqa=True
            ).squeeze(2)
        return (out * heads[..., dim:].sigmoid() if weights.gated else out).flatten(1)

    return mix
