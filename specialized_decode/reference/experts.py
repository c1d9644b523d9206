"""A layer of experts, an expert at a time, with no rounding before the last."""

import math

import torch.nn.functional as F
from torch import Tensor

from ..matrices import Matrix, values_of
from ..operands import ExpertWeights
from .glue import rms_norm, silu_multiply, widen


def margins(hidden: Tensor, weights: ExpertWeights) -> Tensor:
    """For each row: by how much the last chosen expert's logit is above the next one's, in units of the
    logits' size.
    """
    x = rms_norm(widen(hidden), weights.norm)
    logits = F.linear(x, weights.router.to(x.dtype))
    top = F.pad(logits, (0, 1), value=-math.inf).topk(weights.top_k + 1).values
    return (top[:, -2] - top[:, -1]) / logits.square().mean(1).sqrt()


def experts(hidden: Tensor, weights: ExpertWeights) -> Tensor:
    x = rms_norm(widen(hidden), weights.norm)

    def feed_forward(rows: Tensor, *matrices: Matrix) -> Tensor:
        gate, up, down = (values_of(matrix).to(x.dtype) for matrix in matrices)
        return F.linear(silu_multiply(F.linear(rows, gate), F.linear(rows, up)), down)

    shares, chosen = F.linear(x, weights.router.to(x.dtype)).softmax(1).topk(weights.spec.top_k)
    if weights.normalizes:
        shares = shares / shares.sum(1, keepdim=True)
    total = widen(hidden).clone()
    if shared := weights.shared:
        total += F.linear(x, shared.router.to(x.dtype)).sigmoid() * feed_forward(x, *shared[:3])
    for expert in chosen.unique().tolist():
        rows, picks = (chosen == expert).nonzero(as_tuple=True)
        gate_up, down = weights.of_expert(expert)
        total[rows] += shares[rows, picks, None] * feed_forward(x[rows], *values_of(gate_up).chunk(2), down)
    return total.to(hidden.dtype)
