"""The decode step, which on a GPU is one graph."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..cache.manager import CacheManager
from ..dump.records import Stage
from ..errors import UnsupportedError, warn
from ..jit.streams import current_stream
from ..models.model import Model
from ..models.parts import Tactics
from ..operands import CANDIDATES, DecodeMetadata, State, upload_to
from ..ops.stages import stage
from ..ops.tokens import advance_greedy, advance_sampled
from ..sampler import RING_DEPTH, Choice, OutputRing, Sampler
from . import routing
from .deferred import Deferred
from .drafter import Drafter, run_observed
from .graphs import Graph, GraphRunner
from .stream_guard import callers_mode


class Step:
    """One token for each of `rows` sequences, up to the greedy choice, or to the one that `sampler` asks for.

    A run leaves its choices and the next positions as the inputs of the next run, so runs can be queued back
    to back.
    """

    def __init__(self, rows: int, device: torch.device, sampler: Sampler | None, width: int = 1) -> None:
        self.rows, self.sampler, self.width = rows, sampler, width
        self.positions: list[int] = []  # of the rows that are not padding, at the next run
        self._inputs = torch.empty(3, rows, dtype=torch.int32, device=device)
        self._candidates = torch.zeros(rows, CANDIDATES, dtype=torch.int64, device=device)
        self.ring = OutputRing.empty(rows, device, pinned=True)
        events = RING_DEPTH if device.type == "cuda" else 0
        self._ends = deque(torch.cuda.Event() for _ in range(events))  # the latest first
        if self._ends:
            weakref.finalize(self, _outlive, self._ends, self.ring).atexit = False

    @property
    def next_tokens(self) -> Tensor:
        """The latest run's choices, on the device."""
        return self._inputs[0]

    @property
    def end(self) -> torch.cuda.Event | None:
        """Of the latest run. Like its choices, it lasts for `RING_DEPTH` runs."""
        return self._ends[0] if self._ends else None

    def run(self) -> Tensor:
        """The logits, which last until the next run of any step from the same graph runner."""
        logits = self._run()
        if self._ends:
            self._ends.rotate()
            self._ends[0].record(current_stream(self._inputs.device))
        self.positions = [position + 1 for position in self.positions]
        return logits

    def wait(self) -> None:
        if self._ends:
            self._ends[0].synchronize()

    def read(self, positions: Sequence[int], logprobs: Sequence[int | None]) -> list[list[Choice]]:
        """Each sequence's tokens from a run that has ended. `positions` are those from before that run."""
        return [[choice] for choice in self.ring.read(positions, logprobs)]

    def _run(self) -> Tensor:
        raise NotImplementedError

    def _load(self, tokens: Sequence[int], slots: Sequence[int], positions: Sequence[int]) -> None:
        padding, self.positions = self.rows - len(slots), list(positions)
        upload_to(
            self._inputs, [[*tokens, *[0] * padding], [*slots, *[-1] * padding], [*positions, *[0] * padding]]
        )

    def _choose(self, logits: Tensor, ring: OutputRing) -> None:
        """Without a sampler, the partial argmax must have been taken."""
        tokens, slots, positions = self._inputs
        with stage(lambda _: Stage("sampling" if self.sampler else "greedy choice")):
            if self.sampler:
                rows = DecodeMetadata(slots, positions, self.width)
                advance_sampled(logits, self.sampler, tokens, rows, ring)
            else:
                advance_greedy(self._candidates, tokens, positions, ring.tokens)


class DecodeStep(Step):
    """Our own decode step.

    It holds the addresses of the weights and of the pools, and is void once either moves.

    With a `width` above 1 it is a verify step. That leaves GDN state as it is, and writes `pending` for
    `verifying.accept`.

    One that is `alternating` writes GDN state to a spare slot, and the next run back again. The state before
    the latest run is then still there.

    One that is `buffering` writes GDN state only at some runs, where it can; see `cache/buffers.py`.

    One that calls the host's modules is `deferred`: a warm-up would show their hooks tokens that nobody asked
    for.

    A `drafter` observes every step, so that its cache is right whenever it is next asked for a draft.
    """

    def __init__(
        self,
        model: Model,
        cache: CacheManager,
        rows: int,
        tactics: Tactics,
        graph_runner: GraphRunner | None,
        *,
        sampler: Sampler | None = None,
        width: int = 1,
        alternating: bool = False,
        buffering: bool = False,
        drafter: Drafter | None = None,
        logits: Tensor | None = None,
        around_capture: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
        tell: Callable[[str], None] = warn,
    ) -> None:
        super().__init__(rows, cache.device, sampler, width)
        self.tactics, self._model, self._cache, self._logits = tactics, model, cache, logits
        self._drafter = drafter
        self.pending = cache.pending(rows) if width > 1 else None
        # The slots that the latest run read, those that it wrote, and the XOR of the two.
        self._state_slots = torch.full_like(self._inputs, -1) if alternating else None
        self._slots: Sequence[int] = ()
        self._buffering = (
            buffering and graph_runner is not None and not model.calls and cache.can_buffer(rows)
        )
        self._routed = routing.routable(model.calls).values() if graph_runner else ()
        self._graph: Graph[Tensor] | None = None
        self.deferred: Deferred | None = None
        if graph_runner is not None and model.calls:
            # With no cycle, a step that is dropped frees its graph at once.
            launch = weakref.WeakMethod(self._launch)
            self.deferred = Deferred(lambda: launch()(), model.calls, graph_runner, around_capture, tell)  # type: ignore[misc]
        elif graph_runner is not None:
            self._load_padding()
            self.run()  # all rows are padding, so this compiles and loads without touching a sequence
            with around_capture():
                self._graph = graph_runner.record(self._launch)

    @property
    def captured(self) -> bool:
        return (self.deferred.graph if self.deferred else self._graph) is not None

    def load(
        self, slots: Sequence[int], tokens: Sequence[int], state_slots: Sequence[tuple[int, int]] = ()
    ) -> None:
        """`state_slots` are for an alternating step: where each row's GDN state is, and its spare."""
        self._load(tokens, slots, [self._cache.lengths[slot] for slot in slots])
        self._slots = [*slots]
        if self._state_slots is not None:
            pairs = [*state_slots, *[(-1, -1)] * (self.rows - len(state_slots))]
            upload_to(
                self._state_slots,
                [*zip(*((spare, held, spare ^ held) for held, spare in pairs), strict=True)],
            )

    def load_drafts(self, slots: Sequence[int], drafts: Sequence[Sequence[int]]) -> None:
        rows = [
            (draft[index], slot, self._cache.lengths[slot] + index) if index < len(draft) else (0, -1, 0)
            for slot, draft in zip(slots, drafts, strict=True)
            for index in range(self.width)
        ]
        self._load(*zip(*rows, strict=True))
        self._slots = [*slots]

    def _load_padding(self) -> None:
        self.load([], [])

    def states(self) -> Sequence[State]:
        """As the step takes them."""
        if self._buffering:
            return self._cache.buffered_states()
        return self._cache.pending_states(self.pending) if self.pending else self._cache.views()

    def _run(self) -> Tensor:
        if self._buffering:
            self._cache.note_buffered(self._slots)
        else:
            self._cache.flush(self._slots)
        if self._graph is None:
            return self.deferred.run() if self.deferred else self._launch()
        self._graph.cuda.replay()
        return self._graph.output

    def _launch(self) -> Tensor:
        model, (tokens, slots, positions) = self._model, self._inputs
        swapped = (
            None if self._state_slots is None else self._state_slots[:2].bitwise_xor_(self._state_slots[2])
        )
        with (
            routing.lent(self._routed, self.rows, self.tactics),
            callers_mode() if model.calls else contextlib.nullcontext(),
        ):
            states = self.states()[: len(model.layers)]
            rows = DecodeMetadata(slots, positions, self.width, swapped)
            hidden = run_observed(model, self._drafter, self._cache, tokens, states, rows, self.tactics)
            logits = model.logits(
                hidden, self.tactics, None if self.sampler else self._candidates, self._logits
            )
        if logits.shape[1] != model.scored:
            raise UnsupportedError(f"lm_head gave {logits.shape[1]} logits, not {model.scored}")
        self._choose(logits, self.ring)
        return logits


def _outlive(ends: Sequence[torch.cuda.Event], ring: OutputRing) -> None:
    """Keeps pinned memory until its kernels have run. torch does not know of them, and would reuse it."""
    for end in ends:
        end.synchronize()
