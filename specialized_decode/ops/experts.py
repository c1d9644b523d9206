"""The feed-forward of a layer with experts: norm, router, the chosen experts and the shared one, and the
residual sum.
"""

from torch import Tensor

from ..kernels.experts_decode import experts_decode
from ..kernels.experts_prefill import experts_prefill
from ..operands import DecodeMetadata, ExpertWeights, PrefillMetadata
from ..reference import experts as plain
from ..tactics import MAX_TOKENS


def experts(hidden: Tensor, weights: ExpertWeights, batch: DecodeMetadata | PrefillMetadata) -> Tensor:
    """Runs the experts and adds the residual. `hidden` is used up: the sum may take its place."""
    if not hidden.is_cuda:
        return plain.experts(hidden, weights)
    if isinstance(batch, DecodeMetadata) and len(hidden) <= MAX_TOKENS:
        return experts_decode(hidden, weights, batch.slots)
    return experts_prefill(hidden, weights)


def read_bytes(weights: ExpertWeights, chosen: float) -> int:
    """The bytes of the router, the shared expert and so many others."""
    always = weights.router.nbytes + sum(matrix.nbytes for matrix in weights.shared or ())
    return always + round(chosen * (weights.gate_up.nbytes + weights.down.nbytes) / weights.spec.count)


def expert_bytes(weights: ExpertWeights, tokens: int) -> int:
    """The bytes that so many tokens read, if each chooses evenly and on its own."""
    spec = weights.spec
    return read_bytes(weights, spec.count * (1 - (1 - spec.top_k / spec.count) ** tokens))
