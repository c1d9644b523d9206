"""The sampling kernel outside a graph, for a prompt's logits."""

from collections.abc import Sequence

from torch import Tensor

from ..operands import DecodeMetadata, upload
from ..ops.tokens import advance_sampled
from ..sampler import Choice, OutputRing, Sampler


def sample(
    logits: Tensor,
    sampler: Sampler,
    slots: Sequence[int],
    positions: Sequence[int],
    logprobs: Sequence[int | None],
) -> list[Choice]:
    ring = OutputRing.empty(len(slots), logits.device)
    tokens, rows, places = upload([[0] * len(slots), slots, positions], logits.device)
    advance_sampled(logits, sampler, tokens, DecodeMetadata(rows, places), ring)
    return ring.read(positions, logprobs)
