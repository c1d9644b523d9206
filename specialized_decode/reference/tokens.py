"""Embedding, greedy choice and sampling."""

import torch
from torch import Tensor

from ..operands import NO_TOKEN, DecodeMetadata, Mark, Sampler, Settings


def embed(tokens: Tensor, table: Tensor) -> Tensor:
    return table[tokens]


def partial_argmax(logits: Tensor, candidates: Tensor) -> None:
    candidates[:, 0] = logits.argmax(-1)


def advance_greedy(candidates: Tensor, tokens: Tensor, positions: Tensor, output_ring: Tensor) -> None:
    tokens.copy_(candidates[:, 0])
    output_ring[positions % len(output_ring), torch.arange(len(tokens), device=output_ring.device)] = tokens
    positions += 1


def advance_sampled(
    logits: Tensor, sampler: Sampler, tokens: Tensor, rows: DecodeMetadata, output_ring: Tensor
) -> None:
    """The kernel's distribution, from other random numbers."""
    settings = Settings(*sampler.settings.tolist()[:-1])
    for row in (rows.slots >= 0).nonzero().flatten().tolist():
        marks, position, scores = sampler.marks[row], int(rows.positions[row]), logits[row].float()
        penalized = torch.where(scores < 0, scores * settings.penalty, scores / settings.penalty)
        scores = torch.where(marks & Mark.SEEN > 0, penalized, scores)
        scores = scores.masked_fill(marks & Mark.BANNED > 0, -torch.inf)
        if settings.temperature and not scores.max().isfinite():
            rows.slots[row], output_ring[position % len(output_ring), row] = -1, NO_TOKEN
            continue
        if settings.temperature:
            # Only the low 32 bits of a seed count on a CPU, and the hash of a tuple mixes all into them.
            generator = torch.Generator(logits.device).manual_seed(hash((int(sampler.seeds[row]), position)))
            token = int(torch.multinomial(sampling_weights(scores, settings), 1, generator=generator))
        else:
            token = int(scores.argmax())
        if marks[token] & Mark.STOPS:
            rows.slots[row] = -1
        marks[token] |= Mark.SEEN
        tokens[row] = output_ring[position % len(output_ring), row] = token
        rows.positions[row] += 1


def sampling_weights(scores: Tensor, settings: Settings) -> Tensor:
    ranked, order = scores.double().sort(stable=True)
    weights = ((ranked - ranked[-1]) / settings.temperature).exp()
    if 0 < settings.top_k < len(ranked):
        weights *= ranked >= ranked[-int(settings.top_k)]
    above = weights.sum() - weights.cumsum(0)
    kept = (above < settings.top_p * weights.sum()) & (weights >= settings.min_p)
    kept[-1] = True
    return torch.zeros_like(weights).scatter(0, order, weights * kept)
