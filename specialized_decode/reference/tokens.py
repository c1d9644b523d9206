"""Embedding and greedy choice."""

import torch
from torch import Tensor


def embed(tokens: Tensor, table: Tensor) -> Tensor:
    return table[tokens]


def nominate(logits: Tensor, candidates: Tensor) -> None:
    candidates[:, 0] = logits.argmax(-1)


def feed_greedy(candidates: Tensor, tokens: Tensor, positions: Tensor, outbox: Tensor) -> None:
    tokens.copy_(candidates[:, 0])
    outbox[positions % len(outbox), torch.arange(len(tokens), device=outbox.device)] = tokens
    positions += 1
