"""Keeps what prompts have computed, for later ones that begin alike.

Whole pages form a tree, by their tokens. GDN state cannot be cut back, so a hybrid resumes only where a copy
of its state was kept: shortly before a prompt's end, where it has left an earlier one, and at intervals.
"""

import contextlib
from collections import OrderedDict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..cache.manager import CacheManager
from ..operands import PAGE
from .request import Sequence

_INTERVAL = 4096 // PAGE  # pages; for Qwen3.5-4B, these states add two fifths to the bytes of the pages
_WORTH_A_PAUSE = 256 // PAGE  # after a hit; computing fewer again costs less than the pause's extra pass
_OPEN_END = 8  # a template's last tokens, such as "<think>\n", are not in the next turn's prompt


@dataclass(eq=False)
class _Node:
    parent: "_Node | None"
    tokens: bytes
    page: int
    children: dict[bytes, "_Node"] = field(default_factory=dict)
    state: "_State | None" = None  # after its last token


@dataclass(eq=False)
class _State:
    node: _Node
    tensors: list[Tensor]


class PrefixCache:
    """For one binding of a model. Beyond `most_bytes`, what has been unused for longest goes first."""

    def __init__(self, cache: CacheManager, most_bytes: int) -> None:
        self._cache, self._most_bytes = cache, most_bytes
        # Of one prompt. More would push out the state that they need.
        self._most_pages = (most_bytes - cache.slot_bytes * cache.has_gdn_state) // max(1, cache.page_bytes)
        self._root = _Node(None, b"", -1)
        # The least recent first. A node comes after its state and its children, so only leaves are evicted.
        self._recency = OrderedDict[_Node | _State, None]()
        self.nbytes = 0
        cache.reclaim = self.evict

    def resume(self, slot: int, sequence: Sequence) -> list[int]:
        """Fills an empty slot with as much of the prompt as there is, short of its last token.

        Gives the lengths at which the prefill of the rest must pause, for `keep`.
        """
        known = self._path(sequence, (len(sequence.prompt) - 1) // PAGE)
        usable = [*known]
        while self._cache.has_gdn_state and usable and usable[-1].state is None:
            usable.pop()
        if usable:
            state = usable[-1].state
            self._cache.resume(slot, [node.page for node in usable], state.tensors if state else None)
            self._touch(usable)
        if not self._cache.has_gdn_state:
            return []
        last = min((len(sequence.prompt) - _OPEN_END) // PAGE, self._most_pages)
        pauses = {len(known), last, *range(0, last, _INTERVAL)}
        least = len(usable) + _WORTH_A_PAUSE if usable else 1
        return sorted(pages * PAGE for pages in pauses if pages >= least)

    def keep(self, slot: int, sequence: Sequence, pauses: list[int]) -> None:
        """After each chunk of the prompt."""
        pages = self._cache.whole_pages(slot)
        path = self._path(sequence, len(pages))
        for index in range(len(path), min(len(pages), self._most_pages)):
            if not self._cache.hold(pages[index]):
                break
            parent = path[-1] if path else self._root
            path.append(node := _Node(parent, _tokens_of(sequence, index), pages[index]))
            parent.children[node.tokens] = node
            self.nbytes += self._cache.page_bytes
        is_pause = self._cache.lengths[slot] in pauses and len(path) == len(pages)
        if is_pause and path[-1].state is None:
            with contextlib.suppress(torch.OutOfMemoryError):
                path[-1].state = _State(path[-1], self._cache.slot_state(slot))
                self.nbytes += self._cache.slot_bytes
        self._touch(path)
        while self.nbytes > self._most_bytes:
            self.evict()

    def evict(self) -> bool:
        """Drops one page or state. Gives whether there was any."""
        if not self._recency:
            return False
        oldest, _ = self._recency.popitem(last=False)
        if isinstance(oldest, _State):
            oldest.node.state = None
            self.nbytes -= self._cache.slot_bytes
        else:
            assert oldest.parent and not oldest.children and not oldest.state
            del oldest.parent.children[oldest.tokens]
            self._cache.unhold(oldest.page)
            self.nbytes -= self._cache.page_bytes
        return True

    def clear(self) -> None:
        while self.evict():
            pass

    def _path(self, sequence: Sequence, most: int) -> list[_Node]:
        """The nodes of the prompt's first pages, as far as there are any."""
        path, node = list[_Node](), self._root
        while len(path) < most and (child := node.children.get(_tokens_of(sequence, len(path)))):
            path.append(node := child)
        return path

    def _touch(self, path: list[_Node]) -> None:
        """Of its states, only the last has been of use."""
        for each in filter(None, (path[-1].state, *reversed(path))) if path else ():
            self._recency[each] = None
            self._recency.move_to_end(each)


def _tokens_of(sequence: Sequence, page: int) -> bytes:
    size = len(sequence.prompt_key) // len(sequence.prompt) * PAGE
    return sequence.prompt_key[page * size : (page + 1) * size]
