"""Inputs for the GDN kernels, and transformers' answer to them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5 as host

from specialized_decode.operands import GdnState, GdnWeights, Norm
from specialized_decode.spec import GdnSpec

from ..tensors import random

UNEQUAL = GdnSpec(key_heads=2, value_heads=6, key_dim=32, value_dim=48, conv_width=4)
SHIPPED = GdnSpec(key_heads=1, value_heads=2, key_dim=128, value_dim=128, conv_width=4)


@dataclass
class Case:
    inputs: tuple  # qkv, a, b, z: columns of one tensor, as a fused projection leaves them
    weights: GdnWeights
    state: GdnState


def make_case(
    spec,
    tokens,
    device,
    *,
    slots=4,
    dtype=torch.bfloat16,
    state_dtype=torch.float32,
    key_major=False,
    history=3,
):
    def draw(*shape, dtype=dtype, scale=1.0):
        return random(*shape, device=device, dtype=dtype, scale=scale)

    heads = spec.value_heads
    widths = [spec.channels, heads, heads, heads * spec.value_dim]
    weights = GdnWeights(
        a_log=draw(heads, dtype=torch.float32) - 2,
        dt_bias=draw(heads),
        scale=spec.key_dim**-0.5,
        conv_weight=draw(spec.channels, spec.conv_width, scale=0.5),
        conv_bias=draw(spec.channels, scale=0.2),
        norm=Norm(1 + draw(spec.value_dim, scale=0.3), 1e-6),
    )
    recurrent = draw(slots, heads, spec.value_dim, spec.key_dim, dtype=state_dtype, scale=0.3)
    conv = draw(slots, history, spec.channels).mT
    state = (
        GdnState(recurrent.mT.contiguous().mT, conv.contiguous()) if key_major else GdnState(recurrent, conv)
    )
    return Case(draw(tokens, sum(widths) + 3).split([*widths, 3], dim=1)[:4], weights, state)


def with_transformers(inputs, weights, state, slot):
    """The output and the new recurrent state for one sequence, by transformers' own functions in the inputs'
    dtype.
    """
    qkv, a, b, z = inputs
    _, heads, value_dim, key_dim = state.recurrent.shape
    mixed = host.causal_conv1d_update(
        qkv.T[None], state.conv[slot][None].clone(), weights.conv_weight, weights.conv_bias, "silu"
    ).mT
    q, k = mixed[..., : -heads * value_dim].unflatten(2, (2, -1, key_dim)).unbind(2)
    q, k = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (q, k))
    out, new_state = host.torch_recurrent_gated_delta_rule(
        q,
        k,
        mixed[..., -heads * value_dim :].unflatten(2, (heads, -1)),
        g=(-weights.a_log.float().exp() * F.softplus(a.float() + weights.dt_bias))[None],
        beta=b.sigmoid()[None],
        initial_state=state.recurrent[slot].mT[None].float(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )[:2]
    norm = host.Qwen3_5RMSNormGated(value_dim, weights.norm.eps)
    norm.weight = torch.nn.Parameter(weights.norm.weight, requires_grad=False)
    return norm(out[0], z.unflatten(1, (heads, -1))).flatten(1), new_state[0].mT.to(state.recurrent.dtype)
