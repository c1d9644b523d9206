"""The sequences of one `generate` call on our own model runner."""

import functools
import itertools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

from ...engine import graphs
from ...engine.reasons import ON_CPU
from ...engine.stream_guard import callers_mode
from ...errors import UnsupportedError
from ...models.model import Model
from ...scheduler.drivers import Drivers
from ...scheduler.request import Request
from ...scheduler.slots import SlotBackend
from ..token_ids import checked_tokens
from . import caches, draft_cache
from .prompts import Prompt

# Up to so many rows, a smaller count saves too little to be planned for a call that may not be repeated.
_FEW_ROWS = 16
_FEW_TOKENS = 16  # a call of up to so many has no tail to speak of


class OwnBatch:
    def __init__(self, drivers: Drivers, read_prompt: Callable[[Model], Prompt]) -> None:
        assert isinstance(drivers.scheduler.backend, SlotBackend)
        self.drivers, self.backend = drivers, drivers.scheduler.backend
        self.runner = self.backend.runner
        self.binding = model = self.runner.model
        self.prompt = prompt = read_prompt(model)
        self.vocabulary, self.scored = model.spec.vocabulary, model.scored
        self.rows_interact, self.calls_modules = model.calls.sees_batch, bool(model.calls)
        self.runs_users_code = model.calls.uncaptured is not None
        # Frequencies that follow the length do so for finished rows too.
        self.keeps_rows = self.rows_interact or (
            model.rope is not None and prompt.longest > model.rope.fixed_until
        )
        manager = self.runner.cache
        self._has_draft_cache = bool(self.runner.drafter) and not prompt.by_host
        if self._has_draft_cache and prompt.past:
            self._has_draft_cache = draft_cache.is_whole(prompt.cache, manager, len(prompt.kept), prompt.past)

    def check_drafter(self) -> None:
        """Checks that the runner's drafter will have seen all of the prompt."""
        if self.prompt.by_host:
            raise UnsupportedError("transformers runs the prefill, for images, embeddings or padding")
        if not self._has_draft_cache:
            raise UnsupportedError("its cache was filled or cut by something other than this generate")

    @property
    def keeps_pages(self) -> bool:
        """Whether transformers' cache would keep more than the model's window."""
        if self.prompt.cache is None:
            return False
        held = [getattr(layer, "sliding_window", math.inf) for layer in self.prompt.cache.layers]
        return max(held, default=math.inf) > self.runner.cache.window

    def prompts(self, rows: list[list[int]]) -> list[tuple[list[int], int]]:
        """Of each row of ids: the tokens that we prefill, and the position of the prompt's last."""
        prompt = self.prompt
        if prompt.by_host:
            return [([], length - 1) for length in prompt.lengths]
        found, count = [], prompt.width - prompt.past
        for row, kept, length in zip(
            rows, prompt.kept[:, prompt.past :].tolist(), prompt.lengths, strict=True
        ):
            tokens = [*itertools.compress(row[-count:], kept)]
            found.append((checked_tokens(tokens, "input_ids", self.vocabulary), length - 1))
        return found

    def restorer(self) -> Callable[[list[int]], None] | None:
        """What copies transformers' cache into the slots, if it holds any of the prompt."""
        prompt, runner = self.prompt, self.runner

        def restore(slots: list[int]) -> None:
            if runner.model.rope is not None:  # transformers' prefill may have changed the frequencies
                runner.model.rope.refresh()
            kept = prompt.kept if prompt.by_host else prompt.kept[:, : prompt.past]
            caches.read(prompt.cache, runner, slots, kept, prompt.shifts)
            if self._has_draft_cache and runner.drafter:
                draft_cache.restore(prompt.cache, runner.cache, slots, kept)

        return restore if prompt.by_host or prompt.past else None

    def prepare(self, request: Request) -> None:
        self.runner.refresh_packs()
        if self.prompt.by_host and self.runner.on_gpu and self.runner.cache.has_gdn_state:
            _load_linalg(self.backend.device)
        self.backend.prepare(request)
        if self._has_tail(request):
            self.runner.tactics.plan_tail(len(request.sequences))

    def _has_tail(self, request: Request) -> bool:
        """Whether it is a rollout: a large batch, or a trainer's, whose rows may end far apart."""
        params = request.sequences[0].params
        may_end_apart = bool(params.stop_token_ids) or request.lookahead < math.inf
        is_rollout = len(request.sequences) > _FEW_ROWS or self.runner.is_in_training_mode
        return is_rollout and may_end_apart and not request.keeps_rows and params.max_new_tokens > _FEW_TOKENS

    def release(self, request: Request) -> None:
        try:
            with self.backend.session():
                self.drivers.scheduler.release(request)
                if self.drivers.scheduler.is_idle:
                    self.runner.cache.close_all()  # Ctrl-C may have cut a change short
                    self.runner.shrink(wholly=isinstance(request.error, torch.OutOfMemoryError))
        finally:
            self.drivers.wake()

    def follow(self) -> None:
        """Takes up a change of the model. Raises `UnsupportedError` if transformers must go on instead."""
        before = self.binding
        if self.prompt.cache is None:
            raise UnsupportedError("use_cache is off")
        with self.runner.session():
            model = self.binding = self.runner.model
        if new := [
            name for name in (*model.calls.reasons, *model.calls.hooks) if name not in before.calls.reasons
        ]:
            raise UnsupportedError(f"{new[0]}: {model.calls.reasons[new[0]]}")
        if model.calls.uncaptured and model.signature() != before.signature():
            raise UnsupportedError("a hook may be changing it at every step")
        if model.calls.sees_batch > before.calls.sees_batch or _cache_layout(model) != _cache_layout(before):
            raise UnsupportedError("its layers are not the same")

    def hand_back(self, request: Request, fed: int, count: int) -> None:
        """Appends the last `count` columns to transformers' cache, after so many new tokens
        have been `fed`.
        """
        prompt, slots = self.prompt, self.backend.settled(request)
        kept = F.pad(prompt.kept, (0, fed), value=True)
        held = torch.tensor([self.runner.cache.lengths[slot] for slot in slots], device="cpu")
        kept &= kept.cumsum(1) <= held[:, None]  # a row may have left the batch
        with callers_mode():
            caches.extend(prompt.cache, self.runner, slots, kept, prompt.shifts, count)
        if self._has_draft_cache and self.runner.drafter:
            draft_cache.keep(prompt.cache, self.runner.cache, slots, kept)

    def outcome(self) -> tuple[str, int, str | None]:
        """The path, the rows of the graph, and the reason for a path that is slower."""
        runner, batch = self.runner, len(self.prompt.kept)
        rows = runner.tactics.rows_for(batch)
        if not runner.on_gpu:
            return "references", rows, ON_CPU
        if reason := runner.uncaptured_reason():
            return "uncaptured", rows, reason
        if rows in runner.tactics.counts:
            return "planned", rows, None
        return "stock step", rows, f"{batch} sequences are more than the plan's largest count"


@functools.cache
def _load_linalg(device: torch.device) -> None:
    """For transformers' GDN prefill. torch loads it at first use, which fails in two threads at once."""
    with graphs.no_capture:
        one = torch.ones(1, 1, dtype=torch.float32, device=device)
        torch.linalg.solve_triangular(one, one, upper=False)


def _cache_layout(model: Model) -> object:
    rope, indices = model.rope, [layer.cache_index for layer in model.layers]
    return indices, model.spec.vocabulary, model.scored, rope and rope.fixed_until
