"""The tensors of a cache: each layer's pools of slots or of pages, and the page table."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..operands import PAGE, RECENT, DraftState, GdnState, Pages, PendingState, PendingUpdate, State
from ..ops.mixers import accepting, takes_buffer
from ..spec import DrafterSpec, GdnSpec, ModelSpec
from .buffers import UpdateBuffers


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
    """One launch takes one dtype."""
    for dtype in {each.dtype for each in targets}:
        own_targets, own_sources = ([x for x in side if x.dtype == dtype] for side in (targets, sources))
        torch._foreach_copy_(own_targets, own_sources)


class Pools:
    """They grow a layer at a time, which needs little more than the new size. `epoch` counts the moves."""

    def __init__(self, spec: ModelSpec, like: Tensor, drafter: DrafterSpec | None) -> None:
        """They start empty. A `drafter`'s layers share the page numbers of the model's."""
        self.mixers, self.drafter = spec.mixers, drafter
        self.device, self.dtype, self.epoch = like.device, like.dtype, 0
        self.slot_count = self._page_count = 0
        self._table = like.new_zeros(0, 0, dtype=torch.int32)
        # It holds the pools' addresses.
        self._accepting: Callable[[PendingUpdate, Tensor], None] | None = None
        self._pending: list[Tensor] = []  # flat
        self._buffers: UpdateBuffers | None = None
        self._gdn: dict[int, list[Tensor]] = {}
        self._attention: dict[int, list[Tensor]] = {}
        wide = torch.promote_types(like.dtype, torch.float32)
        self._recent = [like.new_zeros(0, RECENT, drafter.remembered)] if drafter else []
        for index, mixer in enumerate((*spec.mixers, *(drafter.mixers if drafter else ()))):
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

    def states(self) -> list[Pages | GdnState]:
        """One for each layer, with every slot as it stands."""
        self.flush(range(self.slot_count))
        return self.views()

    def views(self) -> list[Pages | GdnState]:
        """The same for a graph, before each run of which its slots must be flushed."""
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
            for state in self.views()
        ]

    def can_buffer(self, rows: int) -> bool:
        """Whether a step of so many rows can buffer its updates until the pools move. It makes the buffers,
        which nothing else may hold: they would keep the old pools alive.
        """
        specs = {mixer for mixer in self.mixers if isinstance(mixer, GdnSpec)}
        if len(specs) != 1 or not takes_buffer((states := self._gdn_views())[0], spec := specs.pop(), rows):
            return False
        with contextlib.suppress(torch.OutOfMemoryError):
            self._buffers = self._buffers or UpdateBuffers(states, spec)
        return self._buffers is not None

    def buffered_states(self) -> list[State]:
        assert self._buffers
        each = iter(self._buffers.states)
        return [next(each) if isinstance(state, GdnState) else state for state in self.views()]

    def note_buffered(self, slots: Iterable[int]) -> None:
        """Before each run of a step that buffers."""
        assert self._buffers
        self._buffers.slots.update(slots)

    def flush(self, slots: Iterable[int]) -> None:
        if self._buffers:
            self._buffers.flush(slots)

    def committing(self) -> Callable[[PendingUpdate, Tensor], None]:
        """What applies accepted tokens to the GDN state, until the pools move. It changes no length."""
        if self._accepting is None:
            self._accepting = accepting(self._gdn_views())
        return self._accepting

    @property
    def has_gdn_state(self) -> bool:
        return bool(self._gdn)

    @property
    def nbytes(self) -> int:
        pools = (*self._slot_pools(()), *self._page_pools())
        return sum(pool.nbytes for pool in pools) + (self._buffers.nbytes if self._buffers else 0)

    @cached_property
    def page_bytes(self) -> int:
        return sum(math.prod(pool.shape[1:]) * pool.itemsize for pool in self._page_pools())

    @cached_property
    def slot_bytes(self) -> int:
        return sum(math.prod(pool.shape[1:]) * pool.itemsize for pool in self._slot_pools(()))

    def slot_state(self, slot: int) -> list[Tensor]:
        """A copy of all that a slot holds outside its pages."""
        rows = [pool[slot] for pool in self._slot_pools([slot])]
        _copy_all(saved := [*map(torch.empty_like, rows)], rows)
        return saved

    def _load_slot_state(self, slot: int, saved: list[Tensor]) -> None:
        _copy_all([pool[slot] for pool in self._slot_pools([slot])], saved)

    def copy_gdn_state(self, slot: int, target: int) -> None:
        _copy_all(self._gdn_rows(target), self._gdn_rows(slot))

    def _gdn_views(self) -> list[GdnState]:
        return [state for state in self.views() if isinstance(state, GdnState)]

    def _gdn_rows(self, slot: int) -> list[Tensor]:
        return [pool[slot] for pool in self._gdn_pools([slot])]

    def _saved_gdn_state(self, slot: int) -> Callable[[], None]:
        """What puts it back as it is now."""
        rows = self._gdn_rows(slot)
        _copy_all(saved := [*map(torch.empty_like, rows)], rows)
        return lambda: _copy_all(self._gdn_rows(slot), saved)

    def _gdn_pools(self, slots: Iterable[int]) -> list[Tensor]:
        """For reading or writing these slots."""
        self.flush(slots)
        return [pool for pools in self._gdn.values() for pool in pools]

    def _slot_pools(self, slots: Iterable[int]) -> list[Tensor]:
        return [*self._gdn_pools(slots), *self._recent]

    def _page_pools(self) -> list[Tensor]:
        return [pool for pools in self._attention.values() for pool in pools]

    def _clear(self, slots: Sequence[int]) -> None:
        """One launch takes one dtype. With two, torch would launch for each tensor."""
        if self._buffers:
            self._buffers.discard(slots)
        runs, pools = _runs(slots), self._slot_pools(slots)
        for dtype in {pool.dtype for pool in pools} if runs else ():
            torch._foreach_zero_([pool[run] for pool in pools if pool.dtype == dtype for run in runs])

    def _grow(self, slots: int = 0, pages: int = 0, width: int = 0) -> None:
        """If memory runs out halfway, some pools are merely larger than they need be."""
        if slots <= self.slot_count and pages <= self._page_count and width <= self._table.shape[1]:
            return
        self.epoch, self._accepting = self.epoch + 1, None
        if self._buffers and slots > self.slot_count:
            self._buffers.close()
            self._buffers = None
        self._table = _grown(self._table, slots, width)
        for layers, size in (([*self._gdn.values(), self._recent], slots), (self._attention.values(), pages)):
            for pools in layers:
                pools[:] = [_grown(pool, size) for pool in pools]
        self.slot_count, self._page_count = max(slots, self.slot_count), max(pages, self._page_count)

    def _empty(self) -> None:
        self.epoch, self._accepting, self._pending, self._buffers = self.epoch + 1, None, [], None
        self.slot_count = self._page_count = 0
        self._table = self._table.new_empty(0, 0)
        for pools in (*self._gdn.values(), *self._attention.values(), self._recent):
            pools[:] = [pool.new_empty(0, *pool.shape[1:]) for pool in pools]
