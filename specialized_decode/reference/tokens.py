"""Embedding and greedy choice."""

import torch
from torch import Tensor


def embed(tokens: Tensor, table: Tensor) -> Tensor:
    return table[tokens]


def feed_greedy(logits: Tensor, tokens: Tensor, positions: Tensor, outbox: Tensor) -> None:
    tokens.copy_(logits.argmax(-1))
    outbox[positions % len(outbox), torch.arange(len(tokens), device=outbox.device)] = tokens
    positions += 1
