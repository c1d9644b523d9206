"""What the sampling kernel reads and writes.

All of it lies on the device, so one graph serves any request.
"""

import struct
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from . import limits
from ._arithmetic import ceil_div
from .operands import upload, upload_to
from .sampling_params import SamplingParams

NO_TOKEN = -1  # what the kernel reports for logits that give no distribution
NOT_TAKEN = -2  # what a round reports for the rows of a draft that its sequence has not taken
RING_DEPTH = 4  # steps whose choices can be read
BIASES = limits.BIAS_VALUES.most + 1  # the first is 0

_LAYOUT = struct.Struct("Q6f6i")  # `Sampling` of csrc/sampling/vocabulary.cuh
_WORDS = struct.Struct(f"{_LAYOUT.size // 4}i")


class Mark(IntEnum):
    """The units of a token's mark: two flags, the index of its bias, and how often it has been generated."""

    IN_PROMPT = 1
    STOPS = 2
    BIASED = 4
    COUNTED = 4 * BIASES


class SlotParams(NamedTuple):
    seed: int
    temperature: float
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    top_k: int
    marked: int
    origin: int
    min_new_tokens: int
    logprobs: int
    masked: int


class Choice(NamedTuple):
    token: int
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None


class OutputRing(NamedTuple):
    """A step writes a row's choice at `position % RING_DEPTH`."""

    tokens: Tensor  # int32 [RING_DEPTH, rows]
    logprobs: Tensor  # [RING_DEPTH, rows, 1 + 2 * the most]: the choice's, then pairs of token and value

    @classmethod
    def empty(
        cls, rows: int, device: torch.device, *, pinned: bool = False, depth: int = RING_DEPTH
    ) -> "OutputRing":
        """A `pinned` one lies on the CPU, so that reading it waits for no later step."""

        def empty(dtype: torch.dtype, *size: int) -> Tensor:
            place, pin = "cpu" if pinned else device, pinned and device.type == "cuda"
            return torch.empty(depth, *size, dtype=dtype, device=place, pin_memory=pin)

        return cls(empty(torch.int32, rows), empty(torch.float32, rows, 1 + 2 * limits.TOP_LOGPROBS.most))

    def read(self, positions: Sequence[int], logprobs: Sequence[int | None]) -> list[Choice]:
        """The choices of a finished step, whose rows stood at `positions` and asked for so
        many `logprobs`.
        """
        tokens, choices = self.tokens.tolist(), []
        for row, (position, count) in enumerate(zip(positions, logprobs, strict=True)):
            choice = Choice(tokens[position % RING_DEPTH][row])
            if count is not None and choice.token >= 0:
                own, *pairs = self.logprobs[position % RING_DEPTH, row, : 1 + 2 * count].tolist()
                choice = Choice(choice.token, own, dict(zip(map(int, pairs[::2]), pairs[1::2], strict=True)))
            choices.append(choice)
        return choices


class Sampler:
    """Each slot's parameters. With a `vocabulary` of 0 there is no room for biases, bans and penalties."""

    def __init__(self, slots: int, vocabulary: int, device: torch.device) -> None:
        self.params = torch.zeros(slots, _LAYOUT.size // 4, dtype=torch.int32, device=device)
        # One allocation. The biases alone would fit the spare end of a far larger block, and then keep it.
        widths = vocabulary, BIASES if vocabulary else 0, ceil_div(vocabulary, 32)
        words = torch.empty(slots * sum(widths), dtype=torch.int32, device=device)
        parts = zip(words.split([slots * width for width in widths]), widths, strict=True)
        self.marks, biases, self.masks = (part.view(slots, width) for part, width in parts)
        self.biases = biases.view(torch.float32)

    @property
    def marked(self) -> Tensor:
        """Whether each slot's marks are in use."""
        return self.params[:, SlotParams._fields.index("marked") + 1]  # the seed takes two words

    def load(
        self,
        slot: int,
        params: SamplingParams,
        origin: int,
        prompt: Sequence[int] = (),
        generated: Sequence[int] = (),
        *,
        masked: bool = False,
    ) -> None:
        """`origin` is the position whose logits choose the first new token.

        A slot that is `masked` needs `allow` before each draw.
        """
        packed = _LAYOUT.pack(
            (params.seed or 0) % 2**64,
            params.temperature and max(params.temperature, 1e-30),
            params.top_p,
            params.min_p,
            params.repetition_penalty,
            params.presence_penalty,
            params.frequency_penalty,
            params.top_k,
            params.changes_logits,
            origin,
            params.min_new_tokens,
            -1 if params.logprobs is None else params.logprobs,
            masked,
        )
        upload_to(self.params[slot], _WORDS.unpack(packed))
        if params.changes_logits:
            self._mark(slot, params, prompt, generated)

    def allow(self, slot: int, mask: bytes) -> None:
        """`mask` has a bit for each token, the lowest first, in whole words of 32 bits."""
        words = torch.frombuffer(bytearray(mask), dtype=torch.int32, count=self.masks.shape[1])
        self.masks[slot].copy_(words, non_blocking=True)

    def params_of(self, slot: int) -> SlotParams:
        return SlotParams(*_LAYOUT.unpack(_WORDS.pack(*self.params[slot].tolist())))

    def _mark(
        self, slot: int, params: SamplingParams, prompt: Sequence[int], generated: Sequence[int]
    ) -> None:
        """Tokens outside the vocabulary are passed over."""
        bias = params.logit_bias or {}
        values = {value: index for index, value in enumerate({0.0: 0} | dict.fromkeys(bias.values()))}
        marks = Counter({token: values[value] * Mark.BIASED for token, value in bias.items()})
        marks.update(dict.fromkeys(params.stop_token_ids or (), Mark.STOPS))
        marks.update(dict.fromkeys(prompt if params.repetition_penalty != 1 else (), Mark.IN_PROMPT))
        most = 2**31 // Mark.COUNTED - 1
        marks.update({token: min(count, most) * Mark.COUNTED for token, count in Counter(generated).items()})
        upload_to(self.biases[slot, : len(values)], [*values])
        self.marks[slot].zero_()
        if inside := [
            (token, int(mark)) for token, mark in marks.items() if 0 <= token < self.marks.shape[1]
        ]:
            tokens, words = upload(inside, self.marks.device).T
            self.marks[slot, tokens] = words
