"""A projection under any tactic."""

import torch.nn.functional as F
from torch import Tensor

from .. import jit
from ..kernels import glue as fused_glue
from ..kernels import projection as kernels
from ..operands import Projection
from ..reference import glue as plain_glue
from ..tactics import Stock, Tactic


def prepare(projection: Projection, tokens: int, tactic: Tactic) -> None:
    """Compiles and loads what `project` will launch, so that a capture does not have to."""
    if not isinstance(tactic, Stock):
        jit.load(kernels.kernel_for(projection, tokens, tactic), projection.weights[0].device)


def project(
    x: Tensor, projection: Projection, tactic: Tactic, *, onto: Tensor | None = None, chained: bool = False
) -> tuple[Tensor, ...]:
    """One output for each weight, or a single one if gated. A residual projection adds `onto` in place."""
    if isinstance(tactic, Stock):
        return _stock(x, projection, onto)
    shape = projection.shape
    out = x.new_empty(len(x), shape.width) if onto is None else onto
    kernels.project(x, projection, out, tactic=tactic, chained=chained)
    return (out,) if shape.gated else out.split(list(shape.outputs), dim=1)


def _stock(x: Tensor, projection: Projection, onto: Tensor | None) -> tuple[Tensor, ...]:
    glue = fused_glue if x.is_cuda else plain_glue
    if projection.norm is not None:
        x = glue.rms_norm(x, projection.norm)
    if onto is not None:
        (weight,), (bias,) = projection.weights, projection.biases
        return (onto.addmm_(x, weight.T) if bias is None else onto.add_(F.linear(x, weight, bias)),)
    parts = tuple(F.linear(x, weight, bias) for weight, bias in zip(projection.weights, projection.biases, strict=True))
    return (glue.silu_multiply(*parts),) if projection.gated else parts
