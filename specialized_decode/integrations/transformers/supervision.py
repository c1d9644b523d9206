"""Notices what the caller's own code does between two steps: to the model, to the processors and criteria, to
the cache.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ...errors import UnsupportedError
from ...models.proof.device_use import DeviceUse
from ...models.proof.watch import Reads, Watch
from ...scheduler.request import Request
from .choosing import Choosing
from .fallback.batch import FallbackBatch
from .generation_code import is_transformers_own
from .own_batch import OwnBatch
from .penalties import GeneratedTokenPenalty


class Supervisor:
    """It does nothing unless the call has a hook, a processor, a criterion or a streamer of the caller's own.

    Streamers and criteria run beside the next step. If they change anything, that step is taken back. A write
    to a tensor shows nowhere, so once they use one that could be the model's, they run between the steps.
    """

    def __init__(
        self,
        batch: OwnBatch | FallbackBatch,
        processors: Any,
        criteria: Any,
        streamer: Any,
        choosing: Choosing,
    ) -> None:
        on_device = choosing.processors is None
        called = choosing.criteria if on_device else [criteria, *criteria, processors, *processors]
        ours = (each for each in called if not isinstance(each, GeneratedTokenPenalty))
        streams = streamer is not None and not is_transformers_own(streamer, "put")
        self.active = batch.runs_users_code or streams or not all(map(is_transformers_own, ours))
        self._batch = batch
        self._device_use: DeviceUse | None = None
        if self.active and on_device and not batch.runs_users_code:
            self._device_use = DeviceUse(batch.backend.device, any_dtype=batch.rows_interact)
        # Those that the kernel stands in for.
        in_python = [*choosing.criteria, *(choosing.processors or ())]
        followed = [
            each for each in (*processors, *criteria) if not any(each is other for other in in_python)
        ]
        lists = [each for each in (processors, criteria) if each is not choosing.processors]
        self._settings = _watch_on([*lists, *followed]) if self.active else None
        self._other_change: str | None = None

    def watching(self) -> contextlib.AbstractContextManager[object]:
        """Around the caller's code, if a step may run beside it."""
        return self._device_use or contextlib.nullcontext()

    def look(self, request: Request) -> None:
        """After the caller's code. The scheduler looks at the model, before the next launch at the latest."""
        if self.active:
            request.is_unchecked = True
            may_have_written = self._device_use is None or self._device_use.seen
            if may_have_written and isinstance(self._batch, OwnBatch) and self._batch.runner.model.copies:
                self._batch.runner.model.copies.is_doubted = True
            if self._settings is not None and self._settings.changed():
                self._other_change = "a processor or a criterion changed during the call"

    def check_goes_on(self) -> None:
        """Raises `UnsupportedError` if transformers must take the next step."""
        if self._other_change:
            raise UnsupportedError(self._other_change)

    def has_seen_a_use(self) -> bool:
        """Whether the caller's code has just used a tensor. It is not watched any further."""
        if seen := self._device_use is not None and self._device_use.seen:
            self._device_use = None
        return seen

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
