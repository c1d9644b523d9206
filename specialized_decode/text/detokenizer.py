"""Turns tokens into text as they come, in whole characters and up to a stop string."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tokenizers.decoders import DecodeStream

_RUN = 32
_CONTEXT = 8  # tokens of a prompt, which decide whether the first new one begins with a space


class Detokenizer:
    """What may still turn into a stop string is held back."""

    def __init__(
        self, tokenizer: Any, stops: Sequence[str] = (), *, after: Sequence[int] = (), special: bool = False
    ) -> None:
        """The text continues the tokens `after`. With `special`, special tokens are spelled out."""
        self._tokenizer, self._stops, self._skips = tokenizer.backend_tokenizer, stops, not special
        context = [*after[-_CONTEXT:]]
        if self._tokenizer.decode(context, self._skips).endswith("\ufffd"):  # the stream would repeat it
            context = []
        self._stream = DecodeStream(context or None, self._skips)
        self._undecoded: list[int] = []
        self._held = ""
        self.length = 0  # of the text so far, with what is held back
        self.has_stopped = False

    def add(self, token: int, *, may_stop: bool = True) -> str:
        self._undecoded.append(token)
        if (text := self._stream.step(self._tokenizer, token)) is None:
            return self._release(self._rubbish(), may_stop)
        self._undecoded.clear()
        return self._release(text, may_stop)

    def _rubbish(self) -> str:
        """Gives up on a long run of tokens without a character, which the stream would decode each time."""
        old, last = self._undecoded[:-3], self._undecoded[-3:]  # which may begin one
        if len(old) < _RUN or self._tokenizer.decode(self._undecoded[-_RUN:], self._skips).strip("\ufffd"):
            return ""
        self._stream, self._undecoded = DecodeStream(None, self._skips), last
        self._stream.step(self._tokenizer, last)
        return self._tokenizer.decode(old, self._skips)

    def end(self) -> str:
        """What was held back. An unfinished character becomes U+FFFD, as in the tokenizer's own `decode`."""
        if self.has_stopped:
            return ""
        return self._release(self._tokenizer.decode(self._undecoded, self._skips)) + self._held

    def _release(self, more: str, may_stop: bool = True) -> str:
        text, self.length = self._held + more, self.length + len(more)
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found and may_stop:
            self.has_stopped, self._held = True, ""
            return text[: min(found)[1]]
        end = next(filter(partial(self._may_begin_stop, text), range(len(text))), len(text))
        self._held = text[end:]
        return text[:end]

    def _may_begin_stop(self, text: str, at: int) -> bool:
        return any(len(stop) > len(text) - at and stop.startswith(text[at:]) for stop in self._stops)
