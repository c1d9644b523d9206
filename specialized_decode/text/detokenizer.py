"""Turns tokens into text as they come, in whole characters and up to a stop string."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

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

    def add(self, token: int) -> str:
        self._undecoded.append(token)
        if (text := self._stream.step(self._tokenizer, token)) is None:
            return ""
        self._undecoded.clear()
        return self._release(text)

    def end(self) -> str:
        """What was held back. An unfinished character becomes U+FFFD, as in the tokenizer's own `decode`."""
        if self.has_stopped:
            return ""
        return self._release(self._tokenizer.decode(self._undecoded, self._skips)) + self._held

    def _release(self, more: str) -> str:
        text, self.length = self._held + more, self.length + len(more)
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped, self._held = True, ""
            return text[: min(found)[1]]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        end = next(starts, len(text)) if self._stops else len(text)
        self._held = text[end:]
        return text[:end]
