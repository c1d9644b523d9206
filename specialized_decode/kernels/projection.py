"""Launches the kernel of a projection's tactic."""

import itertools
from typing import Any, cast

from torch import Tensor

from .. import jit
from ..operands import Projection
from ..tactics import Shape, Tactic, Tiled, footprints
from ..tactics.launch import Call, Operands
from . import lora
from ._launching import address, describe, is_aligned
from ._matrices import pointers, struct_of


def _is_head(shape: Shape) -> bool:
    return shape.norm and len(shape.outputs) == 1


def _term(projection: Projection, tiled: Tiled) -> dict[str, Any]:
    if not projection.low_rank:
        return {"Term": jit.Struct("gemm/projection.cuh", "NoTerm")}
    shape = projection.shape
    return lora.expansion_constants(projection.low_rank) | {
        "Term": jit.Struct("lora/term.cuh", "LowRankTerm"),
        "kStraddles": not (shape.gated or tiled.keeps_parts_apart) and len(shape.outputs) > 1,
    }


def kernel_for(projection: Projection, tokens: int, tactic: Tactic, out: Tensor | None = None) -> jit.Kernel:
    """The kernel of any tactic but `Stock`."""
    shape, tiled = projection.shape, cast(Tiled, tactic)
    aligned = all(each is None or is_aligned(each, 4) for each in (*projection.biases, out))
    variant, stored_as = tiled.variant(shape, tokens, aligned=aligned), tiled.format_for(shape)
    return describe(
        tiled.kernel,
        variant.params,
        threads=32 * variant.warps,
        shared_bytes=tiled.shared_bytes(shape, tokens),
        cluster=variant.cluster,
        arch_specific=tiled.on_wgmma,
        dtype=projection.weights[0].dtype,
        Weights=struct_of(stored_as, shape.inputs),
        kTokens=tokens,
        kRows=tiled.rows,
        kStages=tiled.stages,
        kParts=len(shape.outputs),
        kBias=shape.bias,
        kNorm=shape.norm,
        kNormOffset=projection.norm is not None and projection.norm.offset,
        kGated=shape.gated,
        kResidual=shape.residual,
        kChooses=_is_head(shape),
        **stored_as.constants(shape) | variant.constants | _term(projection, tiled),
    )


def project(
    x: Tensor,
    projection: Projection,
    out: Tensor,
    residual: Tensor | None = None,
    *,
    tactic: Tactic,
    candidates: Tensor | None = None,
    chained: bool = False,
    following: tuple[Projection, Tactic] | None = None,
) -> None:
    """Writes [tokens, width] into `out`, with any tactic but `Stock`. `residual` is laid out in the same way.

    See `tokens.partial_argmax` for `candidates`. A tactic may prefetch for the `following` projection.
    """
    shape, norm, gpu, tiled = projection.shape, projection.norm, jit.gpu_of(x.device), cast(Tiled, tactic)
    assert candidates is None or _is_head(shape)
    matrices = [*map(pointers, projection.weights)]
    operands = Operands(
        weight=tuple(each.codes for each in matrices),
        scales=tuple(each.scales for each in matrices),
        extra=tuple(each.extra for each in matrices),
        bias=tuple(map(address, projection.biases)),
        x=address(x),
        norm=address(norm.weight) if norm else None,
        residual=address(residual),
        out=address(out),
        candidates=address(candidates),
        x_stride=x.stride(0),
        out_stride=out.stride(0),
        first_column=tuple(itertools.accumulate(shape.outputs[:-1], initial=0)),
        n=shape.width,
        k=shape.inputs,
        eps=norm.eps if norm else 0,
        chained=chained,
    )
    if projection.low_rank:
        shrunk = lora.shrink(x, projection, norm, chained=chained)
        operands.low_rank = lora.expansion_operands(shrunk, projection.low_rank)
    kernel, blocks = kernel_for(projection, len(x), tactic, out), tiled.busy_blocks(shape, gpu)
    if chained and kernel.cluster == 1 and tiled.takes_spare_blocks:
        blocks = max(blocks, gpu.sms)
    params = tiled.params(Call(operands, x, projection, following, gpu, jit.tensor_map))
    footprint = footprints.least(gpu, large=tiled.is_large(shape, gpu)) if chained else 0
    jit.launch(kernel, params, (blocks,), x.device, footprint=footprint)
