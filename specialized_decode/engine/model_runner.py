"""Runs a bound model's sequences: picks or captures the step for a batch, and follows the host's weights."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cache, partial
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from .. import jit
from .._signals import uninterrupted
from ..cache.manager import KEPT_BYTES, CacheManager
from ..errors import Error, InputError, UnsupportedError, unsupported_reason, warn
from ..models.binding import BindingError, bind_watched
from ..models.model import Model
from ..models.parts import FusedLinear
from ..models.proof import release
from ..models.proof.watch import Watch
from ..models.reading import WHOLE
from ..sampler import Sampler
from ..tactics import MAX_SKINNY_TOKENS, MAX_TOKENS
from . import dumping, graphs
from .decode import DecodeStep
from .drafter import Drafter, DrafterSource, NoDrafterError
from .packs import Packs, can_pack
from .prefill import Chunk, Prefiller
from .steps import KeptSteps, StepKey
from .stream_guard import StreamGuard
from .tactic_table import Planning, PromptTactics, TacticTable
from .training import TrainingSigns

S = TypeVar("S", bound=DecodeStep)


class ModelRunner:
    """Arguments are trusted; every call but the constructor must be made inside `session`."""

    def __init__(
        self,
        host: nn.Module,
        planning: Planning,
        max_sequences: int | None = None,
        max_tokens: int | None = None,
        *,
        brief: bool = False,
        pack_weights: bool = False,
        pure: bool = False,
        drafts: DrafterSource | None = None,
        autocast: bool = False,
    ) -> None:
        """A `brief` runner lasts for one call, so it captures no prefill and does not watch the model.

        With `pure`, steps hold the user's own code. With `autocast`, FP32 weights are run as under BF16
        autocast, whatever the model's wrappers.
        """
        self._new_prefiller = partial(Prefiller, capturing=not brief)
        self._host, self._planning, self._limits = host, planning, (max_sequences, max_tokens)
        self._tell = cache(warn)  # once for each message
        self._pack_weights, self._pure, self._brief = pack_weights, pure, brief
        self.autocast = autocast
        self.packs: Packs | None = None
        self.lock = threading.RLock()
        self._drafts = drafts
        self.drafter: Drafter | None = None
        self.no_drafter: Error | None = None  # why the source gives none
        self._steps = KeptSteps()
        self._training = TrainingSigns(host)
        self._expected_rows = 0
        self._prompt_tactics: PromptTactics | None = None
        self._has_prompted = False
        self.runs = Counter[int]()  # decode steps, by their rows
        with torch.inference_mode(False):
            model, self._watch = self._bind(None)
            self._adopt(model)
        self.release()
        if self.packs:  # after the pools, which must not go without for its sake
            with self.session(check=False):
                self.refresh_packs()

    @property
    def version(self) -> tuple[int, int]:
        """Changes whenever the steps become void."""
        return self._steps.drops, self.cache.epoch

    @property
    def on_gpu(self) -> bool:
        return self.cache.device.type == "cuda"

    @contextlib.contextmanager
    def session(self, *, check: bool = True) -> Iterator[None]:
        """One thread at a time, after the previous session's work whatever its stream, on the host's current
        weights.
        """
        with self.lock:
            if check and self._has_changed():
                with torch.inference_mode(False), torch.no_grad():
                    self.rebind(keep_graphs=True)
            with self._stream_guard.take():
                if check and self.model.copies:
                    self.model.copies.refresh()
                if check and self.model.rope:
                    self.model.rope.refresh()
                if check and self.packs and self.packs.is_due():
                    self.refresh_packs()
                yield

    def is_stale(self) -> bool:
        """Whether the next session that checks will find a change."""
        is_doubted = self.model.copies and self.model.copies.is_doubted
        return bool(is_doubted or self._has_changed() or (self.packs and self.packs.is_due()))

    def _has_changed(self) -> bool:
        return self._watch.changed() or self._has_new_state()

    def _has_new_state(self) -> bool:
        return self.model.calls.state is not None and self.model.calls.state.changed()

    def _bind(self, earlier: Model | None) -> tuple[Model, Watch]:
        found = bind_watched(
            self._host, pure=self._pure, watched=not self._brief, autocast=self.autocast, earlier=earlier
        )
        if reason := release.verdict_on(self._host).step:
            raise BindingError.of({WHOLE: reason})
        return found

    def rebind(self, *, keep_graphs: bool = False) -> None:
        """With `keep_graphs`, they stay if nothing that they hold has changed, as after a trainer's switch of
        modes.
        """
        (model, watch), old = self._bind(self.model), self.cache
        same = model.signature() == self._signature and not self._has_new_state()
        if not (keep_graphs and same) or model.calls.uncaptured:
            fits = (model.spec.mixers, model.embedding.device, model.embedding.dtype) == (
                old.mixers,
                old.device,
                old.dtype,
            )
            if not fits and old.lengths:
                raise UnsupportedError(
                    "the model's device, dtype or layers have changed under open sequences; close them first"
                )
            with uninterrupted():
                self._adopt(model)
                if self.drafter and self.drafter.spec != old.drafter and old.lengths:
                    self.drafter, self.no_drafter = None, Error("the model changed under running requests")
                if fits and (not self.drafter or self.drafter.spec == old.drafter):
                    self.prefiller = self._new_prefiller(model, old)
                else:
                    self.release()
        elif self.model.copies and model.copies:  # the same copies, of what may be other parameters
            self.model.copies.take_over(model.copies)
        self._training.follow()
        self._watch = watch

    def release(self) -> None:
        """Starts again from the smallest pools. No sequence may be open."""
        self._steps.drop(with_sampler=True)
        with torch.inference_mode(False):
            drafter = self.drafter.spec if self.drafter else None
            self.cache = CacheManager(self.model.spec, self.model.embedding, *self._limits, drafter)
        self._epoch, self.prefiller = self.cache.epoch, self._new_prefiller(self.model, self.cache)
        self._graph_runner = graphs.graph_runner_for(self.cache.device)
        self._stream_guard = StreamGuard(self.cache.device)

    @property
    def is_in_training_mode(self) -> bool:
        return self._host.training

    def shrink(self, *, wholly: bool = False) -> None:
        """At the end of a call, unless a sequence is open: frees pools that have grown large.

        For a model in training, or `wholly`, it gives back all that it can.
        """
        with self.lock:
            if self.cache.lengths:
                return
            if self._training.count_call() or wholly:
                self.give_back()
            elif self.cache.nbytes > KEPT_BYTES:
                self._free_pools()

    def give_back(self) -> None:
        """Frees all that calls have allocated: the cache's pools, the sampler, the logits, and the graphs
        with their pools. No sequence may be open.

        The binding, the tactics and the kernels stay, so the next call only allocates and captures.
        """
        self._free_pools()
        with uninterrupted():
            self._graph_runner = None  # so that the next takes its stream, and cuBLAS's workspace with it
            self._graph_runner = graphs.graph_runner_for(self.cache.device)
        graphs.free_dropped_pools()

    def _free_pools(self) -> None:
        self._steps.drop(with_sampler=True)
        self.cache.free_pools()
        self.prefiller = self._new_prefiller(self.model, self.cache)

    def _adopt(self, model: Model) -> None:
        self._no_graphs = unsupported_reason(graphs.check_allocator, model.embedding.device)
        is_planned = model.embedding.is_cuda and not self._no_graphs
        counts = sorted(self._planning.counts(model)) if is_planned else []
        if model.calls.sees_batch:  # a hook would see the padding
            counts = [*range(1, max(counts, default=0) + 1)]
        self._steps.drop()  # they hold the memory of what is replaced below
        if not self._pack_weights or not can_pack(model.embedding.device):
            self.packs = None
        elif self.packs:
            self.packs.follow(model)
        else:
            self.packs = Packs(model)
        self.model, self._signature = model, None if self._brief else model.signature()
        self.drafter = self.no_drafter = None
        try:
            self.drafter = self._drafts.bind(model) if self._drafts else None
        except Error as error:
            self.no_drafter = type(error)(*error.args)  # without the frames, which hold tensors
        finally:
            self._forget_steps(counts)

    def _forget_steps(self, counts: list[int]) -> None:
        self._steps.drop()
        packed = self.packs.model if self.packs else None
        self.tactics = TacticTable(self._planning, counts, self.model, packed, self.drafter)
        self._prompt_tactics, self._has_prompted = None, False

    def refresh_packs(self) -> None:
        if self.packs:
            with uninterrupted():
                before = self.packs.model
                self.packs.refresh()
                if self.packs.model is not before:
                    self._forget_steps(self.tactics.counts)
            if message := self.packs.shortfall():
                self._tell(message)

    def sampler(self) -> Sampler:
        """It has a slot for each of the cache's, and is another object once those have grown."""
        return self._steps.sampler(self.model, self.cache)

    def _prepare_prompts(self) -> None:
        """NVRTC compiles their kernels, and the next step's, while Triton compiles the first prompt's."""
        if self.tactics.counts and not self.model.calls:
            self._prompt_tactics = self._planning.for_prompts(self.model)
            self.prefiller.compile(meanwhile=self._compile_ours)
        if self._prompt_tactics:
            self._prompt_tactics.check()
        self._has_prompted = True

    def _compile_ours(self) -> None:
        if self._prompt_tactics:
            self._prompt_tactics.compile()
        if self.on_gpu and (planned := [rows for rows in self.tactics.used if rows in self.tactics.counts]):
            rows = planned[0]  # the others are for when sequences have ended
            step = DecodeStep(
                self.tactics.model_for(rows).shortened(1), self.cache, rows, self.tactics.used[rows], None
            )
            step.load([], [])
            with jit.compiling(self.cache.device):
                step.run()

    def prepare(
        self, batch: int, *, sampling: bool = False, width: int = 1, alternating: bool = False
    ) -> DecodeStep:
        rows = self.tactics.rows_for(batch) if width == 1 else self.tactics.verify_rows(batch, width)
        return self.captured(StepKey(rows, sampling, width, alternating), DecodeStep)

    def captured(self, key: StepKey, make: Callable[..., S]) -> S:
        """The step that is kept under `key`, or else a new one. `make` takes a `DecodeStep`'s arguments."""
        if self._epoch != self.cache.epoch:
            self._steps.clear()
            self._epoch = self.cache.epoch
        if key not in self._steps:
            if self._no_graphs:
                self._tell(f"the decode step runs uncaptured: {self._no_graphs}")
            rows, title = key.rows, f"{self.model.spec.family}, {key}"
            step = make(
                self.tactics.model_for(rows),
                self.cache,
                rows,
                self.tactics.for_exactly(rows),
                self._graph_runner_for(key),
                sampler=self.sampler() if key.sampling else None,
                width=key.width,
                alternating=key.alternating,
                buffering=key.buffering,
                drafter=self.drafter,
                logits=self._shared_logits(rows) if key.shares_logits else None,
                around_capture=partial(dumping.if_asked, title, stock_reason=self.tactics.stock_reason(rows)),
                tell=self._tell,
            )
            self._steps[key] = step
        return cast(S, self._steps[key])

    def expect_rows(self, rows: int) -> None:
        """Of a round that may come, whose larger logits would cost every step a capture."""
        self._expected_rows = max(self._expected_rows, min(rows, MAX_TOKENS))

    def _shared_logits(self, rows: int) -> Tensor | None:
        if not isinstance(self.model.head, FusedLinear):
            return None
        room = self.tactics.rows_for(min(self.cache.slot_count, MAX_SKINNY_TOKENS))
        return self._steps.logits(self.model, self.cache, rows, max(room, self._expected_rows))

    def _graph_runner_for(self, key: StepKey) -> graphs.GraphRunner | None:
        if key.width > 1 or key.rows in self.tactics.counts or not self.tactics.counts:
            return self._graph_runner
        return self._steps.graph_runner_beyond(self.tactics.counts, key.rows, self.cache.device)

    def drafter_damage(self) -> str | None:
        """A warning, if the files or the size of the default drafter keep it from running."""
        if not (self._drafts and self._drafts.is_default) or isinstance(self.no_drafter, NoDrafterError):
            return None
        return f"nothing is drafted: {self.no_drafter}" if isinstance(self.no_drafter, InputError) else None

    def uncaptured_reason(self) -> str | None:
        failed = (step.deferred.reason for step in self._steps.values() if step.deferred)
        return self._no_graphs or self.model.calls.uncaptured or next(filter(None, failed), None)

    def prefill(
        self, slots: Sequence[int], prompts: Sequence[Sequence[int]], unfinished: Container[int] = ()
    ) -> Tensor:
        """The logits after each prompt, but for those of the `unfinished` slots."""
        self.cache.reserve({slot: len(prompt) for slot, prompt in zip(slots, prompts, strict=True)})
        with self.cache.all_or_nothing(slots):
            if not self._has_prompted:
                self._prepare_prompts()
            runs = [*map(Chunk, slots, prompts, (slot not in unfinished for slot in slots))]
            hidden = torch.cat([*self.prefiller.outputs(runs, self._prompt_tactics, self.drafter)])
            logits = self.model.logits(hidden, {}) if len(hidden) else hidden
            self._training.look()  # while the GPU is at work
            return logits

    def step(self, slots: Sequence[int], tokens: Sequence[int]) -> Tensor:
        self.cache.reserve(dict.fromkeys(slots, 1))
        step = self.prepare(len(slots))
        step.load(slots, tokens)
        logits = self.model.embedding.new_empty(len(slots), self.model.scored)  # before anything advances
        with uninterrupted() if step.captured else contextlib.nullcontext():
            return logits.copy_(self.advance(step, slots)[: len(slots)])

    def advance(self, step: DecodeStep, slots: Sequence[int]) -> Tensor:
        self.model.reach(max(step.positions) + 1)
        # A graph is launched whole or not at all.
        with contextlib.nullcontext() if step.captured else self.cache.all_or_nothing(slots):
            logits = step.run()
            for slot in slots:
                self.cache.lengths[slot] += 1
        self.runs[step.rows] += 1
        return logits
