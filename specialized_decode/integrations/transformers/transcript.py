"""What transformers' loop does with each token in Python: processors, criteria and the streamer."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from ...errors import SamplingError
from ...jit.streams import SideStream
from ...models.proof import release
from ...operands import DecodeMetadata, upload
from ...ops import tokens as kernel
from ...reference import tokens as reference
from ...sampler import NO_TOKEN, RING_DEPTH, OutputRing, Sampler
from ...sampling_params import SamplingParams
from .choosing import Choosing
from .generation_code import is_transformers_own


@functools.cache
def _streams_last() -> bool:
    """Whether this release shows a token to the criteria before the streamer."""
    return hasattr(transformers.generation.utils, "StopCheck")


class _Chosen(NamedTuple):
    tokens: Tensor  # [rows, 1]
    done: list[Any]  # what each criterion gave
    by_all_criteria: bool


def _read_tokens(column: Tensor) -> list[int]:
    if NO_TOKEN in (tokens := [each for (each,) in column.tolist()]):
        raise SamplingError.of_logits()
    return tokens


def _may_stop(criterion: Any, tokens: list[int]) -> bool:
    """Stop strings take longer than a small model's step, and most tokens can end none, by
    their own table.
    """
    if (
        type(criterion) is not transformers.StopStringCriteria
        or transformers.__version__ not in release.TESTED
    ):
        return True
    table, first = criterion.embedding_vec, criterion.max_valid_positions * criterion.num_stop_strings
    return any(max(table[min(token, len(table) - 1)].tolist()[first:-1]) > 0 for token in tokens)


class Transcript:
    """The ids of a call so far. A finished row is padded until the last one finishes."""

    def __init__(
        self, ids: Tensor, choosing: Choosing, criteria: Any, config: Any, streamer: Any, kept: list[str]
    ) -> None:
        self._ids, self._choosing, self._criteria, self._streamer = ids, choosing, criteria, streamer
        self._columns: list[list[int]] = []  # that `_ids` lacks
        self._last: list[int] = []
        self.prompt_length, self.running = ids.shape[1], [True] * len(ids)
        self.kept: dict[str, tuple[Tensor, ...]] = dict.fromkeys(kept, ())
        pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self.pad: int | None = int(config._pad_token_tensor) if pads else None
        # transformers' own criteria take ids on the CPU, where they wait for no step.
        beside_steps = choosing.criteria if choosing.processors is None else []
        own = [each for each in beside_steps if is_transformers_own(each)]
        self._own_criteria, self._cpu_ids = own, ids.cpu() if own else None
        self._users_criteria = [each for each in beside_steps if not is_transformers_own(each)]
        # On the steps' own stream, a criterion would wait for the step that is queued.
        self._side_stream = SideStream(ids.device) if self._users_criteria and ids.is_cuda else None
        self._has_plain_list = is_transformers_own(choosing.processors)
        self._draws: _Draws | None = None

    @property
    def new_tokens(self) -> int:
        return self._ids.shape[1] + len(self._columns) - self.prompt_length

    @property
    def ids(self) -> Tensor:
        if len(self._columns) == len(self.running) == 1:  # as a criterion asks at each token: no upload
            self._ids = F.pad(self._ids.long(), (0, 1), value=self._columns[0][0])
        elif self._columns:
            new = upload([*zip(*self._columns, strict=True)], self._ids.device, torch.int64)
            self._ids = torch.cat([self._ids, new], dim=1)
        self._columns = []
        return self._ids

    @property
    def is_observed(self) -> bool:
        return self._streamer is not None or bool(self._choosing.criteria)

    def append(self, tokens: list[int]) -> None:
        """Takes a token for each row that the kernel has chosen."""
        if self.pad is not None:
            tokens = [token if runs else self.pad for token, runs in zip(tokens, self.running, strict=True)]
        self._columns.append(tokens)
        self._last = tokens
        self._follow_params(tokens)

    def _follow_params(self, tokens: list[int]) -> None:
        """Ends rows as the criteria would that the parameters stand for."""
        params = self._choosing.params
        stops, is_full = params.stop_token_ids or (), self.new_tokens >= params.max_new_tokens
        self.running = [
            runs and not is_full and each not in stops
            for runs, each in zip(self.running, tokens, strict=True)
        ]

    def show_last(self, watching: contextlib.AbstractContextManager[object]) -> None:
        """Shows the token that `append` took to the streamer and the criteria, beside the next step."""
        if self._cpu_ids is not None:
            self._cpu_ids = torch.cat([self._cpu_ids, torch.tensor(self._last, device="cpu")[:, None]], dim=1)
        with self._side_stream or contextlib.nullcontext():
            ids = self.ids if self._users_criteria else None
            if _streams_last():
                self._judge_others(ids, watching)
            if self._streamer is not None:
                tokens = torch.tensor(self._last, device="cpu")
                with watching:
                    self._streamer.put(tokens)
            if not _streams_last():
                self._judge_others(ids, watching)

    def _judge_others(self, ids: Tensor | None, watching: contextlib.AbstractContextManager[object]) -> None:
        for criterion in self._own_criteria:
            if _may_stop(criterion, self._last):
                self._stop(criterion(self._cpu_ids, None))
        for criterion in self._users_criteria:
            with watching:
                done = criterion(ids, None)
            self._stop(done)

    def _stop(self, done: Any) -> None:
        """`done` is for each row, or for all."""
        if done is not False:
            ended = torch.as_tensor(done).expand(len(self.running)).tolist()
            self.running = [runs and not ends for runs, ends in zip(self.running, ended, strict=True)]

    def stay_in_order(self) -> None:
        """From now on, no step runs beside the caller's code."""
        self._side_stream = None

    def choose(
        self, logits: Tensor, processors: Any, params: list[SamplingParams], *, stock: bool
    ) -> _Chosen:
        """Runs all of Python's part on FP32 logits. Gives what `read` takes, which may be under way.

        With `stock`, it needs no kernel of ours, and calls every criterion.
        """
        ids = self.ids
        if self.new_tokens and self._has_plain_list and not stock:
            # The list itself would inspect each one's signature again, which takes longer than most do.
            scores = functools.reduce(lambda scores, each: each(ids, scores), processors, logits)
        else:
            scores = processors(ids, logits)
        if self.kept:
            self.kept = {
                name: (*kept, scores if name == "scores" else logits) for name, kept in self.kept.items()
            }
        if params[0].temperature:
            if self._draws is None or self._draws.params is not params:
                self._draws = _Draws(params, self.new_tokens, ids.device)
            tokens, reported = self._draws.next(scores, self.new_tokens, stock)
        else:
            tokens = reported = scores.argmax(-1, keepdim=True)
        if self.pad is not None and not all(self.running):
            ended = upload(self.running, ids.device)[:, None] == 0
            tokens, reported = tokens.masked_fill(ended, self.pad), reported.masked_fill(ended, self.pad)
        self._ids = torch.cat([ids, tokens], dim=1)
        criteria, kept = [self._criteria] if stock else self._choosing.criteria, self.kept.get("scores")
        done = [each(self._ids, kept) for each in criteria if _streams_last()]
        if self._streamer is not None:
            self._streamer.put(torch.tensor(_read_tokens(reported), device="cpu"))
        done += [each(self._ids, kept) for each in criteria if not _streams_last()]
        return _Chosen(reported, done, any(each is self._criteria for each in criteria))

    def read(self, chosen: _Chosen) -> list[int]:
        tokens = _read_tokens(chosen.tokens)
        for each in chosen.done:
            self._stop(each)
        if not chosen.by_all_criteria:
            self._follow_params(tokens)
        return tokens

    def judge_again(self) -> None:
        """For when the streamer may have changed a criterion that the kernel stood in for."""
        if not _streams_last() and self.new_tokens:
            followed = [each for each in self._criteria if each not in self._choosing.criteria]
            self._stop(type(self._criteria)(followed)(self.ids, None))


class _Draws:
    """Samples one token a row after another, with the noise that a step would take."""

    def __init__(self, params: list[SamplingParams], index: int, device: torch.device) -> None:
        self.params, rows = params, len(params)
        self._sampler, self._ring = Sampler(rows, 0, device), OutputRing.empty(rows, device)
        for row, each in enumerate(params):
            self._sampler.load(row, each, origin=0)
        self._tokens, slots, positions = upload([[0] * rows, [*range(rows)], [index] * rows], device)
        self._rows, self._column = DecodeMetadata(slots, positions), self._tokens[:, None]
        self._reported = self._ring.tokens[:, :, None].unbind()

    def next(self, scores: Tensor, index: int, plain: bool) -> tuple[Tensor, Tensor]:
        """Two columns of the tokens. Only the second may hold `NO_TOKEN`."""
        (reference if plain else kernel).advance_sampled(
            scores, self._sampler, self._tokens, self._rows, self._ring
        )
        return self._column, self._reported[index % RING_DEPTH]
