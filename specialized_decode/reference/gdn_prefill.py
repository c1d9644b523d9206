"""Gated DeltaNet as its recurrence, token by token."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..operands import GdnState, GdnWeights, PrefillMetadata
from .glue import rms_norm, widen


def run_sequence(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    z: Tensor | None,
    weights: GdnWeights,
    state: GdnState,
    read_slot: int,
    write_slot: int,
    steps: Tensor | None = None,
) -> Tensor:
    """`steps` takes a `PendingUpdate`'s."""
    x, tokens = widen(qkv), len(qkv)
    _, heads, value_dim, key_dim = state.recurrent.shape
    if weights.conv_weight is not None and state.conv is not None:
        width, history = weights.conv_weight.shape[1], state.conv.shape[2]
        inputs = torch.cat([state.conv[read_slot].to(x.dtype), x.T], dim=1)
        x = (inputs.unfold(1, width, 1)[:, -tokens:] * weights.conv_weight[:, None]).sum(-1).T
        x = F.silu(x if weights.conv_bias is None else x + weights.conv_bias)
        if write_slot >= 0:
            state.conv[write_slot] = inputs[:, tokens : tokens + history]

    qk, v = (
        x[:, : -heads * value_dim].unflatten(1, (2, -1, key_dim)),
        x[:, -heads * value_dim :].unflatten(1, (heads, -1)),
    )
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)
    q, k = qk.repeat_interleave(heads // qk.shape[2], dim=2).unbind(1)
    decay = torch.exp(-weights.a_log.to(x.dtype).exp() * F.softplus(a.to(x.dtype) + weights.dt_bias))
    beta = b.to(x.dtype).sigmoid()

    s, outputs = state.recurrent[read_slot].to(x.dtype), []
    for t in range(tokens):
        s = s * decay[t, :, None, None]
        delta = beta[t, :, None] * (v[t] - (s * k[t, :, None]).sum(-1))
        s = s + delta[:, :, None] * k[t, :, None]
        if steps is not None:
            steps[t, :, :-3] = torch.cat([k[t], delta, decay[t, :, None]], dim=1)
        outputs.append((s * q[t, :, None]).sum(-1) * weights.scale)
    if write_slot >= 0:
        state.recurrent[write_slot] = s

    out = torch.stack(outputs)
    if weights.norm is not None and z is not None:
        out = rms_norm(out, weights.norm) * F.silu(z.to(x.dtype)).view_as(out)
    return out.flatten(1).to(qkv.dtype)


def gdn_prefill(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    z: Tensor,
    weights: GdnWeights,
    state: GdnState,
    segments: PrefillMetadata,
) -> Tensor:
    out = z.new_zeros(z.shape)
    for start, length, _, read_slot, write_slot in segments.all:
        own = slice(start, start + length)
        out[own] = run_sequence(qkv[own], a[own], b[own], z[own], weights, state, read_slot, write_slot)
    return out
