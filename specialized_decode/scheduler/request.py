"""A request and its sequences: what the scheduler is asked for, and what it has produced."""

import array
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from ..engine.round_runner import Pace
from ..sampler import Choice
from ..sampling_params import SamplingParams
from ..speculative.policy import Wish
from ..speculative.speculation import Speculation

# From a sequence's new tokens, the mask of those that may follow, as `Sampler.allow` takes it.
Constraint = Callable[[list[int]], bytes]


@dataclass(eq=False)
class Sequence:
    """One row of a request. Its last token is the next step's input, and is not in the cache yet."""

    prompt: list[int]  # what the scheduler must prefill
    params: SamplingParams
    context: list[int]  # what the repetition penalty takes to precede the new tokens
    origin: int  # the position of the prompt's last token
    tokens: list[int] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)  # only if `params` asks for log-probabilities
    finish_reason: str | None = None
    constraint: Constraint | None = None
    cached: int = 0  # tokens of the prompt that came from the prefix cache
    launched: int = 0  # tokens that have been chosen, or that the queued steps will at least choose

    @cached_property
    def prompt_key(self) -> bytes:
        """Equal for equal prompts. Unlike a tuple, it keeps its hash."""
        return array.array("i", self.prompt).tobytes()

    @property
    def left(self) -> int:
        """The most tokens that steps which are yet to be launched may choose."""
        return self.params.max_new_tokens - self.launched

    @property
    def wants_steps(self) -> bool:
        return not self.finish_reason and self.left > 0

    def append(self, choice: Choice) -> None:
        """Tokens of a sequence that has finished are dropped."""
        if self.finish_reason is None:
            self.choices += [choice] * (choice.logprob is not None)
            self.tokens.append(choice.token)
            if choice.token in (self.params.stop_token_ids or ()):
                self.finish_reason = "stop"
            elif len(self.tokens) == self.params.max_new_tokens:
                self.finish_reason = "length"


@dataclass(eq=False, kw_only=True)
class Request:
    """Sequences that take their steps together: one of `Scheduler.submit`, or the batch of a `generate`."""

    sequences: list[Sequence]
    binding: object  # of the model, as its owner knows it; while the backend has another, the request pauses
    # Tokens that may be launched beyond those that the owner has acknowledged. With 2, a step runs beside the
    # owner's code.
    lookahead: float = math.inf
    owner_chooses: bool = False  # each step's `logits` go to the owner, who supplies the tokens
    reversible: bool = False  # its latest step can be taken back without a trace
    takes_back: bool = (
        False  # its owner may ask for the state after any token, so it accepts each draft itself
    )
    keeps_state: bool = False  # its slots stay until it is released, since the owner may read them
    keeps_rows: bool = False  # a finished sequence stays in the batch
    keeps_pages: bool = False  # also those behind a sliding window
    exclusive: bool = False  # it shares no batch
    runs_owners_code: bool = False  # so only its owner's thread may launch its steps
    owner: int = field(default_factory=threading.get_ident)
    restore: Callable[[list[int]], None] | None = None  # fills its slots with what precedes the prompts
    speculation: Speculation | None = None

    logits: Tensor | None = None  # a row for each of `rows`; the owner's own, if it has run the prefill
    rows: list[int] = field(default_factory=list)
    stream: torch.cuda.Stream | None = None  # on which `logits` are made
    launched: int = 0
    received: int = 0  # tokens of each unfinished sequence that have reached the owner's side
    acknowledged: int = 0
    error: BaseException | None = None
    received_at: float = 0
    is_unchecked: bool = False  # its owner's code has run since the model was last checked for changes
    is_punctual: bool = True  # its owner answered in time the last time
    is_suspect: bool = False  # it was in a launch that failed, and is tried alone
    last_turn: int = 0

    def count_launch(self, sequences: list[Sequence]) -> None:
        """One more token of each of these has been chosen, or will be by a queued step."""
        for each in sequences:
            each.launched += 1
        self.launched += 1

    def count_result(self, tokens: int = 1) -> None:
        """A step that was counted as one token has brought the slowest sequence so many further."""
        self.launched += tokens - 1
        self.received, self.received_at = self.received + tokens, time.monotonic()

    def rewind(self, count: int) -> None:
        """Forgets all but the first so many new tokens."""
        for each in self.sequences:
            each.launched = min(each.launched, count)
            if len(each.tokens) > count:
                each.finish_reason = None
                del each.tokens[count:], each.choices[count:]
        self.launched, self.received = min(self.launched, count), min(self.received, count)

    @property
    def is_finished(self) -> bool:
        return all(each.finish_reason for each in self.sequences)

    @property
    def running(self) -> list[Sequence]:
        """Those that take part in the next step."""
        return [each for each in self.sequences if self.keeps_rows or each.wants_steps]

    @property
    def wants_steps(self) -> bool:
        return self.error is None and any(each.wants_steps for each in self.sequences)

    @property
    def awaits_owner(self) -> bool:
        """Whether its next step must wait. The owner may answer at any moment, so an open draft counts until
        it has been accepted, and not only until it has been seen.
        """
        return self.has_open_draft or self.launched - self.acknowledged >= self.lookahead

    @property
    def is_seen(self) -> bool:
        """Whether its owner can no longer ask to take anything back."""
        return self.lookahead == math.inf or self.launched == self.acknowledged

    @property
    def has_open_draft(self) -> bool:
        return self.speculation is not None and self.speculation.draft is not None

    @property
    def wish(self) -> Wish | None:
        return self.speculation.wish if self.speculation else None

    @property
    def pace(self) -> Pace:
        """Of its rounds with the drafter."""
        return Pace.AWAITED if self.takes_back else Pace.QUEUED

    @property
    def given_pace(self) -> Pace:
        """Of its rounds with a proposer."""
        return Pace.GIVEN_AWAITED if self.takes_back else Pace.GIVEN

    @property
    def needs_sampler(self) -> bool:
        is_argmax = all(each.params.is_argmax and not each.constraint for each in self.sequences)
        return not self.owner_chooses and not is_argmax

    @cached_property
    def needs_cpu(self) -> bool:
        """Whether each of its steps takes an input from the CPU."""
        return self.owner_chooses or any(each.constraint for each in self.sequences)
