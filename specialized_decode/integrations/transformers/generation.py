"""One call of transformers' `generate` as a request to the scheduler, after transformers has prepared it."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from ...engine import graphs
from ...errors import KernelError, UnsupportedError, first_line
from ...jit.streams import current_stream
from ...sampler import Choice
from ...sampling_params import SamplingParams
from ...speculative.policy import Wish
from ..token_ids import checked_tokens
from . import choosing
from .arguments import CACHE_NAMES
from .call import Prepared, in_python_reason, request_of
from .call_drafts import CallDrafts
from .drafting import Drafting
from .fallback.batch import FallbackBatch
from .own_batch import OwnBatch
from .penalties import GeneratedTokenPenalty
from .supervision import Supervisor
from .transcript import Transcript


class Generation:
    """Gives what transformers' own loop would. If our steps cannot go on, transformers' own do.

    The caller's own code runs here, in the caller's thread and modes, and under no lock of ours.
    """

    def __init__(
        self, call: Prepared, batch: OwnBatch | FallbackBatch, on_stock: Callable[[str], None]
    ) -> None:
        """`on_stock` is told why transformers' steps take over."""
        self._call, self.batch, self._prompt, self._on_stock = call, batch, batch.prompt, on_stock
        config, size = call.config, call.ids.shape
        self._choosing = choosing.choosing_of(
            call.processors,
            call.criteria,
            config.do_sample,
            size,
            batch.scored,
            in_python_reason(call, batch),
        )
        for each in call.processors:
            if isinstance(each, GeneratedTokenPenalty):
                each.prompt_length = size[1]
        self.transcript = Transcript(
            call.ids, self._choosing, call.criteria, config, call.streamer, call.kept
        )
        self._supervisor = Supervisor(batch, call.processors, call.criteria, call.streamer, self._choosing)
        self._handed = batch.prompt.past  # the columns that transformers' cache has been given
        self._lacking = 0  # and those that it must run itself, if its steps take over
        self._logits: Tensor | None = None  # of transformers' prefill, and then the latest
        self._in_users_code = False
        self._drafts: CallDrafts | None = None
        self.stock_reason: str | None = None

    @property
    def reasons(self) -> list[str]:
        """For anything slower than it could be."""
        in_python, speculation = self._choosing.reason, self.request.speculation
        on_host = in_python and f"tokens are chosen on the CPU, for {in_python}"
        undrafted = self._drafts and self._drafts.reason and f"nothing is drafted: {self._drafts.reason}"
        return [each for each in (on_host, undrafted, speculation and speculation.reason) if each]

    def prepare(self, drafting: Drafting | None, wish: Wish | None) -> None:
        """Plans, while stock can still take over. Raises `UnsupportedError` or `KernelError` if it must."""
        with self.batch.backend.session():
            rows = len(self._call.ids)
            seeds = [0] * rows
            if self._call.config.do_sample:
                with graphs.no_capture:
                    drawn = torch.randint(2**63 - 1, (rows,), device=self.batch.backend.device)
                seeds = drawn.tolist()
            self._params = [dataclasses.replace(self._choosing.params, seed=seed) for seed in seeds]
            self.request = request_of(
                self._call, self.batch, self._choosing, self._params, supervised=self._supervisor.active
            )
            if isinstance(self.batch, OwnBatch):
                self._drafts = CallDrafts(self.batch, self.request, self._call.ids, wish, drafting)
            self.batch.prepare(self.request)

    def run(self) -> Any:
        call, transcript = self._call, self.transcript
        if self._prompt.by_host:
            self._prefill_stock()
        if not self.stock_reason:
            with self._drafts.proposing(self._params[0]) if self._drafts else contextlib.nullcontext():
                self._run_our_steps()
        if self.stock_reason:
            self._run_stock_steps()
        if call.streamer is not None:
            call.streamer.end()
        if not call.config.return_dict_in_generate:
            return transcript.ids
        output = transformers.generation.GenerateDecoderOnlyOutput
        name = next(field.name for field in dataclasses.fields(output) if field.name in CACHE_NAMES)
        return output(sequences=transcript.ids, **transcript.kept, **{name: self._prompt.cache})

    def _prefill_stock(self) -> None:
        call, prompt = self._call, self._prompt
        logits = call.model._prefill(call.ids, call.config, call.inputs).logits[:, -1]
        self._logits = self.request.logits = logits.to(call.ids.device)
        if not self.stock_reason:
            if (held := int(prompt.cache.get_seq_length())) != prompt.width:
                self._leave(
                    f"the model's prefill left {held} tokens in its cache, not the prompt's {prompt.width}"
                )
            self._handed = held

    def _run_our_steps(self) -> None:
        request, scheduler = self.request, self.batch.drivers.scheduler
        try:
            with self.batch.backend.session():  # which puts the scheduler's work after this stream's
                scheduler.submit(request)
            try:
                while any(self.transcript.running):
                    self._supervisor.check_goes_on()
                    if self._supervisor.has_seen_a_use():
                        self._run_in_order()
                    self.batch.drivers.acknowledge(request, self.transcript.new_tokens)
                    self._next_tokens()
            except (KernelError, UnsupportedError) as error:
                if self._in_users_code:
                    raise
                self._leave(first_line(error))
            if self.transcript.new_tokens and (self.stock_reason or self._prompt.hands_back):
                self._hand_back(self.transcript.new_tokens)
        finally:
            self.batch.release(request)

    def _next_tokens(self) -> None:
        """Waits for one token a row, or for all that are left if no code of the caller's sees them."""
        request, transcript, backend = self.request, self.transcript, self.batch.backend
        one_by_one = request.lookahead < math.inf or transcript.is_observed
        count = transcript.new_tokens + 1

        def is_ready() -> bool:
            if one_by_one and request.received >= count:
                return True
            is_paused = request.binding is not backend.binding and request.received == request.launched
            return is_paused or request.error is not None or request.is_finished

        self.batch.drivers.wait(is_ready, needs_turns=request.runs_owners_code)
        self.batch.drivers.scheduler.check([request])
        # The token that ran beside the caller's code is void if that code may have changed the model. Once a
        # further one has been launched, it had not. But all of a draft's tokens ran before that code.
        is_paused = request.binding is not backend.binding
        ran_beside = request.has_open_draft or (request.reversible and request.launched <= count)
        is_void = is_paused and self._supervisor.active and ran_beside
        if is_void or request.received < count:
            if request.error is not None and not is_void:
                raise request.error
            if request.is_finished and not is_void:
                raise UnsupportedError("its criteria let it go on beyond its length limit")
            self._follow()
        elif request.owner_chooses:
            self._supply()
        else:
            for index in range(count - 1, count if one_by_one else request.received):
                transcript.append(
                    [each.tokens[min(index, len(each.tokens) - 1)] for each in request.sequences]
                )
            if one_by_one:
                self._show()

    def _show(self) -> None:
        with self._users_turn(self.transcript.new_tokens):
            self.transcript.show_last(self._supervisor.watching())
        self._supervisor.look(self.request)
        self._finish_rows()

    def _supply(self) -> None:
        request, logits = self.request, self.request.logits
        assert logits is not None
        if request.stream is not None and request.stream is not (own := current_stream(logits.device)):
            own.wait_stream(request.stream)
            logits.record_stream(own)
        if len(request.rows) < len(request.sequences):
            assert self._logits is not None
            logits = self._logits.index_put((torch.tensor(request.rows, device=logits.device),), logits)
        self._logits = logits.clone() if len(request.sequences) > 1 and not request.keeps_rows else None
        tokens = self._choose(logits, self._choosing.processors, self._params)
        for each, token in zip(request.sequences, tokens, strict=True):
            each.append(Choice(token))
        if any(self.transcript.running):
            checked_tokens(
                [each.tokens[-1] for each in request.running], "the chosen tokens", self.batch.vocabulary
            )
        if not request.keeps_rows:
            self._finish_rows()

    def _choose(self, logits: Tensor, processors: Any, params: list[SamplingParams]) -> list[int]:
        with self._users_turn(self.transcript.new_tokens + 1):
            chosen = self.transcript.choose(logits, processors, params, stock=self.stock_reason is not None)
        self._supervisor.look(self.request)
        self.batch.drivers.scheduler.check([self.request])  # while the GPU may still be at work
        return self.transcript.read(chosen)

    def _finish_rows(self) -> None:
        """Without a pad token, a row goes on until all have finished."""
        if self.transcript.pad is not None and not all(self.transcript.running):
            rows = zip(self.request.sequences, self.transcript.running, strict=True)
            if ended := [each for each, runs in rows if not runs and not each.finish_reason]:
                self.batch.drivers.scheduler.finish(ended, "stop")

    def _run_in_order(self) -> None:
        """Takes back the step that has run beside the caller's code, and lets no other."""
        with self.batch.drivers.scheduler.rewound(self.request, self.transcript.new_tokens):
            self.request.lookahead = 1
        self.transcript.stay_in_order()

    def _follow(self) -> None:
        """Takes up a change of the model, from the last token that the caller has seen."""
        with self.batch.drivers.scheduler.rewound(self.request, self._kept(self.transcript.new_tokens)):
            try:
                self.batch.follow()
            except UnsupportedError as error:
                raise UnsupportedError(f"the model changed during the call: {error.reasons[0]}") from None
            self.request.binding = self.batch.binding

    def _kept(self, chosen: int) -> int:
        """The most tokens that a row keeps when the caller has seen so many. A round cannot be taken back."""
        request = self.request
        is_uneven = len(request.sequences) > 1 and request.speculation is not None
        return max(chosen, *(len(each.tokens) for each in request.sequences)) if is_uneven else chosen

    def _leave(self, reason: str) -> None:
        self.stock_reason = f"from new token {self.transcript.new_tokens + 1} on: {reason}"
        self._supervisor.active = False
        self._on_stock(reason)

    def _hand_back(self, chosen: int) -> None:
        """Brings transformers' cache up to where so many new tokens have been chosen.

        If some rows are beyond that, transformers runs those tokens itself.
        """
        prompt = self._prompt
        if self._kept(chosen) > chosen:
            self._lacking = prompt.width + chosen - 1 - self._handed
        elif prompt.cache is not None:
            with self.batch.drivers.scheduler.rewound(self.request, chosen):
                # A cache that is not the caller's may have been emptied.
                held = self._handed if prompt.hands_back else int(prompt.cache.get_seq_length())
                if count := prompt.width + chosen - 1 - held:
                    self.batch.hand_back(self.request, chosen - 1, count)
                    self._handed = held + count

    @contextlib.contextmanager
    def _users_turn(self, chosen: int) -> Iterator[None]:
        cache = self._prompt.cache if self._prompt.hands_back else None
        self._in_users_code = True  # and so it stays if that code raises
        with self._supervisor.guarding(cache, lambda: self._hand_back(chosen)):
            yield
        self._in_users_code = False

    def _run_stock_steps(self) -> None:
        call, transcript, inputs = self._call, self.transcript, self._call.inputs
        params = [SamplingParams(1, float(call.config.do_sample), seed=each.seed) for each in self._params]

        def choose(logits: Tensor) -> None:
            self._choose(logits.to(call.ids.device, torch.float32, copy=True), call.processors, params)

        if not transcript.new_tokens:
            if not self._prompt.by_host:
                self._prefill_stock()
            assert self._logits is not None
            choose(self._logits)
        else:
            transcript.judge_again()
        count, fed = transcript.new_tokens, 1 + self._lacking if inputs["use_cache"] else None
        while any(transcript.running):
            inputs, count = (
                call.model._update_model_kwargs_for_generation({}, inputs, num_new_tokens=count),
                1,
            )
            step = call.model.prepare_inputs_for_generation(
                transcript.ids, next_sequence_length=fed, **inputs
            )
            choose(call.model(**step, return_dict=True).logits[:, -1])
            fed = fed and 1
