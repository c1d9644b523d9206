"""Notices what the caller's own code does between two steps: to the model, to the processors and criteria, to the cache."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.hooks import RemovableHandle

from ..errors import UnsupportedError
from ..models.proof.watch import Reads, Watch
from .generation_code import is_transformers_own
from .host_batch import HostBatch
from .own_batch import OwnBatch

_HIDING_BYTES = 3.5e9  # a queued step that reads so many outlasts a look at the whole model


class Supervisor:
    """It does nothing unless the call has a hook, a processor, a criterion or a streamer that is not transformers' own.

    A streamer only observes, and runs beside the next step. Where a look at the whole model would hold that step up, a
    streamer alone is therefore watched for new hooks, which torch counts, and not for other changes of the model.
    """

    def __init__(self, batch: OwnBatch | HostBatch, processors: Any, criteria: Any, streamer: Any, *, on_device: bool) -> None:
        """`on_device` says that the sampling kernel stands in for the processors and criteria, which are then proven."""
        called = [processors, criteria, *processors, *criteria]
        steers = batch.runs_users_code or not (on_device or all(map(is_transformers_own, called)))
        self._batch, self.active = batch, steers or not (streamer is None or is_transformers_own(streamer, "put"))
        self._always = steers or batch.device.type == "cpu" or (self.active and on_device and batch.step_bytes > _HIDING_BYTES)
        self._settings = _watch_on(called) if self.active and on_device else None
        self._hooks_made = RemovableHandle.next_id
        self._model_changed = False
        self._other_change: str | None = None

    @property
    def has_seen_a_change(self) -> bool:
        return self._model_changed or self._other_change is not None

    def look(self) -> None:
        if self.active and not self.has_seen_a_change:
            before, self._hooks_made = self._hooks_made, RemovableHandle.next_id
            self._model_changed = (self._always or before != self._hooks_made) and self._batch.is_stale()
            if self._settings is not None and self._settings.changed():
                self._other_change = "a processor or a criterion changed during the call"

    def follow(self) -> None:
        """Before the next step. Raises `UnsupportedError` if transformers must take it."""
        if self._other_change:
            raise UnsupportedError(self._other_change)
        if self._model_changed:
            self._model_changed = False
            try:
                self._batch.follow()
            except UnsupportedError as error:
                raise UnsupportedError(f"the model changed during the call: {error.reasons[0]}") from None

    @contextlib.contextmanager
    def guarding(self, cache: Any, catch_up: Callable[[], None]) -> Iterator[None]:
        """Our steps leave `cache` behind. If the block uses it, `catch_up` runs first."""
        if cache is None or not self.active:
            yield
            return
        layers = cache.layers

        def trip() -> list[Any]:
            if cache.layers is wire:
                cache.layers = layers
                catch_up()
            return layers

        cache.layers = wire = _Tripwire(trip)
        try:
            yield
        finally:
            if cache.layers is wire:
                cache.layers = layers
            else:
                self._other_change = "your code uses the cache during the call"


class _Tripwire:
    """Stands in for a list, which `trip` gives."""

    def __init__(self, trip: Callable[[], list[Any]]) -> None:
        self._trip = trip

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trip(), name)

    def __len__(self) -> int:
        return len(self._trip())

    def __getitem__(self, index: Any) -> Any:
        return self._trip()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._trip()[index] = value


def _watch_on(objects: list[Any]) -> Watch:
    reads = Reads()
    for each in objects:
        reads.members(each if isinstance(each, list) else vars(each))
    return Watch(reads)
