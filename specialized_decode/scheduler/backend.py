"""What the scheduler needs of whatever holds the sequences and runs their steps."""

import contextlib
from collections.abc import Hashable, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..engine.decode import Step
from ..engine.round_runner import Pace
from ..sampler import Sampler
from .request import Request, Sequence

STRETCH = 256  # tokens that memory is reserved for at once


class Drafts(NamedTuple):
    depth: int = 0  # 0 is a plain step
    given: Mapping[Sequence, list[int]] | None = None  # or else the drafter makes them

    def count_for(self, request: Request, sequence: Sequence) -> int:
        """The most that a sequence takes."""
        if self.given is not None:
            return len(self.given.get(sequence, ()))
        return min(self.depth, request.wish.most) if request.wish else 0


class Backend(Protocol):
    """Every call is made inside `session`."""

    @property
    def device(self) -> torch.device: ...

    @property
    def lock(self) -> contextlib.AbstractContextManager[object]:
        """The lock of `session`, for what launches nothing."""

    @property
    def binding(self) -> object:
        """Another object once the model has been bound again."""

    @property
    def version(self) -> Hashable:
        """Changes when a step that has been loaded is void."""

    def session(self) -> contextlib.AbstractContextManager[None]: ...

    def is_stale(self) -> bool:
        """Whether the model has changed since it was bound. This needs no session."""

    def admit(self, request: Request) -> None:
        """Gives the request room, or back what it had.

        Raises `CapacityError` or torch's own if there is none.
        """

    def is_resident(self, request: Request) -> bool: ...

    def preempt(self, request: Request) -> None:
        """Frees the request's memory until it is admitted again."""

    def release(self, request: Request) -> None: ...

    def drop_prefixes(self) -> bool:
        """Empties the prefix cache. Gives whether it held anything."""

    def prefill(self, requests: list[Request], budget: float) -> None:
        """Runs up to so many more tokens of their prompts.

        Those that are complete get their last `logits`.
        """

    def reserve(self, requests: list[Request]) -> None:
        """Room for their next step. Raises as `admit` does."""

    def sampling(self, sequences: list[Sequence]) -> tuple[Sampler, list[int]]:
        """The sampler, loaded with their parameters, and their slots in it."""

    def round_costs(self, requests: list[Request], pace: Pace) -> Mapping[int, float] | None:
        """What a round of each depth would cost these requests, in plain steps; None if none can run."""

    def load(self, requests: list[Request], drafts: Drafts) -> Step:
        """The step for their running sequences, with its inputs: a round, if it has drafts."""

    def advance(self, step: Step) -> Tensor:
        """Launches the step that was loaded last, and gives its logits."""

    def lengthen(self, more: Mapping[Sequence, int]) -> None:
        """Takes note of the tokens that a round has added, beyond the one that `advance` counted."""

    def verify(self, request: Request, drafts: Drafts) -> tuple[Step, list[int], Tensor]:
        """Launches a verify step on a sequence's last token and its drafts, which `accept` must close.

        Gives those tokens too, and the logits after each.
        """

    def accept(self, request: Request, count: int) -> None:
        """Appends so many tokens of the latest verify step."""

    def may_queue(self, step: Step) -> bool:
        """Whether a step too many would go unseen."""

    def take_back(self, request: Request, steps: dict[Sequence, int]) -> None:
        """Undoes so many steps of each sequence. GDN state is undone only if the request is reversible."""
