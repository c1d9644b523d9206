"""Verify steps that lay out their rows on the device, and rounds, which accept there too."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cache.manager import CacheManager
from ..dump.records import Stage
from ..models.model import Model
from ..models.parts import Tactics
from ..operands import CANDIDATES, ROUND_STOPS, DecodeMetadata, RoundMetadata, upload_to
from ..ops import drafting
from ..ops.stages import stage
from ..sampler import NO_TOKEN, NOT_TAKEN, Choice, OutputRing
from .decode import DecodeStep
from .drafter import Cursor


class Limits(NamedTuple):
    """Of one sequence in a round."""

    end: int  # the first position that it does not reach
    drafts: int  # the most that it takes
    logprobs: int | None = None
    stops: Collection[int] = ()  # only the first `ROUND_STOPS` end it on the device

    def words(self) -> list[int]:
        stops = [*(each for each in self.stops if each < 2**31), *[NO_TOKEN] * ROUND_STOPS][:ROUND_STOPS]
        floats = 0 if self.logprobs is None else 1 + 2 * self.logprobs
        return [min(self.end, 2**31 - 1), self.drafts, floats, *stops]


class DraftedStep(DecodeStep):
    """Drafts `depth` tokens for each sequence into `drafts`, and verifies them. The CPU accepts.

    Without `draft_tactics` no drafter runs, and the drafts are given with the sequences.
    """

    def __init__(
        self,
        model: Model,
        cache: CacheManager,
        rows: int,
        *args: Any,
        width: int,
        depth: int,
        draft_tactics: Tactics | None,
        **options: Any,
    ) -> None:
        def zeros(*size: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=cache.device)

        count, self._draft_tactics = rows // width, draft_tactics
        self.drafts, self._draft_candidates = zeros(depth, count), zeros(rows, CANDIDATES, dtype=torch.int64)
        self._sequences, self._limits = zeros(4, count), zeros(count, 3 + ROUND_STOPS)
        super().__init__(model, cache, rows, *args, width=width, **options)

    def load_sequences(
        self,
        slots: Sequence[int],
        tokens: Sequence[int],
        limits: Sequence[Limits],
        given: Sequence[Sequence[int]] = (),
    ) -> None:
        padding = len(self._limits) - len(slots)
        rows = [
            (token, slot, self._cache.lengths[slot], 0) for slot, token in zip(slots, tokens, strict=True)
        ]
        upload_to(self._sequences, [*zip(*rows, *[(0, -1, 0, 0)] * padding, strict=True)])
        upload_to(self._limits, [each.words() for each in (*limits, *[Limits(0, 0)] * padding)])
        if given:
            columns = ([*each, *[0] * (len(self.drafts) - len(each))] for each in (*given, *[()] * padding))
            upload_to(self.drafts, [*zip(*columns, strict=True)])
        self._slots = slots
        self.positions = [0] * len(slots)  # the runs since, since only the device knows the positions

    def _load_padding(self) -> None:
        self.load_sequences([], [], [])

    @property
    def _metadata(self) -> RoundMetadata:
        return RoundMetadata(self._sequences, self._limits, self._inputs)

    def _launch(self) -> Tensor:
        if self._drafter and self._draft_tactics is not None:
            with stage(lambda _: Stage("draft inputs")):
                tokens, slots, positions = (
                    self._sequences[:3] + 0
                )  # a copy node would end the chain of kernels
            rows = DecodeMetadata(slots, positions)
            cursor = Cursor(tokens, rows, self._draft_candidates, self.sampler, self._metadata)
            self._drafter.draft(cursor, self._cache.draft_state(), self._draft_tactics, self.drafts)
        with stage(lambda _: Stage("verify inputs")):
            drafting.spread(self._metadata, self.drafts)
        return super()._launch()


class Round(DraftedStep):
    """Also accepts each sequence's own count, commits its GDN state, and leaves the next round's inputs.

    So rounds can be queued back to back. A sequence that reaches a stop token or its end becomes padding.
    """

    def read(self, positions: Sequence[int], logprobs: Sequence[int | None]) -> list[list[Choice]]:
        turns = [each for each in positions for _ in range(self.width)]
        rows = self.ring.read(turns, [each for each in logprobs for _ in range(self.width)])
        blocks = (rows[first : first + self.width] for first in range(0, len(rows), self.width))
        return [[each for each in block if each.token != NOT_TAKEN] for block in blocks]

    def _choose(self, logits: Tensor, ring: OutputRing) -> None:
        super()._choose(logits, choices := OutputRing.empty(self.rows, logits.device, depth=1))
        with stage(lambda _: Stage("accept")):
            accepted = drafting.accept(self._metadata, self.drafts, choices, self.sampler, ring)
            if self.pending is not None:
                self._cache.committing()(self.pending, accepted)
