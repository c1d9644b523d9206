"""Embedding, greedy choice and sampling."""

import torch
from torch import Tensor

from ..operands import DecodeMetadata
from ..sampler import BIASES, NO_TOKEN, Mark, OutputRing, Sampler, SlotParams


def embed(tokens: Tensor, table: Tensor) -> Tensor:
    return table[tokens]


def partial_argmax(logits: Tensor, candidates: Tensor) -> None:
    candidates[:, 0] = logits.argmax(-1)


def advance_greedy(candidates: Tensor, tokens: Tensor, positions: Tensor, output_ring: Tensor) -> None:
    tokens.copy_(candidates[:, 0])
    output_ring[positions % len(output_ring), torch.arange(len(tokens), device=output_ring.device)] = tokens
    positions += 1


def advance_sampled(
    logits: Tensor,
    sampler: Sampler,
    tokens: Tensor,
    rows: DecodeMetadata,
    ring: OutputRing,
    guesses: bool = False,
) -> None:
    """Draws what the kernel draws, but for near-ties."""
    for row, (slot, position) in enumerate(zip(rows.slots.tolist(), rows.positions.tolist(), strict=True)):
        if slot < 0:
            continue
        params, scores = sampler.params_of(slot), logits[row].float()
        index, place = position - params.origin, (position % len(ring.tokens), row)
        if params.marked:
            draft = tokens[row - row % rows.width + 1 : row + 1]
            scores = _adjusted(scores, params, sampler, slot, draft, index)
        if params.masked:
            each = torch.arange(len(scores), device=scores.device)
            scores = scores.masked_fill(sampler.masks[slot, each // 32] >> each % 32 & 1 == 0, -torch.inf)
        ring.tokens[place] = token = _draw(scores, params, index)
        if token != NO_TOKEN and params.logprobs >= 0 and not guesses:
            ranked, order = (logprobs := logits[row].double().log_softmax(0)).sort(
                descending=True, stable=True
            )
            pairs = torch.stack([order, ranked], dim=1)[: params.logprobs].flatten()
            ring.logprobs[place][: 1 + len(pairs)] = torch.cat([logprobs[token, None], pairs])
        if rows.width == 1:
            rows.positions[row] += 1
            if token != NO_TOKEN:
                tokens[row] = token
                if params.marked and not guesses:
                    sampler.marks[slot, token] += Mark.COUNTED


def _adjusted(
    scores: Tensor, params: SlotParams, sampler: Sampler, slot: int, draft: Tensor, index: int
) -> Tensor:
    marks = sampler.marks[slot].long() % 2**32
    counts = marks // Mark.COUNTED + draft.long().bincount(minlength=len(marks))
    bias = sampler.biases[slot, marks // Mark.BIASED % BIASES]
    scores, penalty = scores + bias, params.repetition_penalty
    repeated = torch.where(scores < 0, scores * penalty, scores / penalty)
    scores = torch.where((counts > 0) | (marks & Mark.IN_PROMPT > 0), repeated, scores)
    scores = scores - (counts > 0) * params.presence_penalty - counts * params.frequency_penalty
    too_early = (marks & Mark.STOPS > 0) & (index < params.min_new_tokens)
    return scores.masked_fill(bias.isneginf() | too_early, -torch.inf)


def _draw(scores: Tensor, params: SlotParams, index: int) -> int:
    if not params.temperature:
        return int(scores.argmax())
    if not scores.max().isfinite():
        return NO_TOKEN
    weights = sampling_weights(scores, params.temperature, params.top_k, params.top_p, params.min_p)
    key = _split_mix(params.seed ^ _split_mix(index % 2**64))
    bits = _murmur(
        _murmur((torch.arange(len(scores), device=scores.device) + key % 2**32) % 2**32) ^ key >> 32
    )
    return int((weights / -torch.log1p(-(bits.double() + 0.5) / 2**32)).argmax())


def _split_mix(x: int) -> int:
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def _murmur(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


def sampling_weights(scores: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    ranked, order = scores.double().sort(stable=True)
    weights = ((ranked - ranked[-1]) / temperature).exp()
    if 0 < top_k < len(ranked):
        weights *= ranked >= ranked[-top_k]
    above = weights.sum() - weights.cumsum(0)
    kept = ((above < top_p * weights.sum()) | (top_p >= 1)) & (weights >= min_p)
    kept[-1] = True
    return torch.zeros_like(weights).scatter(0, order, weights * kept)
