"""What a model runner needs of a drafter that runs inside its graphs, such as an MTP head."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ..cache.manager import CacheManager
from ..dump.records import Stage
from ..errors import InputError
from ..models.model import Model
from ..models.parts import FusedLinear, Tactics
from ..operands import DecodeMetadata, DraftState, PrefillMetadata, Projection, RoundMetadata, State
from ..ops import drafting
from ..ops.stages import stage
from ..ops.tokens import advance_greedy, advance_sampled
from ..sampler import OutputRing, Sampler
from ..spec import DrafterSpec


@dataclass(frozen=True)
class Cursor:
    """Each sequence's last token, slot and position, in a copy that a drafter may advance."""

    tokens: Tensor
    rows: DecodeMetadata
    candidates: Tensor  # for as many rows as `block` has
    sampler: Sampler | None
    block: RoundMetadata  # whose rows a drafter may use too

    def advance(self, head: FusedLinear, hidden: Tensor, tactics: Tactics, out: Tensor) -> None:
        """Chooses each row's next token, also into `out`. A draw takes the noise that the model's will."""
        (logits,) = head(hidden, tactics, candidates=None if self.sampler else self.candidates[: len(out)])
        with stage(lambda _: Stage("draft choice")):
            if self.sampler:
                ring = OutputRing(out[None], logits.new_empty(0))
                advance_sampled(logits, self.sampler, self.tokens, self.rows, ring, guesses=True)
            else:
                advance_greedy(self.candidates[: len(out)], self.tokens, self.rows.positions, out[None])


class Drafter(Protocol):
    """Its entry in the cache at a position depends only on the tokens up to there, as the model's does.

    So it is paged, shared and swapped with the model's, and what lies beyond a length does not count.
    """

    @property
    def name(self) -> str: ...

    @property
    def spec(self) -> DrafterSpec: ...

    @property
    def most(self) -> int:
        """The drafts that it can make in a round."""

    @property
    def usual(self) -> int:
        """The most that the policy asks of it."""

    def draft_bytes(self, depth: int) -> int:
        """The weights that it reads for so many drafts."""

    def observing(self) -> Iterable[Projection]:
        """The projections of `observe`."""

    def drafting(self, sequences: int, depth: int) -> Iterable[tuple[Projection, int]]:
        """The projections of `draft`, each with its tokens."""

    def observe(
        self, tokens: Tensor, features: Tensor, rows: DecodeMetadata, state: DraftState, tactics: Tactics
    ) -> None:
        """Writes its cache for any tokens that the model has just run. `features` are of its `taps`."""

    def draft(self, cursor: Cursor, state: DraftState, tactics: Tactics, out: Tensor) -> None:
        """Guesses the next tokens into `out`, which is [depth, sequences]."""


def run_observed(
    model: Model,
    drafter: Drafter | None,
    cache: CacheManager,
    tokens: Tensor,
    states: Sequence[State],
    batch: DecodeMetadata | PrefillMetadata,
    tactics: Tactics,
) -> Tensor:
    """Takes tokens through the model's layers, and then shows them to the drafter, if there is one."""
    hidden = model.embed(tokens)
    if drafter is None:
        return model.run_layers(hidden, states, batch, tactics)
    taps, rows = drafter.spec.taps, batch if isinstance(batch, DecodeMetadata) else batch.tokens
    features = hidden.new_empty(len(hidden), len(taps), hidden.shape[1])

    def tap(layer: int, output: Tensor) -> None:
        with stage(lambda _: Stage("draft features")):
            for place in (place for place, each in enumerate(taps) if each == layer):
                drafting.tap(output, features[:, place])

    hidden, count = model.run_layers(hidden, states, batch, tactics, tap), len(rows.slots)
    observed = features.flatten(1) if taps else hidden
    drafter.observe(tokens[:count], observed[:count], rows, cache.draft_state(), tactics)
    return hidden


class NoDrafterError(InputError):
    """The model has no drafter, as against one that is damaged or cannot run."""


class DrafterSource(Protocol):
    is_default: bool  # nobody has asked for it by name, so its faults are warnings

    def bind(self, model: Model) -> Drafter:
        """Raises an `Error` that says why the model cannot have it."""
