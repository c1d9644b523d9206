"""One call of transformers' `generate` on our engine, after transformers has prepared it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from ..errors import UnsupportedError
from ..operands import Settings
from ..runtime import generating
from ..runtime.engine import Engine
from . import caches, choosing
from .arguments import checked_tokens
from .calls import CACHE_NAMES, Prompt


@dataclasses.dataclass
class Generation:
    """Gives what transformers' own loop would: a finished row is padded until the last one finishes.

    The caller's own code (processors, criteria, the cache) runs outside the engine's session, in the caller's modes.
    """

    engine: Engine
    prompt: Prompt
    ids: Tensor  # grows as tokens are chosen
    processors: Any
    criteria: Any
    config: Any
    streamer: Any

    def __post_init__(self) -> None:
        kept = [name for name in ("scores", "logits") if getattr(self.config, f"output_{name}")]
        self._kept: dict[str, tuple[Tensor, ...]] = dict.fromkeys(kept if self.config.return_dict_in_generate else (), ())
        self._running = torch.ones(len(self.ids), dtype=torch.bool, device=self.ids.device)
        self._pads = any(hasattr(each, "eos_token_id") for each in self.criteria)
        self._stops, self._given = choosing.stop_tokens(self.criteria), self.ids.shape[1]
        self._rule = choosing.rule_of(self.processors, self.criteria, self.config.do_sample, self.ids.shape)
        if self._kept:
            self._rule = f"output_{kept[0]}"
        elif self.prompt.hands_back and len(self.ids) > 1 and self._stops:  # the finished rows' padding goes into the cache too
            self._rule = "stop tokens in a batch whose cache is handed back"

    @property
    def new_tokens(self) -> int:
        return self.ids.shape[1] - self._given

    @property
    def host_reason(self) -> str | None:
        return f"tokens are chosen on the host, for {self._rule}" if isinstance(self._rule, str) else None

    def run(self, model: Any, inputs: dict[str, Any]) -> Any:
        engine, prompt, slots = self.engine, self.prompt, list[int]()
        try:
            logits = self._prefill(model, inputs, slots)
            if self._choose(logits):
                if isinstance(self._rule, str):
                    self._decode_on_host(slots, logits)
                else:
                    self._decode_on_device(slots, self._rule)
            fed = self.new_tokens - 1
            if prompt.hands_back and (count := prompt.width + fed - int(prompt.cache.get_seq_length())):
                caches.extend(prompt.cache, engine, slots, [length + fed for length in prompt.lengths], prompt.shifts, count)
        finally:
            for slot in slots:
                engine.sequences.close(slot)
        if self.streamer is not None:
            self.streamer.end()
        if not self.config.return_dict_in_generate:
            return self.ids
        name = next(field.name for field in dataclasses.fields(GenerateDecoderOnlyOutput) if field.name in CACHE_NAMES)
        return GenerateDecoderOnlyOutput(sequences=self.ids, **self._kept, **{name: prompt.cache if prompt.hands_back else None})

    def _prefill(self, model: Any, inputs: dict[str, Any], slots: list[int]) -> Tensor:
        """Opens a slot for each row, into `slots`."""
        engine, prompt = self.engine, self.prompt
        if prompt.by_host:
            logits = model._prefill(self.ids, self.config, inputs).logits[:, -1]
            if (held := int(prompt.cache.get_seq_length())) != prompt.width:
                raise UnsupportedError(f"the model's prefill left {held} tokens in its cache, not the prompt's {prompt.width}")
            with engine.session(check=False):
                slots += engine.sequences.open(len(self.ids))
                caches.read(prompt.cache, engine, slots, prompt.lengths, prompt.shifts)
            return logits

        counts = [min(length, prompt.width - prompt.past) for length in prompt.lengths]
        vocabulary = engine.model.spec.vocabulary
        rows = [
            checked_tokens(ids[-count:], "input_ids", vocabulary) for ids, count in zip(self.ids.tolist(), counts, strict=True)
        ]
        with engine.session(check=False):
            slots += engine.sequences.open(len(rows))
            if prompt.past:
                cached = [length - count for length, count in zip(prompt.lengths, counts, strict=True)]
                caches.read(prompt.cache, engine, slots, cached, prompt.shifts)
                return engine.prefill(slots, rows)
            # Equal prompts, as num_return_sequences makes them, are computed once.
            firsts = {tuple(tokens): row for row, tokens in reversed([*enumerate(rows)])}
            sources, distinct = [firsts[tuple(tokens)] for tokens in rows], sorted(firsts.values())
            logits = engine.prefill([slots[row] for row in distinct], [rows[row] for row in distinct])
            for row, source in enumerate(sources):
                if row != source:
                    engine.sequences.copy(slots[source], slots[row])
            return logits if len(distinct) == len(rows) else logits[[*map(distinct.index, sources)]]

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

    def _decode_on_host(self, slots: Sequence[int], logits: Tensor) -> None:
        # A finished row leaves, unless its logits, its cache or its further tokens can reach the result.
        leave = self._pads and not self._kept and not self.prompt.hands_back and choosing.keep_rows_apart(self.processors)
        while True:
            live = self._running.nonzero().squeeze(1).tolist() if leave else list(range(len(slots)))
            column = self.ids[:, -1].tolist()
            tokens = checked_tokens([column[row] for row in live], "the chosen tokens", self.engine.model.spec.vocabulary)
            with self.engine.session(check=False):
                fresh = self.engine.step([slots[row] for row in live], tokens, self.engine.shrunk(len(slots), len(live)))
            logits = fresh if len(live) == len(slots) else logits.index_put((torch.tensor(live, device=fresh.device),), fresh)
            if not self._choose(logits):
                return

    def _decode_on_device(self, slots: Sequence[int], rule: generating.Rule) -> None:
        size, device = (len(slots),), self.engine.sequences.device
        seeds = torch.randint(2**63 - 1, size, device=device).tolist() if self.config.do_sample else [0] * len(slots)
        rows, columns = [*map(generating.Row, slots, self.ids.tolist(), seeds)], list[list[int]]()
        # Plain argmax is fused into the head, but it overruns a stop token, which a cache would show.
        plain = rule.settings == Settings(0) and rule.banned_until <= self.ids.shape[1]
        plain = plain and not (self.prompt.hands_back and self._stops)
        count = choosing.max_length(self.criteria) - self.ids.shape[1]
        pad = int(self.config._pad_token_tensor) if self._stops else 0
        with self.engine.session(check=False):
            for chosen in generating.generate(self.engine, rows, count, self._stops, None if plain else rule):
                columns.append([chosen.get(row, pad) for row in range(len(rows))])
                if self.streamer is not None:
                    self.streamer.put(torch.tensor(columns[-1], device="cpu"))
        self.ids = torch.cat([self.ids, torch.tensor(columns, device=self.ids.device).T], dim=1)
