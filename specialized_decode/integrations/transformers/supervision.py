"""Notices what the caller's own code does between two steps: to the model, to the processors and criteria, to
the cache.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ...errors import UnsupportedError
from ...models.proof.watch import DeviceUse, Reads, Watch
from .generation_code import is_transformers_own
from .host_batch import HostBatch
from .own_batch import OwnBatch


class Supervisor:
    """It does nothing unless the call has a hook, a processor, a criterion or a streamer that is not
    transformers' own.

    A streamer runs beside the next step. If it changes anything, that step is void, and the loop takes it
    back. A write to a tensor shows nowhere, so a streamer that uses any tensor on the model's device runs
    between the steps from then on.
    """

    def __init__(
        self, batch: OwnBatch | HostBatch, processors: Any, criteria: Any, streamer: Any, *, on_device: bool
    ) -> None:
        """`on_device` says that the sampling kernel stands in for the processors and criteria, which are then
        proven.
        """
        called = [processors, criteria, *processors, *criteria]
        self._steers = batch.runs_users_code or not (on_device or all(map(is_transformers_own, called)))
        streams = streamer is not None and not is_transformers_own(streamer, "put")
        self._batch, self._streamer, self.active = batch, streamer, self._steers or streams
        self.may_void_steps = streams and on_device
        self._device_use = (
            DeviceUse(batch.device) if self.may_void_steps else None
        )  # None once it has seen one
        self._settings = _watch_on(called) if self.active and on_device else None
        self._look_is_due = self._model_changed = self._device_was_used = False
        self._other_change: str | None = None

    @property
    def has_seen_a_change(self) -> bool:
        return self._model_changed or self._device_was_used or self._other_change is not None

    def stream(self, tokens: Tensor) -> None:
        with self._device_use or contextlib.nullcontext():
            self._streamer.put(tokens)
        if self._device_use and self._device_use.seen:
            self._device_use, self._device_was_used, self._batch.runs_ahead = None, True, False

    def look(self, *, is_first: bool = False) -> None:
        """After the caller's code.

        After the first token no step runs yet, so the model is left to `is_void` if it can be.
        """
        if self.active:
            if self._settings is not None and self._settings.changed():
                self._other_change = "a processor or a criterion changed during the call"
            self._look_is_due = True
            if not (is_first and self._used_no_tensor and self._batch.may_launch_unchecked()):
                self.is_void()

    def is_void(self) -> bool:
        """Whether something has changed that a step launched since the last `follow` would miss."""
        if self._look_is_due and not self._model_changed:
            self._model_changed = self._batch.is_stale(brief=self._used_no_tensor)
        self._look_is_due = False
        return self.has_seen_a_change

    @property
    def _used_no_tensor(self) -> bool:
        return not self._steers and self._device_use is not None

    def follow(self) -> None:
        """Before the next step. Raises `UnsupportedError` if transformers must take it."""
        self._device_was_used = False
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
        """Our steps leave `cache` behind.

        If the block uses it, `catch_up` runs first; if it raises, afterwards.
        """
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
        except BaseException:
            trip()
            raise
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
