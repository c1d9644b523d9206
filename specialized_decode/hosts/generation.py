"""One call of transformers' `generate` on our steps, after transformers has prepared it."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from ..errors import KernelError, UnsupportedError, first_line
from ..operands import Settings
from ..runtime import generating
from ..runtime.speculating import Speculation
from . import choosing
from .arguments import checked_tokens
from .calls import CACHE_NAMES, Prompt
from .drafting import Drafting
from .host_batch import HostBatch
from .own_batch import OwnBatch


@dataclasses.dataclass
class Generation:
    """Gives what transformers' own loop would: a finished row is padded until the last one finishes.

    The caller's own code (processors, criteria, the cache) runs outside the batch's turns, in the caller's modes.
    """

    batch: OwnBatch | HostBatch
    prompt: Prompt
    ids: Tensor  # grows as tokens are chosen
    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    drafting: Drafting | None = None

    def __post_init__(self) -> None:
        kept = [name for name in ("scores", "logits") if getattr(self.config, f"output_{name}")]
        self._kept: dict[str, tuple[Tensor, ...]] = dict.fromkeys(kept if self.config.return_dict_in_generate else (), ())
        self._running = torch.ones(len(self.ids), dtype=torch.bool, device=self.ids.device)
        self._pads = any(hasattr(each, "eos_token_id") for each in self.criteria)
        self._stops, self._given = choosing.stop_tokens(self.criteria), self.ids.shape[1]
        self._rule = choosing.rule_of(self.processors, self.criteria, self.config.do_sample, self.ids.shape)
        self.speculation: Speculation | None = None
        self._undrafted: str | None = None  # why
        if self.drafting and (self.prompt.lengths != [self._given] or self.prompt.by_host):
            self.drafting, self._undrafted = None, "nothing is drafted for a batch, padding, embeddings or images"
        if self._kept:
            self._rule = f"output_{kept[0]}"
        elif self.prompt.hands_back and len(self.ids) > 1 and self._stops:  # the finished rows' padding goes into the cache too
            self._rule = "stop tokens in a batch whose cache is handed back"

    @property
    def new_tokens(self) -> int:
        return self.ids.shape[1] - self._given

    @property
    def reasons(self) -> list[str]:
        """For anything slower than it could be."""
        on_host = f"tokens are chosen on the host, for {self._rule}" if isinstance(self._rule, str) else None
        return [each for each in (on_host, self.speculation.stopped if self.speculation else self._undrafted) if each]

    def prepare(self) -> None:
        """Plans, while stock can still take over. Raises `UnsupportedError` or `KernelError` if it must."""
        count = max(1, choosing.max_length(self.criteria) - self._given - 1)
        with self.batch.turn():
            self.batch.prepare(1 if isinstance(self._rule, str) else min(count, generating.STRETCH), sampling=self._sampling())
            if self.drafting and isinstance(self.batch, OwnBatch):
                checked_tokens(self.ids[0], "input_ids", self.batch.vocabulary)  # drafts come from the cached ones too
                try:
                    self.drafting.plan(self.batch.engine)
                except KernelError as error:
                    self.drafting, self._undrafted = None, f"nothing is drafted: {first_line(error)}"

    def run(self, model: Any, inputs: dict[str, Any]) -> Any:
        batch, prompt = self.batch, self.prompt
        with batch.opened():
            logits = self._prefill(model, inputs)
            if self._choose(logits):
                self._decode(logits)
            fed = self.new_tokens - 1
            if prompt.hands_back and (count := prompt.width + fed - int(prompt.cache.get_seq_length())):
                batch.hand_back(fed, count)
        if self.streamer is not None:
            self.streamer.end()
        if not self.config.return_dict_in_generate:
            return self.ids
        name = next(field.name for field in dataclasses.fields(GenerateDecoderOnlyOutput) if field.name in CACHE_NAMES)
        return GenerateDecoderOnlyOutput(sequences=self.ids, **self._kept, **{name: prompt.cache if prompt.hands_back else None})

    def _sampling(self) -> bool:
        """Plain argmax is fused into the head, but it overruns a stop token, which a cache would show."""
        if isinstance(self._rule, str):
            return False
        plain = self._rule.settings == Settings(0) and self._rule.banned_until <= self._given + 1
        return not plain or (self.prompt.hands_back and bool(self._stops))

    def _prefill(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        if isinstance(self.batch, OwnBatch) and not self.prompt.by_host:
            with self.batch.turn():
                return self.batch.prefill(self.ids)
        logits = model._prefill(self.ids, self.config, inputs).logits[:, -1]
        if (held := int(self.prompt.cache.get_seq_length())) != self.prompt.width:
            raise UnsupportedError(f"the model's prefill left {held} tokens in its cache, not the prompt's {self.prompt.width}")
        with self.batch.turn():
            self.batch.take_over()
        return logits

    def _choose(self, logits: Tensor) -> bool:
        """One token for each row, as transformers chooses it. Gives whether any row goes on."""
        logits = logits.to(self.ids.device, torch.float32, copy=True)
        scores = self.processors(self.ids, logits)
        self._kept = {name: (*kept, scores if name == "scores" else logits) for name, kept in self._kept.items()}
        tokens = torch.multinomial(scores.softmax(-1), 1).squeeze(1) if self.config.do_sample else scores.argmax(-1)
        if self._pads:
            tokens = torch.where(self._running, tokens, self.config._pad_token_tensor.to(tokens.device))
        self.ids = torch.cat([self.ids, tokens[:, None]], dim=1)
        if self.streamer is not None:
            self.streamer.put(tokens.cpu())
        self._running &= ~self.criteria(self.ids, self._kept.get("scores"))
        return bool(self._running.any())

    def _decode(self, logits: Tensor) -> None:
        size, rule = len(self.ids), self._rule if not isinstance(self._rule, str) and self._sampling() else None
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

    def _verify_on_host(self, speculation: Speculation) -> bool | None:
        """Gives whether the row goes on, or None if a plain step is due."""
        history = self.ids[0].tolist()
        checked_tokens(history[-1:], "the chosen tokens", self.batch.vocabulary)
        with self.batch.turn():
            if (verified := speculation.verify(history, choosing.max_length(self.criteria) - len(history))) is None:
                return None
            draft, logits = verified.draft, verified.logits.clone()
        taken = 1
        while (goes_on := self._choose(logits[:, taken - 1])) and draft[taken : taken + 1] == self.ids[0, -1:].tolist():
            taken += 1
        with self.batch.turn():
            speculation.accept(draft, taken)
        return goes_on

    def _decode_on_host(self, logits: Tensor) -> None:
        # A finished row leaves, unless its logits, its cache or its further tokens can reach the result.
        leave = self._pads and not (self._kept or self.prompt.hands_back or self.batch.fixed)
        leave = leave and choosing.keep_rows_apart(self.processors)
        while True:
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
            logits = fresh if len(live) == len(self.ids) else logits.index_put((torch.tensor(live, device=fresh.device),), fresh)
            if not self._choose(logits):
                return

    def _decode_on_device(self, rule: generating.Rule | None, seeds: list[int]) -> None:
        rows, columns = [*map(generating.Row, self.ids.tolist(), seeds)], list[list[int]]()
        count = choosing.max_length(self.criteria) - self.ids.shape[1]
        pad = int(self.config._pad_token_tensor) if self._stops else 0
        with self.batch.turn():
            if self.speculation:
                steps = self.speculation.generate(rows[0], count, self._stops, rule)
            else:
                steps = generating.generate(self.batch, rows, count, self._stops, rule)
            for chosen in steps:
                columns.append([chosen.get(row, pad) for row in range(len(rows))])
                if self.streamer is not None:
                    self.streamer.put(torch.tensor(columns[-1], device="cpu"))
        self.ids = torch.cat([self.ids, torch.tensor(columns, device=self.ids.device).T], dim=1)
