"""One call of transformers' `generate` on our steps, after transformers has prepared it."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from ...engine import generating
from ...errors import KernelError, UnsupportedError, first_line, unsupported_reason
from ...operands import NO_TOKEN, Settings
from ...speculative.policy import Speculation
from ..token_ids import checked_tokens
from . import choosing
from .arguments import CACHE_NAMES
from .drafting import Drafting
from .host_batch import HostBatch
from .own_batch import OwnBatch
from .prompts import Prompt
from .supervision import Supervisor


@dataclasses.dataclass
class Generation:
    """Gives what transformers' own loop would: a finished row is padded until the last one finishes.

    The caller's own code (processors, criteria, the cache) runs outside the batch's turns, in the caller's
    modes. If our steps cannot go on, transformers' own do.
    """

    batch: OwnBatch | HostBatch
    prompt: Prompt
    ids: Tensor  # grows as tokens are chosen
    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    drafting: Drafting | None
    on_stock: Callable[[str], None]  # is told why transformers' steps take over

    def __post_init__(self) -> None:
        kept = [name for name in ("scores", "logits") if getattr(self.config, f"output_{name}")]
        self._kept: dict[str, tuple[Tensor, ...]] = dict.fromkeys(
            kept if self.config.return_dict_in_generate else (), ()
        )
        self._running = torch.ones(len(self.ids), dtype=torch.bool, device=self.ids.device)
        self._pads = any(hasattr(each, "eos_token_id") for each in self.criteria)
        self._stops, self._given = choosing.stop_tokens(self.criteria), self.ids.shape[1]
        self._rule = choosing.rule_of(self.processors, self.criteria, self.config.do_sample, self.ids.shape)
        self._handed = self.prompt.past  # the columns that transformers' cache has been given
        self._in_users_code = False
        self.why_stock: str | None = None
        self.speculation: Speculation | None = None
        self._undrafted: str | None = None  # why
        if self.drafting and (self.prompt.lengths != [self._given] or self.prompt.by_host):
            self.drafting, self._undrafted = (
                None,
                "nothing is drafted for a batch, padding, embeddings or images",
            )
        elif self.drafting and (
            not isinstance(self.batch, OwnBatch)
            or unsupported_reason(self.batch.engine.model.check_verifiable)
        ):
            self.drafting, self._undrafted = None, "nothing is drafted: the model changed during the call"
        if self._kept:
            self._rule = f"output_{kept[0]}"
        elif (
            self.prompt.hands_back and len(self.ids) > 1 and self._stops
        ):  # the finished rows' padding goes into the cache too
            self._rule = "stop tokens in a batch whose cache is handed back"
        elif (
            self.batch.rows_interact and len(self.ids) > 1 and self._stops
        ):  # and here it may reach the other rows
            self._rule = "stop tokens in a batch that a hook or a module sees whole"
        on_device = not isinstance(self._rule, str)
        self._supervisor = Supervisor(
            self.batch, self.processors, self.criteria, self.streamer, on_device=on_device
        )
        if self.drafting and self._supervisor.active and self.prompt.hands_back and not on_device:
            self.drafting, self._undrafted = (
                None,
                "nothing is drafted: your own processor or criterion might read the cache",
            )

    @property
    def new_tokens(self) -> int:
        return self.ids.shape[1] - self._given

    @property
    def reasons(self) -> list[str]:
        """For anything slower than it could be."""
        on_host = f"tokens are chosen on the host, for {self._rule}" if isinstance(self._rule, str) else None
        return [
            each
            for each in (on_host, self.speculation.reason if self.speculation else self._undrafted)
            if each
        ]

    def prepare(self) -> None:
        """Plans, while stock can still take over. Raises `UnsupportedError` or `KernelError` if it must."""
        count = max(1, choosing.max_length(self.criteria) - self._given - 1)
        with self.batch.turn():
            self.batch.prepare(
                1 if isinstance(self._rule, str) else min(count, generating.STRETCH),
                sampling=self._sampling(),
            )
            if self.drafting and isinstance(self.batch, OwnBatch):
                checked_tokens(
                    self.ids[0], "input_ids", self.batch.vocabulary
                )  # drafts come from the cached ones too
                try:
                    self.drafting.plan(self.batch.engine)
                except KernelError as error:
                    self.drafting, self._undrafted = None, f"nothing is drafted: {first_line(error)}"

    def run(self, model: Any, inputs: dict[str, Any]) -> Any:
        with self.batch.opened(reversible=self._supervisor.may_void_steps):
            if self._choose(logits := self._prefill(model, inputs)) and not self.why_stock:
                try:
                    self._decode(logits)
                except (KernelError, UnsupportedError) as error:
                    if self._in_users_code:
                        raise
                    self._leave(first_line(error))
                    self._hand_back(self.new_tokens - 1)
            if not self.why_stock and self.prompt.hands_back:
                self._hand_back(self.new_tokens - 1)
        if self.why_stock and self._goes_on():
            self._decode_stock(model, inputs)
        if self.streamer is not None:
            self.streamer.end()
        if not self.config.return_dict_in_generate:
            return self.ids
        output = transformers.generation.GenerateDecoderOnlyOutput
        name = next(field.name for field in dataclasses.fields(output) if field.name in CACHE_NAMES)
        return output(sequences=self.ids, **self._kept, **{name: self.prompt.cache})

    def _goes_on(self) -> bool:
        if (
            not isinstance(self._rule, str) and not _streams_last()
        ):  # the streamer may have changed the criteria
            self._judge()
        return bool(self._running.any())

    def _leave(self, reason: str) -> None:
        self.why_stock = f"from new token {self.new_tokens + 1} on: {reason}"
        self._supervisor.active = False
        self.on_stock(reason)

    def _hand_back(self, fed: int) -> None:
        """Brings transformers' cache up to so many new tokens."""
        if self.prompt.cache is not None and (count := self.prompt.width + fed - self._held()):
            self.batch.hand_back(fed, count)
            self._handed = self.prompt.width + fed

    @contextlib.contextmanager
    def _users_turn(self, fed: int, stop_steps: Callable[[], None] = lambda: None) -> Iterator[None]:
        def catch_up() -> None:
            stop_steps()
            self._hand_back(fed)

        self._in_users_code = True  # and so it stays if that code raises
        with self._supervisor.guarding(self.prompt.cache if self.prompt.hands_back else None, catch_up):
            yield
        self._in_users_code = False

    def _held(self) -> int:
        """A cache that is not the caller's may have been emptied."""
        return self._handed if self.prompt.hands_back else int(self.prompt.cache.get_seq_length())

    def _sampling(self) -> bool:
        """Plain argmax is fused into the head, but it overruns a stop token, which a cache would show."""
        if isinstance(self._rule, str):
            return False
        plain = self._rule.settings == Settings(0) and self._rule.banned_until <= self._given + 1
        return not plain or (self.prompt.hands_back and bool(self._stops))

    def _prefill(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        if isinstance(self.batch, OwnBatch) and not self.prompt.by_host:
            try:
                with self.batch.turn():
                    return self.batch.prefill(self.ids)
            except (KernelError, UnsupportedError) as error:
                self._leave(first_line(error))
        logits = model._prefill(self.ids, self.config, inputs).logits[:, -1]
        if self.why_stock:
            return logits
        if (held := int(self.prompt.cache.get_seq_length())) != self.prompt.width:
            self._leave(
                f"the model's prefill left {held} tokens in its cache, not the prompt's {self.prompt.width}"
            )
        else:
            self._handed = held
            with self.batch.turn():
                self.batch.take_over()
        return logits

    def _choose(self, logits: Tensor) -> bool:
        """One token for each row, as transformers chooses it. Gives whether any row goes on."""
        with self._users_turn(self.new_tokens):
            failed = self._append_choice(logits)
        self._supervisor.look(is_first=self.new_tokens == 1)  # while the GPU may still be at work
        _require_sampled(failed)
        return bool(self._running.any())

    def _append_choice(self, logits: Tensor) -> Tensor | None:
        logits = logits.to(self.ids.device, torch.float32, copy=True)
        scores = self.processors(self.ids, logits)
        self._kept = {
            name: (*kept, scores if name == "scores" else logits) for name, kept in self._kept.items()
        }
        tokens, failed = _sample(scores) if self.config.do_sample else (scores.argmax(-1), None)
        if self._pads:
            tokens = torch.where(self._running, tokens, self.config._pad_token_tensor.to(tokens.device))
        self.ids = torch.cat([self.ids, tokens[:, None]], dim=1)
        if _streams_last():
            self._judge()
        if self.streamer is not None:
            _require_sampled(failed)
            self._supervisor.stream(tokens.cpu())
        if not _streams_last():
            self._judge()
        return failed

    def _judge(self) -> None:
        self._running &= ~self.criteria(self.ids, self._kept.get("scores"))

    def _decode(self, logits: Tensor) -> None:
        size, rule = (
            len(self.ids),
            self._rule if not isinstance(self._rule, str) and self._sampling() else None,
        )
        draws = self.config.do_sample and rule is not None
        seeds = torch.randint(2**63 - 1, (size,), device=self.batch.device).tolist() if draws else [0] * size
        with self.drafting.drafter(rule, seeds[0]) if self.drafting else contextlib.nullcontext() as drafter:
            if drafter is not None and isinstance(self.batch, OwnBatch):
                self.speculation = Speculation(self.batch, drafter)
            elif self.drafting:
                self._undrafted = "nothing is drafted: another call is using the assistant"
            if isinstance(self._rule, str):
                self._decode_on_host(logits)
            else:
                self._decode_on_device(rule, seeds)

    def _decode_stock(self, model: Any, inputs: dict[str, Any]) -> None:
        count, fed = self.new_tokens, 1 if inputs["use_cache"] else None
        while True:
            inputs, count = model._update_model_kwargs_for_generation({}, inputs, num_new_tokens=count), 1
            step = model.prepare_inputs_for_generation(self.ids, next_sequence_length=fed, **inputs)
            if not self._choose(model(**step, return_dict=True).logits[:, -1]):
                return

    def _verify_on_host(self, speculation: Speculation) -> bool | None:
        """Gives whether the row goes on, or None if a plain step is due."""
        history = self.ids[0].tolist()
        checked_tokens(history[-1:], "the chosen tokens", self.batch.vocabulary)
        with self.batch.turn():
            if (
                verified := speculation.verify(history, choosing.max_length(self.criteria) - len(history))
            ) is None:
                return None
            draft, logits = verified.draft, verified.logits.clone()
        taken = 1
        while (goes_on := self._choose(logits[:, taken - 1])) and not self._supervisor.has_seen_a_change:
            if draft[taken : taken + 1] != self.ids[0, -1:].tolist():
                break
            taken += 1
        with self.batch.turn():
            speculation.accept(draft, taken)
        return goes_on

    def _decode_on_host(self, logits: Tensor) -> None:
        # A finished row leaves, unless its logits, its cache or its further tokens can reach the result.
        leave = self._pads and not (self._kept or self.prompt.hands_back or self.batch.fixed)
        leave = leave and choosing.keep_rows_apart(self.processors)
        while True:
            self._supervisor.follow()
            if self.speculation and (goes_on := self._verify_on_host(self.speculation)) is not None:
                if goes_on:
                    continue
                return
            live = self._running.nonzero().squeeze(1).tolist() if leave else list(range(len(self.ids)))
            column = self.ids[:, -1].tolist()
            tokens = checked_tokens([column[row] for row in live], "the chosen tokens", self.batch.vocabulary)
            with self.batch.turn():
                self.batch.load(live, tokens, 1, sampling=False)
                fresh = self.batch.advance()[: len(live)].clone()
            logits = (
                fresh
                if len(live) == len(self.ids)
                else logits.index_put((torch.tensor(live, device=fresh.device),), fresh)
            )
            if not self._choose(logits):
                return

    def _decode_on_device(self, rule: generating.Rule | None, seeds: list[int]) -> None:
        rows, columns = [*map(generating.Row, self.ids.tolist(), seeds)], list[list[int]]()
        end, pad = (
            choosing.max_length(self.criteria),
            int(self.config._pad_token_tensor) if self._stops else 0,
        )
        try:
            while (count := end - self.ids.shape[1] - len(columns)) and any(
                row.history[-1] not in self._stops for row in rows
            ):
                self._supervisor.follow()
                with self.batch.turn(), contextlib.closing(self._steps(rows, count, rule)) as steps:
                    for chosen in steps:
                        columns.append([chosen.get(row, pad) for row in range(len(rows))])
                        if self.streamer is not None:
                            with self._users_turn(self.new_tokens + len(columns) - 1, steps.close):
                                self._supervisor.stream(torch.tensor(columns[-1], device="cpu"))
                        self._supervisor.look()
                        if self._supervisor.has_seen_a_change:
                            break
        finally:
            if columns:
                self.ids = torch.cat([self.ids, torch.tensor(columns, device=self.ids.device).T], dim=1)
                self._running = torch.tensor(
                    [row.history[-1] not in self._stops for row in rows], device=self.ids.device
                )

    def _steps(
        self, rows: list[generating.Row], count: int, rule: generating.Rule | None
    ) -> Generator[dict[int, int], None, None]:
        if self.speculation:
            return self.speculation.generate(rows[0], count, self._stops, rule, self._supervisor.is_void)
        return generating.generate(
            self.batch, rows, count, self._stops, rule, is_void=self._supervisor.is_void
        )


def _streams_last() -> bool:
    """Whether this release shows a token to the criteria before the streamer."""
    return hasattr(transformers.generation.utils, "StopCheck")


def _sample(scores: Tensor) -> tuple[Tensor, Tensor]:
    """A token for each row, and whether some row has no distribution. torch would end the process's use of
    the GPU for that.
    """
    probabilities = scores.softmax(-1)
    failed = probabilities[:, :1].isnan()  # then its whole row is
    return torch.multinomial(probabilities.masked_fill_(failed, 1), 1).squeeze(1), failed.any()


def _require_sampled(failed: Tensor | None) -> None:
    generating.require_chosen([NO_TOKEN] if failed is not None and failed else [])
