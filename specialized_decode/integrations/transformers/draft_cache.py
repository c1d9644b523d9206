"""Carries a drafter's cache from one turn of a chat to the next, as an attribute of transformers' cache.

It is plain tensors, so it goes along with a copy or a pickle. It counts only while the cache has the size
that it had, and a stale one could cost nothing but speed.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...cache.manager import CacheManager
from ...operands import upload
from .caches import read_pages, write_pages

_NAME = "_specialized_decode_drafter"


def keep(cache: Any, manager: CacheManager, slots: Sequence[int], kept: Tensor) -> None:
    """`kept` has all the columns that the cache now holds."""
    state = manager.draft_state()
    layers = [read_pages(pages, slots, kept, kept.shape[1]) for pages in state.pages]
    setattr(cache, _NAME, (state.recent[upload(slots, manager.device)], layers))


def is_whole(cache: Any, manager: CacheManager, batch: int, columns: int) -> bool:
    if not hasattr(cache, _NAME):
        return False
    (recent, layers), state = getattr(cache, _NAME), manager.draft_state()
    sizes = [(batch, pages.keys.shape[1], columns, pages.keys.shape[3]) for pages in state.pages]
    return (
        [keys.shape for keys, _ in layers] == sizes
        and (recent.shape[1:], recent.device) == (state.recent.shape[1:], manager.device)
        and recent.dtype == manager.dtype
    )


def restore(cache: Any, manager: CacheManager, slots: Sequence[int], kept: Tensor) -> None:
    """Of a cache that `is_whole`, into slots that have their pages."""
    (recent, layers), state = getattr(cache, _NAME), manager.draft_state()
    state.recent[upload(slots, manager.device)] = recent
    for pages, held in zip(state.pages, layers, strict=True):
        write_pages(pages, held, slots, kept)
