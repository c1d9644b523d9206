"""What stands in for a model's `generate`."""

import contextlib
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...engine.drafter import DrafterSource
from ...engine.model_runner import ModelRunner
from ...engine.reasons import UNDER_AUTOCAST
from ...errors import KernelError, UnsupportedError, first_line, unsupported_reason, warn
from ...models.copies import NEEDS_AUTOCAST
from ...models.families import unwrapped
from ...models.proof import release
from ...planner.step_planning import StepPlanning
from ...scheduler.drivers import Drivers
from . import choosing
from .arguments import planned_arguments
from .call import Prepared
from .configs import Configs
from .drafting import Drafting, DraftModel, asks_for_drafts, read_drafting, read_wish, without_drafting
from .fallback.batch import FallbackBatch
from .generation import Generation
from .generation_code import check_loop
from .own_batch import OwnBatch
from .penalties import with_penalties
from .preparation import generate_with, named_arguments
from .prompts import read_prompt
from .runners import Options, Runners, StaysStockError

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
    rounds: int | None = None  # verify steps, for each sequence


class _WarnOnce:
    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warn(message)


class Generate:
    """Stands in for one model's `generate`.

    It lies among the model's attributes, and holds those through a twin. That cycle is cut when the model
    ends, so `del model` frees the weights at once, unless someone still holds this.
    """

    def __init__(
        self,
        model: Any,
        planning: StepPlanning,
        strict: bool,
        replaced: Any,
        pack_weights: bool = False,
        pure: bool = False,
        drafts: DrafterSource | None = None,
    ) -> None:
        """`replaced` is a `generate` that the instance had before.

        Pickled models hold these arguments, in this order.
        """
        self.options, self.replaced = Options(planning, strict, pack_weights, pure, drafts), replaced
        self.warn_once = _WarnOnce()
        self.runners = Runners(model, self.options, self.warn_once)
        self.calls: deque[Call] = deque(maxlen=_KEPT_CALLS)
        self._configs = Configs()
        self._draft_models = weakref.WeakKeyDictionary[nn.Module, DraftModel]()
        own = weakref.ref(self)
        self._original = weakref.ref(
            model, lambda _: (alive := own()) and alive._take_off(vars(alive._model))
        )

    @property
    def _model(self) -> Any:
        return self.runners.twin if (model := self._original()) is None else model

    def install(self) -> None:
        """The other two make copies of the model, which would else generate as the original."""
        vars(self._model).update(
            generate=self, __reduce_ex__=self._reduce_model, _replicate_for_data_parallel=self._replicate
        )

    def uninstall(self) -> None:
        self._take_off(vars(self._model))
        self.runners.drop()
        self._draft_models.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy gets runners of its own at its first call."""
        return type(self), (self._model, *self._settings())

    def _settings(self) -> tuple[Any, ...]:
        planning, strict, *others = self.options
        return planning, strict, self.replaced, *others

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

    def check(self) -> None:
        """Binds the model, and says at once if its calls will stay stock."""
        try:
            self.runners.update(type(self._model))
            self._check_loop()
        except StaysStockError as error:
            if NEEDS_AUTOCAST not in str(error):  # a trainer turns its autocast on later
                self.tell_stock(str(error))

    def runner_for_scoring(self) -> ModelRunner | None:
        if self.runners.is_inside_a_step:
            return None
        with contextlib.suppress(StaysStockError):
            self.runners.update(type(self._model))
        return self.runners.own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, stock = self._model, self.__wrapped__
        arguments = named_arguments(stock, args, kwargs)
        if (plain := with_penalties(arguments)).keys() != arguments.keys():
            args, kwargs, arguments = (), plain, plain
        try:
            planned, drafting = self._read(arguments)
        except StaysStockError as error:
            self._stay_stock(str(error))
            planned = None
        if planned is None:
            return stock(*args, **kwargs)

        def decode(
            _: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **inputs: Any,
        ) -> Any:
            rules, streamer = (
                (logits_processor, stopping_criteria, generation_config),
                planned.get("streamer"),
            )
            try:
                generation = self._prepare(
                    Prepared(model, input_ids, inputs, *rules, streamer), planned, drafting, arguments
                )
            except StaysStockError as error:
                self._stay_stock(str(error))
            else:
                return self._run(generation)
            return model._sample(input_ids, *rules, streamer=streamer, **inputs)

        return generate_with(decode, model, self._configs, planned)

    def _read(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], Drafting | None]:
        """What to hand to transformers along with our loop, and the drafts. Raises `StaysStockError`."""
        model, runners, drafting = self._model, self.runners, None
        if runners.is_inside_a_step:
            raise StaysStockError("it was called from inside another generate")
        # Else `_prepare` looks at the model, since transformers shows the prompt to the streamer first.
        if (wants_drafts := asks_for_drafts(model, arguments)) or not (runners.own or runners.fallback):
            runners.update(type(model))
        self._check_loop()
        try:
            if wants_drafts:
                drafting = read_drafting(model, runners.own, arguments, self._draft_model_of)
                arguments = without_drafting(model, arguments)
            return planned_arguments(model, arguments, self._configs), drafting
        except UnsupportedError as error:
            runners.update(type(model))  # lets go of weights that have been replaced
            raise StaysStockError(error.reasons[0]) from None

    def _draft_model_of(self, assistant: Any) -> DraftModel:
        if not isinstance(inner := unwrapped(assistant), nn.Module):
            raise UnsupportedError("the assistant has no planned step")
        if inner is self._model:
            raise UnsupportedError("the assistant is the model itself")
        draft_model = self._draft_models.setdefault(inner, DraftModel(inner))
        draft_model.update(type(inner))
        return draft_model

    def _check_loop(self) -> None:
        if self.replaced is not None:
            raise StaysStockError(
                "the model's generate had been replaced already; accelerate first, or `del model.generate`"
            )
        reason = unsupported_reason(check_loop, self._model)
        if reason := reason or (release.verdict_on(self._model).generate if self.runners.own else None):
            raise StaysStockError(reason)

    def _prepare(
        self, call: Prepared, given: dict[str, Any], drafting: Drafting | None, arguments: dict[str, Any]
    ) -> Generation:
        """Plans before the first token is streamed, while stock can still take over.

        `given` is what transformers has got of the call's `arguments`.
        """
        runner, ids = self.runners.update(type(self._model)), call.ids
        count = choosing.max_length(call.criteria) - ids.shape[1]
        try:
            batch: OwnBatch | FallbackBatch
            if isinstance(runner, Drivers):
                batch = OwnBatch(
                    runner, lambda model: read_prompt(ids, call.inputs, given, call.config, count, model)
                )
            else:
                batch = FallbackBatch(
                    runner, read_prompt(ids, call.inputs, given, call.config, count, None), ids, call.inputs
                )
            if batch.calls_modules and torch.is_autocast_enabled(ids.device.type):
                raise UnsupportedError(UNDER_AUTOCAST)
            generation = Generation(call, batch, self.tell_stock)
            wish = read_wish(self._model, batch.runner, arguments) if isinstance(batch, OwnBatch) else None
            generation.prepare(drafting, wish)
        except (KernelError, UnsupportedError) as error:
            raise StaysStockError(first_line(error)) from None
        except torch.OutOfMemoryError:
            if isinstance(runner, Drivers):
                raise
            raise StaysStockError("there is no memory for a static cache") from None
        return generation

    def _run(self, generation: Generation) -> Any:
        output = generation.run()
        path, rows, reason = generation.batch.outcome()
        path, reason = ("stock", generation.stock_reason) if generation.stock_reason else (path, reason)
        reason = "; ".join(filter(None, (reason, *generation.reasons))) or None
        request = generation.request
        drafts = (each.proposed, each.accepted, each.rounds) if (each := request.speculation) else ()
        self.calls.append(
            Call(path, len(request.sequences), rows, generation.transcript.new_tokens, reason, *drafts)
        )
        return output

    def _stay_stock(self, reason: str) -> None:
        self.tell_stock(reason)
        self.calls.append(Call("stock", reason=reason))

    def tell_stock(self, reason: str) -> None:
        if self.options.strict:
            raise UnsupportedError(f"generate stays stock: {reason}") from None
        self.warn_once(f"generate stays stock: {reason}")


def _accelerated_blank(make: Any, arguments: tuple[Any, ...], settings: tuple[Any, ...]) -> Any:
    model = make(*arguments)
    Generate(model, *settings).install()
    return model


def generate_of(model: nn.Module) -> Generate | None:
    found = vars(unwrapped(model)).get("generate")
    return found if isinstance(found, Generate) else None
