"""A projection under any tactic."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import jit
from ..errors import unsupported_reason
from ..kernels import glue as fused_glue
from ..kernels import projection as kernels
from ..operands import Norm, Projection
from ..reference import glue as plain_glue
from ..tactics import Stock, Tactic
from .tokens import partial_argmax


def compile_all(uses: Iterable[tuple[Projection, int, Tactic]], gpu: jit.Gpu) -> None:
    """Fills the cache, on every core, for projections with a token count and a tactic."""
    ours = (
        use
        for use in uses
        if use[2] != Stock() and not unsupported_reason(kernels.check_tactic, use[0].shape, *use[1:], gpu)
    )
    jit.compile_all((kernels.kernel_for(*use) for use in ours), gpu.arch)


def prepare(projection: Projection, tokens: int, tactic: Tactic) -> None:
    """Compiles and loads what `project` will launch, so that a capture does not have to."""
    if tactic != Stock():
        jit.load(kernels.kernel_for(projection, tokens, tactic), projection.weights[0].device)


def project(
    x: Tensor,
    projection: Projection,
    tactic: Tactic,
    *,
    residual: Tensor | None = None,
    candidates: Tensor | None = None,
    out: Tensor | None = None,
    chained: bool = False,
    following: tuple[Projection, Tactic] | None = None,
) -> tuple[Tensor, ...]:
    """One output for each weight, or a single one if gated.

    `residual` is used up: the sum may take its place.

    An LM head also writes its partial argmax to `candidates` for the greedy choice, and may be given the
    tensor for its logits as `out`.
    """
    if tactic == Stock():
        outputs = _stock(x, projection, residual, out)
        if candidates is not None:
            partial_argmax(outputs[0], candidates)
        return outputs
    shape = projection.shape
    out = x.new_empty(len(x), shape.width) if out is None else out
    kernels.project(
        x,
        projection,
        out,
        residual,
        tactic=tactic,
        candidates=candidates,
        chained=chained,
        following=following,
    )
    return (out,) if shape.gated else out.split(list(shape.outputs), dim=1)


def project_unrounded(x: Tensor, projection: Projection) -> Tensor:
    """A norm and one weight on the stock GEMM.

    A GPU gives its FP32 sums as they are; BF16 rounds a logit of 20 by 0.06.
    """
    (weight,), (bias,) = projection.weights, projection.biases
    if not x.is_cuda:
        return plain_glue.widen(_stock(x, projection, None)[0])
    out = torch.mm(normed(x, projection.norm), weight.T, out_dtype=torch.float32)
    return out if bias is None else out.add_(bias)


def normed(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else (fused_glue if x.is_cuda else plain_glue).rms_norm(x, norm)


def _stock(
    x: Tensor, projection: Projection, residual: Tensor | None, out: Tensor | None = None
) -> tuple[Tensor, ...]:
    glue, x = fused_glue if x.is_cuda else plain_glue, normed(x, projection.norm)
    if residual is not None:
        (weight,), (bias,) = projection.weights, projection.biases
        return (residual.addmm_(x, weight.T) if bias is None else residual.add_(F.linear(x, weight, bias)),)
    if out is not None:
        (weight,), (bias,) = projection.weights, projection.biases
        return (torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out),)
    parts = tuple(
        F.linear(x, weight, bias) for weight, bias in zip(projection.weights, projection.biases, strict=True)
    )
    return (glue.silu_multiply(*parts),) if projection.gated else parts
