"""The steps that a model runner has captured, and the large tensors that they share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..cache.manager import CacheManager
from ..models.model import Model
from ..sampler import Sampler
from ..tactics import MAX_TOKENS
from . import graphs
from .decode import DecodeStep

_KEPT_BEYOND_PLAN = 8
_GEMM_TILE = 128
_MOST_UNBUFFERED = MAX_TOKENS // 2  # so many sequences may run rounds too, each of which would flush them

# The rows that a batch is planned to fall to as it thins out. Each may cost a plan, and a capture in every
# rollout. By the H200's plans for Qwen3.5-4B, 8 rows save 4% of the GEMMs of 16, and 2 rows 1% of those of 4.
TAIL_ROWS = (64, 32, 16, 4, 1)


def rung_for(batch: int) -> int:
    """The rows that a batch beyond the plan falls to: 128, 256, 384, 512, 768, 1,024 and so on."""
    return batch + -batch % max(_GEMM_TILE, (1 << (batch - 1).bit_length()) // 4)


def width_for(tokens: int) -> int:
    """Of the verify step that takes so many."""
    return max(2, 1 << (tokens - 1).bit_length())


class StepKey(NamedTuple):
    rows: int
    sampling: bool = False
    width: int = 1
    alternating: bool = False
    drafts: tuple[type, int, bool] | None = None  # the kind of round, its depth, and whether they are given

    @property
    def shares_logits(self) -> bool:
        """A verify step's may be needed after another step has run."""
        return self.width == 1 or self.drafts is not None

    @property
    def buffering(self) -> bool:
        return self.rows > _MOST_UNBUFFERED and self.width == 1 and not self.alternating

    def __str__(self) -> str:
        doing = f", verifying {self.width} tokens" if self.width > 1 else ""
        doing = f", a round of {self.drafts[1]} drafts" if self.drafts else doing
        return f"batch {self.rows // self.width}{doing}"


class KeptSteps(dict[StepKey, DecodeStep]):
    """The oldest first. A graph holds addresses, so a step goes when a tensor of its is replaced."""

    def __init__(self) -> None:
        super().__init__()
        self.drops = 0
        self._logits: Tensor | None = None
        self._sampler: Sampler | None = None
        self._beyond: tuple[graphs.GraphRunner | None, int] = None, 0  # and the rows of its largest graph

    def drop(self, *, with_sampler: bool = False) -> None:
        """The sampler holds the parameters of running requests, so it can outlast the steps."""
        self.clear()
        self._logits, self._beyond = None, (None, 0)
        self.drops += 1
        if with_sampler:
            self._sampler = None

    def sampler(self, model: Model, cache: CacheManager) -> Sampler:
        size = cache.slot_count, model.scored
        if self._sampler is None or self._sampler.marks.shape != size:
            self._sampler = None
            self._make_way(lambda key: key.sampling, cache)
            self._sampler = Sampler(*size, cache.device)
        return self._sampler

    def logits(self, model: Model, cache: CacheManager, rows: int, room: int) -> Tensor:
        """Steps run one at a time, so the tensor of the largest serves all. It is most of a step's memory.

        A new one has at least `room` rows.
        """
        if self._logits is None or len(self._logits) < rows:
            self._logits = None
            self._make_way(lambda key: key.shares_logits, cache)
            self._logits = model.embedding.new_empty(max(rows, room), model.scored)
        return self._logits[:rows]

    def graph_runner_beyond(
        self, counts: Sequence[int], rows: int, device: torch.device
    ) -> graphs.GraphRunner | None:
        """For another step beyond these planned counts.

        A graph fits into the memory that larger ones have used, but never the reverse. So one that is larger
        than all starts a new pool, and they go with the old.
        """
        beyond = [key for key in self if key.width == 1 and key.rows not in counts]
        if rows > self._beyond[1]:
            for key in beyond:
                del self[key]
            self._beyond = None, 0  # so that the next takes its stream, and cuBLAS's workspace with it
            graphs.free_dropped_pools()
            self._beyond = graphs.graph_runner_for(device), rows
        elif len(beyond) >= _KEPT_BEYOND_PLAN:
            del self[beyond[0]]
        return self._beyond[0]

    def _make_way(self, holds_it: Callable[[StepKey], bool], cache: CacheManager) -> None:
        """Frees a tensor that a larger one will replace. A large block goes back to the driver, since any
        small tensor that was cut from it would keep it all.
        """
        for key in [*filter(holds_it, self)]:
            del self[key]
        if cache.slot_count > MAX_TOKENS:
            graphs.free_dropped_pools()
