"""Tokenizes conversations, and remembers their long turns.

With a hit in the prefix cache, tokenizing the earlier turns again would be most of the wait for a token.
"""

import array
import re
import threading
from collections import OrderedDict
from typing import Any

_LEAST, _MOST = 256, 2**24  # characters: of a turn that is remembered, and of all of them


class TurnEncoder:
    """A tokenizer cuts its text at special tokens first, so what lies between them is tokenized by itself."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._known, self._size = OrderedDict[str, "array.array[int]"](), 0  # the least recent first
        added = [*tokenizer.added_tokens_decoder.values()]
        marks = [
            re.escape(each.content)
            for each in added
            if each.special
            and re.fullmatch(r"<[^<>]+>", each.content)
            and not (each.lstrip or each.single_word or each.normalized)
            and not any(each.content in other.content[1:] for other in added)
        ]
        self._before_mark = re.compile(f"(?={'|'.join(marks)})" if marks else r"\Z")

    def __call__(self, text: str) -> list[int]:
        turns = [*filter(None, self._before_mark.split(text))]
        with self._lock:
            found = {turn: self._known[turn] for turn in turns if turn in self._known}
        if new := [*dict.fromkeys(turn for turn in turns if turn not in found)]:
            encoded = self._tokenizer(new, add_special_tokens=False, verbose=False)["input_ids"]
            found |= {turn: array.array("i", ids) for turn, ids in zip(new, encoded, strict=True)}
        self._remember({turn: ids for turn, ids in found.items() if len(turn) >= _LEAST})
        return [token for turn in turns for token in found[turn]]

    def _remember(self, turns: dict[str, "array.array[int]"]) -> None:
        with self._lock:
            for turn, ids in turns.items():
                self._size += 0 if self._known.pop(turn, None) is not None else len(turn)
                self._known[turn] = ids
            while self._size > _MOST:
                self._size -= len(self._known.popitem(last=False)[0])
