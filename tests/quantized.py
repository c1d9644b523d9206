"""Quantized modules of a library that we do not know, which our step has to call.

They stand for no checkpoint: loading/checkpoints.py has the files that real libraries write.
"""

import torch
import torch.nn.functional as F
from torch import nn

GROUP = 8


def _packed(values):
    """Eight 4-bit values of the last axis in each int32."""
    values = F.pad(values, (0, -values.shape[-1] % 8)).unflatten(-1, (-1, 8)).long()
    return (values << torch.arange(0, 32, 4, device=values.device)).sum(-1).int()


def _unpacked(words):
    return (words[..., None] >> torch.arange(0, 32, 4, device=words.device) & 15).flatten(-2)


class Gptq(nn.Module):
    """4 bits a weight, as GPTQ stores them. It has no `weight`. Leading axes are experts."""

    def __init__(self, weight):
        super().__init__()
        self.out_features, self.in_features = weight.shape[-2:]
        groups = weight.detach().float().unflatten(-1, (-1, GROUP))
        scales = groups.abs().amax(-1, keepdim=True) / 7
        self.register_buffer("qweight", _packed((groups / scales).round().flatten(-2) + 8).mT.contiguous())
        self.register_buffer("scales", scales.squeeze(-1).mT.contiguous().to(weight.dtype))
        self.register_buffer("qzeros", _packed(torch.full_like(self.scales, 7)))  # stored less one
        self.register_buffer("g_idx", torch.arange(self.in_features, device=weight.device) // GROUP)

    def matrix(self, at=...):
        """[inputs, outputs]"""
        zeros = _unpacked(self.qzeros[at])[..., : self.out_features] + 1
        return (_unpacked(self.qweight[at].mT).mT - zeros[..., self.g_idx, :]) * self.scales[at][
            ..., self.g_idx, :
        ]

    def forward(self, x):
        return x @ self.matrix()


class GptqExperts(nn.Module):
    """With `reads_back` it loops over the chosen experts on the host, as many libraries do."""

    def __init__(self, experts, reads_back):
        super().__init__()
        self.gate_up_proj, self.down_proj, self.reads_back = (
            Gptq(experts.gate_up_proj),
            Gptq(experts.down_proj),
            reads_back,
        )

    def forward(self, x, chosen, shares):
        if self.reads_back:
            chosen = torch.tensor(chosen.tolist(), device=x.device)
        gate, up = (x[:, None, None] @ self.gate_up_proj.matrix(chosen)).chunk(2, dim=-1)
        return ((F.silu(gate) * up @ self.down_proj.matrix(chosen))[:, :, 0] * shares[..., None]).sum(1)


def as_gptq(model, reads_back=False):
    """The mix of a published hybrid: the large projections and the experts, but not a, b, the conv or the
    shared expert.
    """
    for layer in model.model.layers:
        for name in ("in_proj_qkv", "in_proj_z", "out_proj") if hasattr(layer, "linear_attn") else ():
            setattr(layer.linear_attn, name, Gptq(getattr(layer.linear_attn, name).weight))
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts = GptqExperts(layer.mlp.experts, reads_back)
    return model


class Packed(nn.Linear):
    """compressed-tensors' names, on a subclass of nn.Linear."""

    def __init__(self, linear):
        super().__init__(linear.in_features, linear.out_features, bias=False)
        del self.weight
        scale = linear.weight.detach().abs().amax(1, keepdim=True) / 7
        self.weight_packed = nn.Parameter(_packed((linear.weight / scale).round() + 8), requires_grad=False)
        self.weight_scale = nn.Parameter(scale, requires_grad=False)

    def forward(self, x):
        return F.linear(x, (_unpacked(self.weight_packed) - 8) * self.weight_scale)


class Fp8(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight_scale_inv = nn.Parameter(linear.weight.detach().abs().amax() / 400, requires_grad=False)
        self.weight = nn.Parameter(
            (linear.weight / self.weight_scale_inv).to(torch.float8_e4m3fn), requires_grad=False
        )

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype) * self.weight_scale_inv)
