"""Prints `generate`'s text as it comes, and times its tokens."""

import time
from typing import Any


class _NoText:
    def decode(self, tokens: Any, **_: Any) -> str:
        return "\n"  # after which a streamer drops the tokens that it has held


class Arrivals:
    """Stands in for the queue of transformers' `TextIteratorStreamer`, which puts a text for each token.

    With a streamer of another class, a call could not queue its rounds ahead. Without a `tokenizer`, nothing
    is printed.
    """

    def __init__(self, tokenizer: Any) -> None:
        from transformers import TextIteratorStreamer

        self.streamer: Any = TextIteratorStreamer(
            tokenizer or _NoText(), skip_prompt=True, skip_special_tokens=True
        )
        self.streamer.text_queue = self
        self._prints, self._start, self._times = tokenizer is not None, time.perf_counter(), list[float]()

    def put(self, text: str | None, timeout: float | None = None) -> None:
        """None ends the text."""
        self._times.append(time.perf_counter())
        if self._prints:
            print("\n" if text is None else text, end="", flush=True)

    @property
    def first_token_seconds(self) -> float:
        return self._times[0] - self._start

    def tokens_per_second(self, tokens: int, accepted: int) -> float | None:
        """Of a call with so many new tokens, `accepted` of them drafted.

        The first token waits for planning and the prefill, and the first step for its capture. A round's
        tokens come at once, so the later steps are timed, and each counts for the mean step's tokens.
        """
        if (steps := tokens - 1 - accepted) < 2:
            return None
        return (steps - 1) / (self._times[tokens - 1] - self._times[1]) * (tokens - 1) / steps
