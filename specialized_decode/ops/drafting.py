"""What drafters and rounds need beside projections and mixers."""

from torch import Tensor

from ..kernels import attention_decode as fused_attention
from ..kernels import drafting as fused
from ..operands import AttentionWeights, DecodeMetadata, MtpNorms, Pages, RoundMetadata
from ..reference import attention_decode as plain_attention
from ..reference import drafting as plain
from ..sampler import OutputRing, Sampler


def mtp_input(
    tokens: Tensor | None,
    table: Tensor,
    states: Tensor | None,
    recent: Tensor | None,
    rows: DecodeMetadata,
    norms: MtpNorms,
) -> Tensor:
    return (fused if table.is_cuda else plain).mtp_input(tokens, table, states, recent, rows, norms)


def remember(states: Tensor, recent: Tensor, rows: DecodeMetadata) -> None:
    (fused if states.is_cuda else plain).remember(states, recent, rows)


def append(k: Tensor, v: Tensor, weights: AttentionWeights, pages: Pages, rows: DecodeMetadata) -> None:
    (fused_attention if k.is_cuda else plain_attention).attention_append(k, v, weights, pages, rows)


def tap(hidden: Tensor, out: Tensor) -> None:
    (fused if hidden.is_cuda else plain).tap(hidden, out)


def block_conv(
    x: Tensor, base: Tensor, dynamic: Tensor, width: int, residual: Tensor | None = None
) -> Tensor:
    return (fused if x.is_cuda else plain).block_conv(x, base, dynamic, width, residual)


def spread(own: RoundMetadata, drafts: Tensor) -> None:
    (fused if drafts.is_cuda else plain).spread(own, drafts)


def accept(
    own: RoundMetadata, drafts: Tensor, choices: OutputRing, sampler: Sampler | None, ring: OutputRing
) -> Tensor:
    return (fused if drafts.is_cuda else plain).accept(own, drafts, choices, sampler, ring)
