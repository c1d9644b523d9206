"""The state of open sequences: a slot of GDN state each, and pages of keys and values."""

import contextlib
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._signals import uninterrupted
from ..errors import CapacityError
from ..operands import MAX_WIDTH, PAGE, Accepted, PendingUpdate, upload, upload_to
from ..spec import AttentionSpec, DrafterSpec, ModelSpec
from .pools import Pools

T = TypeVar("T")

KEPT_BYTES = 2**30  # state that grew beyond this is given back after a `generate`, as a stock cache would be
ROUND_ROOM = 2 * MAX_WIDTH  # tokens that two queued rounds may write beyond a length
_FIRST_PAGES = 32
_TABLE_ENTRIES = 2**22  # at first; it is widened if a sequence outgrows its share
_FREED = -1
_COPIED_AT_ONCE = 32  # slots, of which one layer's state is held twice meanwhile


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(frozen=True)
class _AtExit(Generic[T]):
    """A context manager that is no generator.

    One that Ctrl-C had left suspended would end whenever it was collected.
    """

    value: T
    end: Callable[[bool], object]  # is told whether the block failed

    def __enter__(self) -> T:
        return self.value

    def __exit__(self, kind: type | None, *_: object) -> None:
        self.end(kind is not None)


class Swapped(NamedTuple):
    length: int
    pages: int  # the last so many
    slot_state: list[Tensor]
    kv_cache: list[Tensor]


class CacheManager(Pools):
    """Knows which sequence holds each slot and page.

    `lengths`, each slot's list of pages and the held pages are right at every moment. The free lists, the
    counts of sharers and the page table follow from them, and are made again after a change that an exception
    has cut short.
    """

    def __init__(
        self,
        spec: ModelSpec,
        like: Tensor,
        max_sequences: int | None = None,
        max_tokens: int | None = None,
        drafter: DrafterSpec | None = None,
    ) -> None:
        super().__init__(spec, like, drafter)
        mixers, self._torn = (*spec.mixers, *(drafter.mixers if drafter else ())), False
        self.lengths: dict[int, int] = {}  # of the open slots
        self.drafted: dict[int, Accepted] = {}  # the latest verify step's slots that have not changed since
        self.drafted_update: PendingUpdate | None = None  # of their GDN state
        self._is_set_aside = False  # that is a copy
        self._max_sequences, self.max_tokens = max_sequences, max_tokens
        self._pages: dict[int, list[int]] = {}  # with `_FREED` for those behind the window
        windows = [mixer.window or math.inf for mixer in mixers if isinstance(mixer, AttentionSpec)]
        self.window = max(windows, default=math.inf)  # layers share their page numbers
        self.pinned: set[int] = set()  # slots that keep the pages behind the window
        self._held = set[int]()  # pages that a prefix cache keeps
        self.reclaim: Callable[[], bool] = lambda: False  # asks it to give something up
        self._sharers = Counter[int]()  # of a page: its holders beyond the first
        self._free_slots: list[int] = []
        self._free_pages: list[int] = []
        self._most_pages = self._pages_before = 0  # in use at once: in these pools, and in the freed ones
        # Limits are allocated at once, so that nothing moves later. Each sequence keeps the room of a
        # rejected draft, and may leave its last page part empty.
        slots = max_sequences or 1
        pages = _pages_for(max_tokens + slots * ROUND_ROOM) + slots if max_tokens else _FIRST_PAGES
        width = min(_pages_for(max_tokens or 0), max(_TABLE_ENTRIES, 2 * pages) // slots)
        self._first_sizes = slots, pages, max(width, _FIRST_PAGES)
        self._grow(*self._first_sizes)

    def hold_drafts(self, pending: PendingUpdate | None, drafts: Sequence[Accepted]) -> None:
        """Keeps what a verify step has left for `accept`, in place of the last one's."""
        self.drafted_update, self._is_set_aside = pending, False
        self.drafted = {each.slot: each for each in drafts}

    def set_drafts_aside(self) -> None:
        """Before a round, which would overwrite `drafted_update`."""
        if self.drafted and self.drafted_update is not None and not self._is_set_aside:
            copy = PendingUpdate(*map(torch.clone, self.drafted_update))
            self.drafted_update, self._is_set_aside = copy, True

    def accept(self, pending: PendingUpdate | None, accepted: Sequence[Accepted]) -> None:
        """Their keys and values are in the pages already."""
        if pending is not None and accepted:
            self.committing()(pending, upload(accepted, self.device))
        for slot, _, tokens in accepted:
            self.lengths[slot] += tokens

    def open(self, count: int = 1, *, cleared: bool = True) -> list[int]:
        """A slot that is not `cleared` must be written before it is read."""
        wanted = len(self.lengths) + count
        if self._max_sequences is not None and wanted > self._max_sequences:
            raise CapacityError(
                f"{len(self.lengths)} sequences are open and max_sequences is {self._max_sequences}"
            )
        self._begin_change()
        if not self.slot_count:
            self._grow(*self._first_sizes)
        if wanted > self.slot_count:
            self._grow(slots=max(wanted, len(self.lengths) * 3 // 2))
        slots = heapq.nsmallest(count, self._free_slots)
        (self._clear if cleared else self.flush)(slots)
        self._free_slots = sorted(set(self._free_slots) - set(slots))
        self._pages |= {slot: [] for slot in slots}
        self.lengths.update(dict.fromkeys(slots, 0))
        self._torn = False
        return slots

    def fork(self, slot: int) -> int:
        self.check_room(self.lengths[slot])
        (twin,) = self.open()
        try:
            self.copy({twin: slot})
        except BaseException:
            self.close(twin)
            raise
        return twin

    def copy(self, sources: Mapping[int, int]) -> None:
        """Makes each of these slots a twin of its source.

        The pages are shared until `reserve` finds that one of them is about to be written.
        """
        self._begin_change()
        pairs = upload([*sources.items()], self.device, torch.int64)
        pools = self._table, *self._slot_pools([*sources, *sources.values()])
        for twins, slots in (some.T for some in pairs.split(_COPIED_AT_ONCE)):
            for pool in pools:
                pool[twins] = pool[slots]
        for twin, slot in sources.items():
            before, self._pages[twin] = self._pages[twin], self._pages[slot][: _pages_for(self.lengths[slot])]
            self.lengths[twin] = self.lengths[slot]
            self._sharers.update(page for page in self._pages[twin] if page != _FREED)
            for page in before:
                self._let_go(page)
        self._torn = False

    def whole_pages(self, slot: int) -> list[int]:
        return self._pages[slot][: self.lengths[slot] // PAGE]

    def hold(self, page: int) -> bool:
        """Keeps one of a slot's whole pages until `unhold`. One that the window has freed cannot be kept."""
        if page == _FREED:
            return False
        self._begin_change()
        self._held.add(page)
        self._sharers[page] += 1
        self._torn = False
        return True

    def unhold(self, page: int) -> None:
        was_torn, self._torn = self._torn, True  # `reclaim` comes here in the middle of a change
        self._held.remove(page)
        self._let_go(page)
        self._torn = was_torn

    def resume(self, slot: int, pages: list[int], state: list[Tensor] | None) -> None:
        """An empty slot takes held pages, and the `slot_state` that followed them."""
        self.check_room(len(pages) * PAGE)
        self._begin_change()
        upload_to(self._table[slot, : len(pages)], pages)
        if state is not None:
            self._load_slot_state(slot, state)
        before, self._pages[slot], self.lengths[slot] = self._pages[slot], pages, len(pages) * PAGE
        self._sharers.update(pages)
        for page in before:
            self._let_go(page)
        self._torn = False

    @property
    def page_counts(self) -> tuple[int, int, int]:
        """All, the free and the held."""
        return self._page_count, len(self._free_pages), len(self._held)

    def close(self, slot: int) -> None:
        self._begin_change()
        self.drafted.pop(slot, None)
        self.pinned.discard(slot)
        del self.lengths[slot]
        for page in self._pages.pop(slot):
            self._let_go(page)
        self._free_slots.append(slot)
        self._torn = False

    def close_all(self) -> None:
        for slot in [*self.lengths]:
            self.close(slot)

    def free_pools(self) -> None:
        """Holds no memory until a slot is opened again. None may be open."""
        self._torn, self.drafted_update = True, None
        self._pages_before, self._most_pages = self._most_pages or self._pages_before, 0
        self._empty()

    def regrow(self, lengths: Sequence[int]) -> None:
        """Gives freed pools the pages that they last needed, as far as sequences of up to these lengths could
        fill them. Growing there by steps would cost a capture each.
        """
        if self.slot_count:
            return
        most = [_pages_for(length + ROUND_ROOM) for length in lengths]
        pages = min(sum(most), self._pages_before + self._pages_before // 8)
        self._begin_change()
        try:
            self._grow(*map(max, self._first_sizes, (len(most), pages, min(max(most), pages))))
        except torch.OutOfMemoryError:  # these sequences may well need fewer
            self.free_pools()
        else:
            self._torn = False

    def scratch(self, count: int, *, cleared: bool = True) -> contextlib.AbstractContextManager[list[int]]:
        slots = self.open(count, cleared=cleared)
        return _AtExit(slots, lambda failed: [*map(self.close, slots)])

    def reserve(self, more: Mapping[int, int], spare: int = 0) -> None:
        """Makes room for more tokens in some slots: for all of them, or for none.

        Each also gets pages for `spare` tokens, which do not count against `max_tokens`.
        """
        self.check_room(sum(more.values()))
        self._begin_change()
        self.drafted = {slot: draft for slot, draft in self.drafted.items() if not more.get(slot)}
        for slot in more.keys() - self.pinned if self.window < math.inf else ():
            self._free_behind_window(slot)
        shared = self._shared_ends([slot for slot, count in more.items() if count]) if self._sharers else []
        fresh = [
            (slot, index)
            for slot, count in more.items()
            for index in range(len(self._pages[slot]), _pages_for(self.lengths[slot] + count + spare))
        ]
        if shared or fresh:
            self._allocate(shared, fresh)
        self._torn = False

    def _free_behind_window(self, slot: int) -> None:
        """A page is spared, for tokens that are taken back."""
        pages = self._pages[slot]
        for index in reversed(range((self.lengths[slot] - int(self.window)) // PAGE - 1)):
            if (page := pages[index]) == _FREED:
                return
            pages[index] = _FREED
            self._let_go(page)

    def swap_out(self, slot: int) -> Swapped:
        """A copy of the slot on the CPU."""
        length = self.lengths[slot]
        pages = upload(
            [page for page in self._pages[slot][: _pages_for(length)] if page != _FREED], self.device
        )
        states = [pool[slot].to("cpu", copy=True) for pool in self._slot_pools([slot])]
        return Swapped(length, len(pages), states, [pool[pages].cpu() for pool in self._page_pools()])

    def swap_in(self, slot: int, swapped: Swapped) -> None:
        """Into a slot that is newly open."""
        self.check_room(swapped.length)
        self._begin_change()
        end = _pages_for(swapped.length)
        self._pages[slot] = [_FREED] * (first := end - swapped.pages)
        if swapped.pages:
            self._allocate([], [(slot, index) for index in range(first, end)])
            pages = upload(self._pages[slot][first:], self.device)
            for pool, saved in zip(self._page_pools(), swapped.kv_cache, strict=True):
                pool[pages] = saved.to(self.device)
        for pool, saved in zip(self._slot_pools([slot]), swapped.slot_state, strict=True):
            pool[slot] = saved
        self.lengths[slot] = swapped.length
        self._torn = False

    def _allocate(self, shared: list[tuple[int, int]], fresh: list[tuple[int, int]]) -> None:
        """A page for each place, which is a slot and an index. One in a `shared` place starts as a copy."""
        wanted = shared + fresh
        while self.max_tokens and len(wanted) > len(self._free_pages) and self.reclaim():
            pass
        short, width = len(wanted) - len(self._free_pages), max(index for _, index in wanted) + 1
        self._grow(
            pages=self._page_count + max(short, self._page_count // 2) if short > 0 else 0,
            width=2 * width if width > self._table.shape[1] else 0,
        )
        entries = [
            (*place, page) for place, page in zip(wanted, self._free_pages[-len(wanted) :], strict=True)
        ]
        slots, indices, pages = upload(entries, self.device).T
        if shared:
            originals = upload([self._pages[slot][index] for slot, index in shared], self.device)
            for pool in self._page_pools():
                pool[pages[: len(shared)]] = pool[originals]
        self._table[slots, indices] = pages
        del self._free_pages[-len(wanted) :]
        self._most_pages = max(self._most_pages, self._page_count - len(self._free_pages))
        for slot, index in shared:
            self._let_go(self._pages[slot][index])
        for slot, index, page in entries:
            self._pages[slot][index : index + 1] = [page]

    def _begin_change(self) -> None:
        if self._torn:
            self._pages = {slot: self._pages[slot] for slot in self.lengths}
            holders = Counter(itertools.chain(self._held, *self._pages.values()))
            del holders[_FREED]
            self._sharers = holders - Counter(holders.keys())
            self._free_slots = [slot for slot in range(self.slot_count) if slot not in self.lengths]
            self._free_pages = [page for page in range(self._page_count) if page not in holders]
            for slot, pages in self._pages.items():
                upload_to(self._table[slot, : len(pages)], pages)
        self._torn = True

    def check_room(self, more: int) -> None:
        if self.max_tokens and (total := sum(self.lengths.values()) + more) > self.max_tokens:
            raise CapacityError(
                f"the open sequences would hold {total} tokens and max_tokens is {self.max_tokens}"
            )

    def _shared_ends(self, slots: Sequence[int]) -> list[tuple[int, int]]:
        """Where a slot's next token falls into a page that others hold too.

        The last holder keeps the original.
        """
        found, leaving = [], Counter[int]()
        for slot in slots:
            index, filled = divmod(self.lengths[slot], PAGE)
            if filled and self._sharers[page := self._pages[slot][index]] > leaving[page]:
                leaving[page] += 1
                found.append((slot, index))
        return found

    def _let_go(self, page: int) -> None:
        if page == _FREED:
            return
        sharers = self._sharers.pop(page, 0)
        if sharers > 1:
            self._sharers[page] = sharers - 1
        elif not sharers:
            self._free_pages.append(page)

    def all_or_nothing(self, slots: Sequence[int]) -> contextlib.AbstractContextManager[None]:
        """Puts the slots back as they were if the block fails. Keys and values past a length do not count."""
        lengths = {slot: self.lengths[slot] for slot in slots}
        begun = [slot for slot in slots if lengths[slot]]
        index = upload(begun, self.device)
        saved = [pool[index] for pool in self._slot_pools(begun)] if begun else []

        def undo(failed: bool) -> None:
            if failed:
                with uninterrupted():
                    self.lengths.update(lengths)
                    self._clear(slots)
                    for pool, rows in zip(self._slot_pools(begun), saved, strict=False):
                        pool[index] = rows

        return _AtExit(None, undo)

    def tentatively(self, slot: int) -> contextlib.AbstractContextManager[None]:
        """Puts the slot back as it was, in any case."""
        length, put_back = self.lengths[slot], self._saved_gdn_state(slot)

        def undo(failed: bool) -> None:
            self.lengths[slot] = length
            put_back()

        return _AtExit(None, undo)

    def _grow(self, slots: int = 0, pages: int = 0, width: int = 0) -> None:
        new_slots, new_pages = range(self.slot_count, slots), range(self._page_count, pages)
        super()._grow(slots, pages, width)
        self._free_slots += new_slots
        self._free_pages += new_pages
