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
from ..operands import (
    MAX_WIDTH,
    PAGE,
    RECENT,
    Accepted,
    DraftState,
    GdnState,
    Pages,
    PendingState,
    PendingUpdate,
    State,
    upload,
    upload_to,
)
from ..ops.mixers import accepting
from ..spec import AttentionSpec, DrafterSpec, GdnSpec, ModelSpec

T = TypeVar("T")

KEPT_BYTES = 2**30  # state that grew beyond this is given back after a `generate`, as a stock cache would be
ROUND_ROOM = 2 * MAX_WIDTH  # tokens that two queued rounds may write beyond a length
_FIRST_PAGES = 32
_TABLE_ENTRIES = 2**22  # at first; it is widened if a sequence outgrows its share
_FREED = -1
_COPIED_AT_ONCE = 32  # slots, of which one layer's state is held twice meanwhile


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _grown(pool: Tensor, *sizes: int) -> Tensor:
    """`pool` with its first axes at least as long as `sizes`."""
    shape = [*map(max, sizes, pool.shape), *pool.shape[len(sizes) :]]
    if shape == list(pool.shape):
        return pool
    larger = pool.new_zeros(shape)
    larger[tuple(map(slice, pool.shape))] = pool
    if pool.is_cuda:  # it may have been allocated on another stream
        pool.record_stream(torch.cuda.current_stream(pool.device))
    return larger


def _runs(slots: Sequence[int]) -> list[slice]:
    """Of neighbours."""
    groups = itertools.groupby(enumerate(slots), lambda pair: pair[1] - pair[0])
    return [slice(run[0][1], run[-1][1] + 1) for run in ([*group] for _, group in groups)]


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """The recurrent states, then the conv states: one launch takes one dtype."""
    for kind in range(2 if targets else 0):
        torch._foreach_copy_(targets[kind::2], sources[kind::2])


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


class CacheManager:
    """Pools grow a layer at a time, so growing needs little more than the new size. `epoch` counts the moves.

    `lengths` and each slot's list of pages are right at every moment. The free lists, the counts of sharers
    and the page table follow from them, and are made again after a change that an exception has cut short.
    """

    def __init__(
        self,
        spec: ModelSpec,
        like: Tensor,
        max_sequences: int | None = None,
        max_tokens: int | None = None,
        drafter: DrafterSpec | None = None,
    ) -> None:
        """A `drafter`'s layers share the page numbers of the model's."""
        self.drafter, mixers = drafter, (*spec.mixers, *(drafter.mixers if drafter else ()))
        self.device, self.dtype, self.epoch = like.device, like.dtype, 0
        self.mixers, self._torn = spec.mixers, False
        self.lengths: dict[int, int] = {}  # of the open slots
        self.drafted: dict[int, Accepted] = {}  # the latest verify step's slots that have not changed since
        self._max_sequences, self.max_tokens = max_sequences, max_tokens
        self._pages: dict[int, list[int]] = {}  # with `_FREED` for those behind the window
        windows = [mixer.window or math.inf for mixer in mixers if isinstance(mixer, AttentionSpec)]
        self.window = max(windows, default=math.inf)  # layers share their page numbers
        self.pinned: set[int] = set()  # slots that keep the pages behind the window
        self._sharers = Counter[int]()  # of a page: its holders beyond the first
        self._free_slots: list[int] = []
        self._free_pages: list[int] = []
        self.slot_count = self._page_count = 0
        self._most_pages = self._pages_before = 0  # in use at once: in these pools, and in the freed ones
        self._table = like.new_zeros(0, _FIRST_PAGES, dtype=torch.int32)
        # It holds the pools' addresses.
        self._accepting: Callable[[PendingUpdate, Tensor], None] | None = None
        self._pending: list[Tensor] = []  # flat
        self._gdn: dict[int, list[Tensor]] = {}
        self._attention: dict[int, list[Tensor]] = {}
        wide = torch.promote_types(like.dtype, torch.float32)
        self._recent = [like.new_zeros(0, RECENT, drafter.remembered)] if drafter else []
        for index, mixer in enumerate(mixers):
            if isinstance(mixer, GdnSpec):
                recurrent = like.new_zeros(0, mixer.value_heads, mixer.value_dim, mixer.key_dim, dtype=wide)
                self._gdn[index] = [
                    recurrent,
                    like.new_zeros(0, mixer.conv_width, mixer.channels),
                ]  # as transformers keeps
            else:
                self._attention[index] = [
                    like.new_zeros(0, mixer.kv_heads, PAGE, mixer.head_dim) for _ in "kv"
                ]
        # Limits are allocated at once, so that nothing moves later. Each sequence keeps the room of a
        # rejected draft, and may leave its last page part empty.
        slots = max_sequences or 1
        pages = _pages_for(max_tokens + slots * ROUND_ROOM) + slots if max_tokens else _FIRST_PAGES
        width = min(_pages_for(max_tokens or 0), max(_TABLE_ENTRIES, 2 * pages) // slots)
        self._first_sizes = slots, pages, max(width, _FIRST_PAGES)
        self._grow(*self._first_sizes)

    def states(self) -> list[Pages | GdnState]:
        """One for each layer."""
        found: dict[int, Pages | GdnState] = {
            i: GdnState(recurrent, conv.mT) for i, (recurrent, conv) in self._gdn.items()
        }
        found |= {i: Pages(keys, values, self._table) for i, (keys, values) in self._attention.items()}
        return [found[index] for index in range(len(self.mixers))]

    def draft_state(self) -> DraftState:
        own = (pools for index, pools in self._attention.items() if index >= len(self.mixers))
        return DraftState([Pages(keys, values, self._table) for keys, values in own], self._recent[0])

    def pending(self, rows: int) -> PendingUpdate | None:
        """One for each GDN layer, stacked; None if there is no such layer.

        Only the latest verify step can be accepted, so all share their memory. It doubles when it is too
        small.
        """
        if not self._gdn:
            return None
        pools, size = next(iter(self._gdn.values())), (len(self._gdn), rows)
        (_, heads, value_dim, key_dim), (*_, channels) = (pool.shape for pool in pools)
        shapes = (*size, heads, key_dim + value_dim + 4), (*size, channels)
        if not self._pending or len(self._pending[0]) < math.prod(shapes[0]):
            room = 1 << (rows - 1).bit_length()
            self._pending = [
                pool.new_zeros(math.prod(shape) // rows * room)
                for pool, shape in zip(pools, shapes, strict=True)
            ]
        return PendingUpdate(
            *(flat[: math.prod(shape)].view(shape) for flat, shape in zip(self._pending, shapes, strict=True))
        )

    def pending_states(self, pending: PendingUpdate) -> list[State]:
        each = map(PendingUpdate, *pending)
        return [
            PendingState(state, next(each)) if isinstance(state, GdnState) else state
            for state in self.states()
        ]

    def accept(self, pending: PendingUpdate | None, accepted: Sequence[Accepted]) -> None:
        """Their keys and values are in the pages already."""
        if pending is not None and accepted:
            self.committing()(pending, upload(accepted, self.device))
        for slot, _, tokens in accepted:
            self.lengths[slot] += tokens

    def committing(self) -> Callable[[PendingUpdate, Tensor], None]:
        """What applies accepted tokens to the GDN state, until the pools move. It changes no length."""
        if self._accepting is None:
            self._accepting = accepting([state for state in self.states() if isinstance(state, GdnState)])
        return self._accepting

    @property
    def has_gdn_state(self) -> bool:
        return bool(self._gdn)

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in (*self._slot_pools(), *self._page_pools()))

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
        self._clear(slots if cleared else ())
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
        for twins, slots in (some.T for some in pairs.split(_COPIED_AT_ONCE)):
            for pool in (self._table, *self._slot_pools()):
                pool[twins] = pool[slots]
        for twin, slot in sources.items():
            before, self._pages[twin] = self._pages[twin], self._pages[slot][: _pages_for(self.lengths[slot])]
            self.lengths[twin] = self.lengths[slot]
            self._sharers.update(page for page in self._pages[twin] if page != _FREED)
            for page in before:
                self._let_go(page)
        self._torn = False

    def copy_gdn_state(self, slot: int, target: int) -> None:
        _copy_all([pool[target] for pool in self._gdn_pools()], [pool[slot] for pool in self._gdn_pools()])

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
        self.epoch, self._accepting, self._pending, self._torn = self.epoch + 1, None, [], True
        self._pages_before, self._most_pages = self._most_pages or self._pages_before, 0
        self.slot_count = self._page_count = 0
        self._table = self._table.new_empty(0, 0)
        for pools in (*self._gdn.values(), *self._attention.values(), self._recent):
            pools[:] = [pool.new_empty(0, *pool.shape[1:]) for pool in pools]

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
        states = [pool[slot].to("cpu", copy=True) for pool in self._slot_pools()]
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
        for pool, saved in zip(self._slot_pools(), swapped.slot_state, strict=True):
            pool[slot] = saved
        self.lengths[slot] = swapped.length
        self._torn = False

    def _allocate(self, shared: list[tuple[int, int]], fresh: list[tuple[int, int]]) -> None:
        """A page for each place, which is a slot and an index. One in a `shared` place starts as a copy."""
        wanted = shared + fresh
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
            holders = Counter(itertools.chain.from_iterable(self._pages.values()))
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
        saved = [pool[index] for pool in self._slot_pools()] if begun else []

        def undo(failed: bool) -> None:
            if failed:
                with uninterrupted():
                    self.lengths.update(lengths)
                    self._clear(slots)
                    for pool, rows in zip(self._slot_pools(), saved, strict=False):
                        pool[index] = rows

        return _AtExit(None, undo)

    def tentatively(self, slot: int) -> contextlib.AbstractContextManager[None]:
        """Puts the slot back as it was, in any case."""
        length, rows = self.lengths[slot], [pool[slot] for pool in self._gdn_pools()]
        saved = [*map(torch.empty_like, rows)]
        _copy_all(saved, rows)

        def undo(failed: bool) -> None:
            self.lengths[slot] = length
            _copy_all([pool[slot] for pool in self._gdn_pools()], saved)

        return _AtExit(None, undo)

    def _gdn_pools(self) -> list[Tensor]:
        return [pool for pools in self._gdn.values() for pool in pools]

    def _slot_pools(self) -> list[Tensor]:
        return [*self._gdn_pools(), *self._recent]

    def _page_pools(self) -> list[Tensor]:
        return [pool for pools in self._attention.values() for pool in pools]

    def _clear(self, slots: Sequence[int]) -> None:
        if rows := [pool[run] for run in _runs(slots) for pool in self._slot_pools()]:
            torch._foreach_zero_(rows)

    def _grow(self, slots: int = 0, pages: int = 0, width: int = 0) -> None:
        """If memory runs out halfway, some pools are merely larger than they need be."""
        if slots <= self.slot_count and pages <= self._page_count and width <= self._table.shape[1]:
            return
        self.epoch, self._accepting = self.epoch + 1, None
        self._table = _grown(self._table, slots, width)
        for layers, size in (([*self._gdn.values(), self._recent], slots), (self._attention.values(), pages)):
            for pools in layers:
                pools[:] = [_grown(pool, size) for pool in pools]
        self._free_slots += range(self.slot_count, slots)
        self._free_pages += range(self._page_count, pages)
        self.slot_count, self._page_count = max(slots, self.slot_count), max(pages, self._page_count)
