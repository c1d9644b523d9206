"""A projection under any tactic."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import jit
from ..errors import unsupported_reason
from ..kernels import glue as fused_glue
from ..kernels import lora as fused_lora
from ..kernels import projection as kernels
from ..kernels.expanding import expand
from ..matrices import Matrix, QuantizedMatrix, pieces_of
from ..operands import Norm, Projection
from ..reference import glue as plain_glue
from ..reference import lora as plain_lora
from ..tactics import Stock, Tactic
from .eligibility import check_device
from .tokens import partial_argmax

_SCRATCH_WEIGHTS, _PLAIN_WEIGHTS = 90 * 2**20, 2**23  # expanded at once: by our kernel, and in plain torch


def compile_all(uses: Iterable[tuple[Projection, int, Tactic]], gpu: jit.Gpu) -> None:
    """Fills the cache, on every core, for projections with a token count and a tactic."""
    ours = [
        use
        for use in uses
        if use[2] != Stock() and not unsupported_reason(use[2].check, use[0].shape, use[1], gpu)
    ]
    shrinks = [
        fused_lora.shrink_kernel(own, own.norm, tokens, gpu) for own, tokens, _ in ours if own.low_rank
    ]
    jit.compile_all([*(kernels.kernel_for(*use) for use in ours), *shrinks], gpu.arch)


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


def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on a matrix of any format. A quantized one is expanded, a bounded piece at a time."""
    if isinstance(weight, Tensor):
        return F.linear(x, weight, bias)
    return _joined(_by_piece(weight, bias, x.dtype, lambda rows, own, _: F.linear(x, rows, own)))


def project_unrounded(x: Tensor, projection: Projection) -> Tensor:
    """A norm and one weight on the stock GEMM.

    A GPU gives its FP32 sums as they are; BF16 rounds a logit of 20 by 0.06.
    """
    (weight,), (bias,) = projection.weights, projection.biases
    if not x.is_cuda:
        return plain_glue.widen(_stock(x, projection, None)[0])
    x = normed(x, projection.norm)
    products = _by_piece(weight, None, x.dtype, lambda rows, *_: torch.mm(x, rows.T, out_dtype=torch.float32))
    out = _joined(products)
    return out if bias is None else out.add_(bias)


def normed(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else (fused_glue if x.is_cuda else plain_glue).rms_norm(x, norm)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    """SiLU(gate) * up, which may take the place of `gate`. Both have the same strides."""
    return (fused_glue if gate.is_cuda else plain_glue).silu_multiply(gate, up)


def _by_piece(
    weight: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    multiply: Callable[[Tensor, Tensor | None, slice], Tensor],
) -> list[Tensor]:
    """Calls `multiply` with each piece of a weight's rows, their bias and their place in the weight.

    A generator would not do: its caller would hold one piece while the next is expanded.
    """
    if isinstance(weight, Tensor):
        return [multiply(weight, bias, slice(0, len(weight)))]
    in_kernel = weight.device.type == "cuda" and dtype.itemsize == 2 and _can_expand(weight)
    products, place = [], slice(0, 0)
    for piece in pieces_of(weight, _SCRATCH_WEIGHTS if in_kernel else _PLAIN_WEIGHTS):
        place = slice(place.stop, place.stop + len(piece))
        rows = expand(piece, dtype) if in_kernel else piece.dequantize().to(dtype)
        products.append(multiply(rows, None if bias is None else bias[place], place))
        del rows
    return products


def _joined(products: list[Tensor]) -> Tensor:
    return products[0] if len(products) == 1 else torch.cat(products, dim=-1)


def _can_expand(weight: QuantizedMatrix) -> bool:
    reasons = (
        unsupported_reason(weight.format.check_inputs, weight.shape[1]),
        unsupported_reason(check_device, weight.device),
    )
    return not any(reasons) and all(tensor.data_ptr() % 16 == 0 for tensor in weight.tensors[:2])


def _stock(
    x: Tensor, projection: Projection, residual: Tensor | None, out: Tensor | None = None
) -> tuple[Tensor, ...]:
    if residual is not None and projection.low_rank:  # one sum: each rounds at the residual's size
        return (residual.add_(*_stock(x, projection, None)),)
    x = normed(x, projection.norm)
    if residual is None and out is None:
        parts = tuple(map(partial(linear, x), projection.weights, projection.biases))
        _add_terms(x, projection, parts)
        return (gated(*parts),) if projection.gated else parts
    (weight,), (bias,) = projection.weights, projection.biases
    target = out if residual is None else residual
    assert target is not None

    def multiply(rows: Tensor, own: Tensor | None, place: slice) -> Tensor:
        columns = target[:, place]
        if residual is not None:
            return columns.addmm_(x, rows.T) if own is None else columns.add_(F.linear(x, rows, own))
        return torch.mm(x, rows.T, out=columns) if own is None else torch.addmm(own, x, rows.T, out=columns)

    _by_piece(weight, bias, x.dtype, multiply)
    _add_terms(x, projection, (target,))
    return (target,)


def _add_terms(x: Tensor, projection: Projection, outputs: tuple[Tensor, ...]) -> None:
    if projection.low_rank:
        (fused_lora if x.is_cuda else plain_lora).add_terms(x, projection, outputs)
