"""What stands in for a model's `generate`."""

import contextlib
import inspect
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...cache.manager import KEPT_BYTES
from ...engine.model_runner import ModelRunner
from ...engine.packs import HOST_READS
from ...engine.reasons import ON_CPU, UNDER_AUTOCAST, called_message, first_of
from ...errors import KernelError, UnsupportedError, first_line, warn
from ...models.binding import BindingError
from ...models.families import family_of, unwrapped
from ...models.proof import release
from ...models.reading import WHOLE
from ...planner.step_planning import StepPlanning
from . import choosing
from .arguments import planned_arguments
from .drafting import Drafting, asks_for_drafts, read_drafting, without_drafting
from .generation import Generation
from .generation_code import loop_refusal
from .host_batch import HostBatch
from .host_engine import HostEngine
from .own_batch import OwnBatch
from .prompts import read_prompt

_KEPT_CALLS = 32


@dataclass(frozen=True)
class Call:
    """docs/usage.md lists the paths."""

    path: str
    batch: int | None = None
    rows: int | None = None  # of the graph, with padding
    new_tokens: int | None = None
    reason: str | None = None
    drafted: int | None = None  # tokens that were proposed, and how many of them were right
    accepted: int | None = None


class Generate:
    """Stands in for one model's `generate`."""

    def __init__(
        self,
        model: Any,
        planning: StepPlanning,
        strict: bool,
        replaced: Any,
        pack_weights: bool = False,
        pure: bool = False,
    ) -> None:
        """`replaced` is a `generate` that the instance had before.

        Pickled models hold these arguments, in this order.
        """
        self._model, self._planning, self.strict, self.replaced = model, planning, strict, replaced
        self._pack_weights, self._pure = pack_weights, pure
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        self.engine: ModelRunner | None = None
        self.host_engine: HostEngine | None = None  # where there can be no `engine`
        self.refusals: dict[str, str] = {}  # why not
        self._busy = False
        self._assistants = weakref.WeakKeyDictionary[
            nn.Module, Generate
        ]()  # those that are not accelerated themselves
        self.calls: deque[Call] = deque(maxlen=_KEPT_CALLS)

    def install(self) -> None:
        """The other two make copies of the model, which would else generate as the original."""
        vars(self._model).update(
            generate=self, __reduce_ex__=self._reduce_model, _replicate_for_data_parallel=self._replicate
        )

    def uninstall(self) -> None:
        self._take_off(vars(self._model))
        self.engine = self.host_engine = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy gets an engine of its own at its first call."""
        return type(self), (self._model, *self._settings())

    def _settings(self) -> tuple[Any, ...]:
        return self._planning, self.strict, self.replaced, self._pack_weights, self._pure

    def _take_off(self, attributes: dict[str, Any]) -> bool:
        """Gives whether we were the model's `generate`, and not something that had been put over us."""
        for name in ("__reduce_ex__", "_replicate_for_data_parallel"):
            attributes.pop(name, None)
        if in_place := attributes.get("generate") is self:
            del attributes["generate"]
            attributes.update({} if self.replaced is None else {"generate": self.replaced})
        return in_place

    def _reduce_model(self, protocol: int) -> tuple[Any, ...]:
        """`copy` and `pickle` ask the instance for this."""
        kind: Any = type(self._model)
        make, arguments, state, *rest = kind.__reduce_ex__(self._model, protocol)
        if self._take_off(state := dict(state)) and self.replaced is None:
            make, arguments = _accelerated_blank, (make, arguments, self._settings())
        return make, arguments, state, *rest

    def _replicate(self) -> nn.Module:
        """A replica lasts for one call of `DataParallel`, and stays stock."""
        replica = type(self._model)._replicate_for_data_parallel(self._model)
        self._take_off(vars(replica))
        return replica

    @property
    def __wrapped__(self) -> Any:
        return self.replaced or type(self._model).generate.__get__(self._model)

    def decide(self) -> str | None:
        """Brings the engines up to date with the model. Gives the reason if there can be neither."""
        try:
            self._decide()
        except BindingError as error:
            self.host_engine, self.refusals = None, error.by_module
            if self.strict:
                raise
            return first_of(error.by_module)
        engine = self.engine or self.host_engine
        assert engine is not None
        slower = (
            dict(engine.model.calls.reasons)
            if isinstance(engine, ModelRunner)
            else self.refusals | engine.reasons
        )
        if self.strict and (slower or not engine.on_gpu):
            raise BindingError.of(slower) if slower else UnsupportedError(ON_CPU)
        if not engine.on_gpu:
            self.warn_once(ON_CPU)
        if slower and isinstance(engine, ModelRunner):
            self.warn_once(called_message(engine.model.calls))
        elif slower:
            self.warn_once(f"generate captures the model's own step: {first_of(slower)}")
        if self._pack_weights and isinstance(engine, HostEngine):
            self.warn_once(HOST_READS)
        return None

    def _decide(self) -> None:
        planning, pure = self._planning, self._pure
        try:
            self.engine = self.engine or ModelRunner(
                self._model, planning, pack_weights=self._pack_weights, pure=pure
            )
            with self.engine.session():
                self.host_engine, self.refusals = None, {}
        except BindingError as error:
            known = family_of(self._model) is not None
            self.engine, self.refusals = None, error.by_module if known else {}
            try:
                if self.host_engine is None or not self.host_engine.still_serves():
                    self.host_engine = None  # frees its graphs first
                    self.host_engine = HostEngine(self._model, planning, pure=pure)
            except BindingError as other:
                raise (error if known else other) from None
            except (AttributeError, TypeError, ImportError) as other:
                moved = BindingError.of(
                    {WHOLE: f"this release of transformers has moved something: {first_line(other)}"}
                )
                raise (error if known else moved) from None

    @contextlib.contextmanager
    def idle_engine(self, *, wait: bool = True) -> Iterator[ModelRunner | None]:
        """Lends the engine to another kind of call, unless there is none or it is in use.

        Only another thread is waited for.
        """
        with contextlib.ExitStack() as stack:
            if locked := self._lock.acquire(blocking=wait):
                stack.callback(self._lock.release)
                self.decide()
            if not locked or self.engine is None or self._busy:
                yield None
            else:
                with self._in_use():
                    yield self.engine

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        engine, other = self.engine, self.host_engine
        try:
            self._busy = True
            if engine is not None:
                engine.sequences.close_all()  # Ctrl-C may have cut short the end of the last call
            yield
        finally:
            self._busy = False
            if engine is not None and engine.sequences.nbytes > KEPT_BYTES:
                engine.release()
            if other is not None:
                other.trim()

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stock = self.__wrapped__
        arguments = inspect.signature(stock).bind(*args, **kwargs).arguments
        arguments |= arguments.pop("kwargs", {})
        with self._lock:
            # `_prepare` decides, since transformers shows the prompt to the streamer first.
            is_needed = not (self.engine or self.host_engine) or asks_for_drafts(self._model, arguments)
            reason = (self.decide() if is_needed else None) or self.loop_refusal()
            asked = reason or read_drafting(self._model, self.engine, arguments, self._draft_model_of)
        if drafting := asked if isinstance(asked, Drafting) else None:
            arguments = without_drafting(self._model, arguments)
        if isinstance(
            planned := asked if isinstance(asked, str) else planned_arguments(self._model, arguments), str
        ):
            if not is_needed:
                with self._lock:
                    self.decide()  # lets go of weights that have been replaced
            self._stay_stock(planned)
            return stock(*args, **kwargs)
        streamer = arguments.get("streamer")

        def decode(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **inputs: Any,
        ) -> Any:
            prepared = (logits_processor, stopping_criteria, generation_config)
            with self._lock:
                generation = self._prepare(input_ids, inputs, arguments, drafting, *prepared)
                if not isinstance(generation, str):
                    return self._run(generation, inputs)
            self._stay_stock(generation)
            return model._sample(input_ids, *prepared, streamer=streamer, **inputs)

        return stock(**(planned | {"custom_generate": decode}))

    def _draft_model_of(self, assistant: Any) -> "Generate | None":
        if not isinstance(inner := unwrapped(assistant), nn.Module) or family_of(inner) is None:
            return None
        if (draft_model := generate_of(inner) or self._assistants.get(inner)) is None:
            twin = object.__new__(
                type(inner)
            )  # follows every change of the assistant, and does not keep it alive
            twin.__dict__ = vars(inner)
            draft_model = self._assistants[inner] = Generate(
                twin, StepPlanning(None, from_environment=False), False, None
            )
        with draft_model.idle_engine(wait=False):  # brings it up to date, as whoever is using it has
            return draft_model

    def loop_refusal(self) -> str | None:
        if self.replaced is not None:
            return "the model's generate had been replaced already; accelerate first, or `del model.generate`"
        return loop_refusal(self._model) or (
            release.verdict_on(self._model).generate if self.engine else None
        )

    def _prepare(
        self,
        ids: Tensor,
        inputs: dict[str, Any],
        given: dict[str, Any],
        drafting: Drafting | None,
        processors: Any,
        criteria: Any,
        config: Any,
    ) -> Generation | str:
        """Plans before the first token is streamed, while stock can still take over."""
        if self._busy:
            return "it was called from inside another generate"
        if reason := self.decide():
            return reason
        engine = self.engine or self.host_engine
        assert engine is not None
        if torch.is_autocast_enabled(ids.device.type) and (
            isinstance(engine, HostEngine) or engine.model.calls
        ):
            return UNDER_AUTOCAST
        count = choosing.max_length(criteria) - ids.shape[1]
        try:
            prompt = read_prompt(
                ids, inputs, given, config, count, engine.model if isinstance(engine, ModelRunner) else None
            )
            batch = (
                OwnBatch(engine, prompt)
                if isinstance(engine, ModelRunner)
                else HostBatch(engine, prompt, ids, inputs)
            )
            generation = Generation(
                batch,
                prompt,
                ids,
                processors,
                criteria,
                config,
                given.get("streamer"),
                drafting,
                self.tell_stock,
            )
            generation.prepare()
        except (KernelError, UnsupportedError) as error:
            return first_line(error)
        except torch.OutOfMemoryError:
            if isinstance(engine, ModelRunner):
                raise
            return "there is no memory for a static cache"
        return generation

    def _run(self, generation: Generation, inputs: dict[str, Any]) -> Any:
        with self._in_use():
            output = generation.run(self._model, inputs)
        path, rows, reason = generation.batch.outcome()
        path, reason = ("stock", generation.why_stock) if generation.why_stock else (path, reason)
        reason = "; ".join(filter(None, (reason, *generation.reasons))) or None
        drafts = (each.proposed, each.accepted) if (each := generation.speculation) else ()
        self.calls.append(Call(path, len(generation.ids), rows, generation.new_tokens, reason, *drafts))
        return output

    def _stay_stock(self, reason: str) -> None:
        self.tell_stock(reason)
        self.calls.append(Call("stock", reason=reason))

    def tell_stock(self, reason: str) -> None:
        if self.strict:
            raise UnsupportedError(f"generate stays stock: {reason}")
        self.warn_once(f"generate stays stock: {reason}")


def _accelerated_blank(make: Any, arguments: tuple[Any, ...], settings: tuple[Any, ...]) -> Any:
    model = make(*arguments)
    Generate(model, *settings).install()
    return model


def generate_of(model: nn.Module) -> Generate | None:
    found = vars(unwrapped(model)).get("generate")
    return found if isinstance(found, Generate) else None
