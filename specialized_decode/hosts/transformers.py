"""`accelerate` and `restore`: a transformers model whose `generate` runs planned steps."""

import contextlib
import inspect
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn

from ..errors import InputError, KernelError, UnsupportedError, first_line, warn
from ..models.binding import WHOLE, BindingError
from ..runtime import routing
from ..runtime.engine import Engine
from .calls import Prompt, planned_arguments, read_prompt
from .decoder import ON_CPU
from .generation import Generation
from .planning import OwnStepPlanning, PlanArgument

M = TypeVar("M", bound=nn.Module)

_KEPT_CALLS = 32
_KEPT_BYTES = 2**30  # pools that grew beyond this are given back after the call, as a stock cache would be
_BYPASSED = ("generate", "_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


@dataclass(frozen=True)
class Call:
    """`path` is "planned", "stock step" (our kernels with stock GEMMs), "references" (on a CPU) or "stock" (transformers)."""

    path: str
    batch: int | None = None
    rows: int | None = None  # of the graph, with padding
    new_tokens: int | None = None
    reason: str | None = None


@contextlib.contextmanager
def _trimmed(engine: Engine) -> Iterator[None]:
    try:
        yield
    finally:
        if engine.sequences.nbytes > _KEPT_BYTES:
            engine.release()


class Generate:
    """Stands in for one model's `generate`."""

    def __init__(self, model: Any, planning: OwnStepPlanning, strict: bool, replaced: Any) -> None:
        self._model, self.planning, self.strict, self.replaced = model, planning, strict, replaced
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        self.engine: Engine | None = None
        self.refusals: dict[str, str] = {}
        self.calls: deque[Call] = deque(maxlen=_KEPT_CALLS)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets an engine of its own at its first call."""
        return type(self), (self._model, self.planning, self.strict, self.replaced)

    @property
    def __wrapped__(self) -> Any:
        return self.replaced or type(self._model).generate.__get__(self._model)

    def decide(self) -> str | None:
        """Brings the engine up to date with the model. Gives the reason if there can be none."""
        try:
            if self.engine is None:
                self.engine = Engine(self._model, self.planning)
            with self.engine.session():
                self.refusals = {}
        except BindingError as error:
            self.engine, self.refusals = None, error.refusals
            if self.strict:
                raise
            more = f" (and {len(error.reasons) - 1} more; see specialized_decode.report)" if len(error.reasons) > 1 else ""
            name, reason = next(iter(error.refusals.items()))
            return (reason if name == WHOLE else f"{name}: {reason}") + more
        if not self.engine.on_gpu:
            if self.strict:
                raise UnsupportedError(ON_CPU)
            self.warn_once(ON_CPU)
        return None

    @contextlib.contextmanager
    def idle_engine(self) -> Iterator[Engine | None]:
        """Lends the engine to another kind of call, unless there is none or a `generate` on this thread is using it."""
        with self._lock:
            self.decide()
            if self.engine is None or self.engine.sequences.lengths:
                yield None
            else:
                with _trimmed(self.engine):
                    yield self.engine

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stock = self.__wrapped__
        arguments = inspect.signature(stock).bind(*args, **kwargs).arguments
        arguments |= arguments.pop("kwargs", {})
        with self._lock:
            reason = self.decide()
        if isinstance(planned := reason or self._override_refusal() or planned_arguments(self._model, arguments), str):
            self._stay_stock(planned)
            return stock(*args, **kwargs)
        streamer = arguments.get("streamer")

        def decode(
            model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **inputs: Any
        ) -> Any:
            prepared = (logits_processor, stopping_criteria, generation_config)
            with self._lock:
                prompt = self._prepare(input_ids, inputs, arguments, generation_config)
                if not isinstance(prompt, str):
                    assert self.engine is not None
                    return self._run(Generation(self.engine, prompt, input_ids, *prepared, streamer), inputs)
            self._stay_stock(prompt)
            return model._sample(input_ids, *prepared, streamer=streamer, **inputs)

        return stock(**(planned | {"custom_generate": decode}))

    def _override_refusal(self) -> str | None:
        if self.replaced is not None:
            return "the model's generate had been replaced already"
        for name in _BYPASSED:
            method = getattr(type(self._model), name) if name == "generate" else getattr(self._model, name)
            if not getattr(method, "__module__", "").startswith("transformers."):
                return f"the model has a {name} of its own"
        return None

    def _prepare(self, input_ids: Tensor, inputs: dict[str, Any], given: dict[str, Any], config: Any) -> Prompt | str:
        """Plans before the first token is streamed, while stock can still take over."""
        if self.engine is None:
            return "the model changed during the call"
        if self.engine.sequences.lengths:
            return "it was called from inside another generate"
        try:
            with self.engine.session():
                prompt = read_prompt(self.engine, input_ids, inputs, given, config)
                if not isinstance(prompt, str):
                    self.engine.tactics_for(len(input_ids))
        except KernelError as error:
            return first_line(error)
        return prompt

    def _run(self, generation: Generation, inputs: dict[str, Any]) -> Any:
        engine, batch = generation.engine, len(generation.ids)
        with _trimmed(engine):
            output = generation.run(self._model, inputs)
        rows = engine.rows_for(batch)
        if not engine.on_gpu:
            path, reason = "references", ON_CPU
        elif rows in engine.counts:
            path, reason = "planned", None
        else:
            path, reason = "stock step", f"{batch} sequences are more than the plan's largest count"
        reason = "; ".join(filter(None, (reason, generation.host_reason))) or None
        self.calls.append(Call(path, batch, rows, generation.new_tokens, reason))
        return output

    def _stay_stock(self, reason: str) -> None:
        if self.strict:
            raise UnsupportedError(f"generate stays stock: {reason}")
        self.calls.append(Call("stock", reason=reason))
        self.warn_once(f"generate stays stock: {reason}")


def generate_of(model: nn.Module) -> Generate | None:
    found = vars(model).get("generate")
    return found if isinstance(found, Generate) else None


def accelerate(model: M, plan: PlanArgument = None, strict: bool = False) -> M:
    """Makes `model.generate` run each decode step as one planned CUDA graph, and returns the same model.

    Without a plan, each batch size is planned when it is first met, and remembered on disk. What cannot be planned
    runs as it did before, with one warning; with `strict` it raises `UnsupportedError` instead.
    """
    if not isinstance(model, nn.Module) or not callable(getattr(type(model), "generate", None)):
        raise InputError(f"{type(model).__name__} is not a model that generates; for its linear layers, see route")
    previous = generate_of(model)
    generate = Generate(
        model, OwnStepPlanning(plan, strict=strict), strict, previous.replaced if previous else vars(model).get("generate")
    )
    if reason := generate.decide():
        generate.warn_once(f"generate stays stock: {reason}")
    vars(model)["generate"] = generate
    return model


def restore(model: M) -> M:
    """Undoes `accelerate`, and `route` on every module inside, and frees what they held. Returns the same model."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch module, not {type(model).__name__}")
    if (generate := generate_of(model)) is not None:
        del vars(model)["generate"]
        generate.engine = None
        if generate.replaced is not None:
            vars(model)["generate"] = generate.replaced
    for module in model.modules():
        routing.uninstall(module)
    return model
