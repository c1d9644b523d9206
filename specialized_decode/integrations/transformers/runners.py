"""What runs one model's `generate` calls: our own model runner, or else the fallback, or neither."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from ...engine.drafter import DrafterSource
from ...engine.model_runner import ModelRunner
from ...engine.packs import HOST_READS
from ...engine.reasons import ON_CPU, called_message, first_of
from ...errors import UnsupportedError, first_line
from ...models.autocast import is_fp32_under_bf16_autocast
from ...models.binding import BindingError
from ...models.families import family_of
from ...models.reading import WHOLE
from ...planner.step_planning import StepPlanning
from ...scheduler.drivers import Drivers
from ...scheduler.scheduler import Scheduler
from ...scheduler.slots import SlotBackend
from .fallback.runner import FallbackRunner

_inherited: list[object] = []  # from a parent process; freeing them would call CUDA, which a child must not


class Options(NamedTuple):
    planning: StepPlanning
    strict: bool
    pack_weights: bool
    pure: bool
    drafts: DrafterSource | None


class StaysStockError(Exception):
    """The model can have no runner as it is now. The message says why."""


def twin_of(model: Any) -> Any:
    """An object that shares the model's attributes, and so follows every change, but does not
    keep it alive.
    """
    twin = object.__new__(type(model))
    twin.__dict__ = vars(model)
    return twin


class Runners:
    def __init__(self, model: Any, options: Options, tell: Callable[[str], None]) -> None:
        self.twin, self._options, self._tell = twin_of(model), options, tell
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock, self._process = threading.RLock(), os.getpid()
        self.own: ModelRunner | None = None
        self.drivers: Drivers | None = None  # of the scheduler over `own`
        self.fallback: FallbackRunner | None = None
        self.unsupported: dict[str, str] = {}  # why there is no `own`

    def drop(self) -> None:
        """Calls that are running keep theirs."""
        # A step holds the runner's lock, for which whoever has this one may be waiting.
        with contextlib.nullcontext() if self.is_inside_a_step else self._lock:
            self.own = self.drivers = self.fallback = None

    @property
    def is_inside_a_step(self) -> bool:
        return (drivers := self.drivers) is not None and drivers.is_driving

    def update(self, kind: type) -> Drivers | FallbackRunner:
        """Brings them up to date with the model, whose class is `kind`. Raises `StaysStockError`."""
        if self._process != os.getpid():  # another thread may have been in the middle of anything
            _inherited.append(dict(vars(self)))
            self._start_afresh()
        with self._lock:
            if type(self.twin) is not kind:
                self.twin.__class__ = kind
            try:
                self._update()
            except BindingError as error:
                self.fallback, self.unsupported = None, error.by_module
                if self._options.strict:
                    raise
                raise StaysStockError(first_of(error.by_module)) from None
            self._tell_slower()
            found = self.drivers or self.fallback
            assert found is not None
            return found

    def _update(self) -> None:
        try:
            self._update_own()
            self.fallback, self.unsupported = None, {}
        except BindingError as error:
            known = family_of(self.twin) is not None
            self.own, self.drivers, self.unsupported = None, None, error.by_module if known else {}
            try:
                if self.fallback is None or not self.fallback.still_serves():
                    self.fallback = None  # frees its graphs first
                    self.fallback = FallbackRunner(self.twin, self._options.planning, pure=self._options.pure)
            except BindingError as other:
                raise (error if known else other) from None
            except (AttributeError, TypeError, ImportError) as other:
                reason = f"this release of transformers has moved something: {first_line(other)}"
                raise (error if known else BindingError.of({WHOLE: reason})) from None

    def _update_own(self) -> None:
        autocast = is_fp32_under_bf16_autocast(self.twin)
        if self.own is not None and self.own.autocast != autocast:
            self.drop()
        if self.own is not None:
            try:
                with self.own.session():
                    return
            except BindingError:
                raise
            except UnsupportedError:  # its cache no longer fits, and running calls still use it
                self.drop()
        planning, _, pack_weights, pure, drafts = self._options
        self.own = ModelRunner(
            self.twin, planning, pack_weights=pack_weights, pure=pure, drafts=drafts, autocast=autocast
        )
        self.drivers = Drivers(Scheduler(SlotBackend(self.own)))

    def _tell_slower(self) -> None:
        runner = self.own or self.fallback
        assert runner is not None
        is_own = isinstance(runner, ModelRunner)
        slower = (
            dict(runner.model.calls.reasons)
            if isinstance(runner, ModelRunner)
            else self.unsupported | runner.reasons
        )
        if self._options.strict and (slower or not runner.on_gpu):
            raise BindingError.of(slower) if slower else UnsupportedError(ON_CPU)
        if not runner.on_gpu:
            self._tell(ON_CPU)
        if slower and is_own:
            self._tell(called_message(runner.model.calls))
        elif slower:
            self._tell(f"generate runs the model's own step: {first_of(slower)}")
        if isinstance(runner, ModelRunner) and (damage := runner.drafter_damage()):
            self._tell(damage)
        if self._options.pack_weights and not is_own:
            self._tell(HOST_READS)
