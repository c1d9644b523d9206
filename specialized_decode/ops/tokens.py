"""The two ends of a step."""

import torch
from torch import Tensor

from ..kernels import tokens as fused
from ..operands import DecodeMetadata
from ..reference import tokens as plain
from ..sampler import OutputRing, Sampler


def embed(tokens: Tensor, table: Tensor) -> Tensor:
    return (fused if table.is_cuda else plain).embed(tokens, table)


def _taken(logits: Tensor) -> Tensor:
    """The greedy kernels choose among 16-bit logits, whatever a head of the host's gives."""
    dtype = logits.dtype if logits.element_size() == 2 else torch.bfloat16
    return logits.to(dtype).contiguous() if logits.is_cuda else logits


def partial_argmax(logits: Tensor, candidates: Tensor) -> None:
    (fused if logits.is_cuda else plain).partial_argmax(_taken(logits), candidates)


def advance_greedy(candidates: Tensor, tokens: Tensor, positions: Tensor, output_ring: Tensor) -> None:
    (fused if tokens.is_cuda else plain).advance_greedy(candidates, tokens, positions, output_ring)


def advance_sampled(
    logits: Tensor,
    sampler: Sampler,
    tokens: Tensor,
    rows: DecodeMetadata,
    ring: OutputRing,
    guesses: bool = False,
) -> None:
    taken = logits if logits.element_size() == 2 else logits.float()
    chosen = fused if tokens.is_cuda else plain
    chosen.advance_sampled(taken.contiguous(), sampler, tokens, rows, ring, guesses)
