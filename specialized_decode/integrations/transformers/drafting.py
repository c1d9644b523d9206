"""Takes the options for drafts out of a call, before transformers checks them."""

import contextlib
import copy
import numbers
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...engine.model_runner import ModelRunner
from ...engine.round_runner import Pace, RoundRunner
from ...errors import InputError, UnsupportedError, unsupported_reason
from ...operands import MAX_WIDTH
from ...planner.step_planning import StepPlanning
from ...sampling_params import SamplingParams
from ...scheduler.slots import SlotBackend
from ...speculative.policy import Wish
from ...speculative.proposers import CATCH_UP, Assistant, Lookup, Proposer
from .runners import twin_of

_LOOKUP, _NGRAM, _ASSISTED = "prompt_lookup_num_tokens", "max_matching_ngram_size", "num_assistant_tokens"
_MTP, _SCHEDULE = "use_mtp", "num_assistant_tokens_schedule"
_NGRAM_SIZE, _DEPTH = 2, 3  # by default
_SCHEDULES = "constant", "heuristic", "heuristic_transient"
_FILLED_IN = 20  # the length that transformers writes into a pipeline's config, with the constant schedule


class DraftModel:
    """An assistant's model runner, which drafts for one call at a time. It keeps no assistant alive."""

    def __init__(self, assistant: Any) -> None:
        self._twin, self._lease = twin_of(assistant), threading.Lock()
        self.rounds: RoundRunner | None = None  # which knows the time of the runner's step

    @property
    def runner(self) -> ModelRunner | None:
        return self.rounds.runner if self.rounds else None

    def update(self, kind: type) -> None:
        """Follows the assistant, whose class is `kind`, unless a call is using it."""
        with contextlib.suppress(UnsupportedError), self.leased():
            self._twin.__class__, planning = kind, StepPlanning(None, from_environment=False)
            try:
                rounds = self.rounds or RoundRunner(ModelRunner(self._twin, planning))
                with rounds.runner.session():
                    self.rounds = rounds
            except UnsupportedError:
                self.rounds = None

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        if not self._lease.acquire(blocking=False):
            raise UnsupportedError("another call is using the assistant")
        try:
            yield
        finally:
            self._lease.release()


@dataclass(frozen=True)
class Drafting:
    """Drafts that are proposed on the CPU."""

    wish: Wish
    ngram: int = 0
    assistant: DraftModel | None = None

    def plan(self, backend: SlotBackend, pace: Pace) -> float:
        """Plans the assistant's steps, so that no call stops halfway. Gives their time, in the model's."""
        if not (self.assistant and (rounds := self.assistant.rounds)):
            return 0
        with (small := rounds.runner).session(check=False):
            small.tactics.for_batch(1)
            small.tactics.for_batch(small.tactics.verify_rows(1, CATCH_UP))
            if self.wish.always:
                return 0
            own = rounds.prepare(1, Pace.GIVEN, 1).plain_us
        targets = backend.rounds.prepare(1, pace, self.wish.most).plain_us
        return (
            own / targets if own and targets else small.model.step_bytes() / backend.runner.model.step_bytes()
        )

    @contextlib.contextmanager
    def proposers(
        self, prompts: list[list[int]], params: SamplingParams, share: float
    ) -> Iterator[list[Proposer]]:
        """One for each prompt. Raises `UnsupportedError` if the assistant is in use."""
        if self.assistant is None:
            yield [Lookup(prompt, self.ngram, eager=self.wish.always) for prompt in prompts]
            return
        with self.assistant.leased():
            if (small := self.assistant.runner) is None:
                raise UnsupportedError("the assistant changed during the call")
            with small.session(check=False):
                (slot,) = small.cache.open()
            try:
                yield [Assistant(small, slot, prompts[0], params, share)]
            finally:
                with small.session(check=False):
                    small.cache.close(slot)
                    small.shrink()


def _setting(model: Any, arguments: dict[str, Any], name: str, *more_configs: Any) -> Any:
    configs = (arguments.get("generation_config"), getattr(model, "generation_config", None), *more_configs)
    given = [arguments[name]] if name in arguments else [getattr(each, name, None) for each in configs]
    return next((each for each in given if each is not None), None)


def asks_for_drafts(model: Any, arguments: dict[str, Any]) -> bool:
    """Whether the call has an option that transformers must not see."""
    named = (_setting(model, arguments, name) for name in (_LOOKUP, _MTP))
    return any(each is not None for each in (arguments.get("assistant_model"), *named))


def read_wish(model: Any, runner: ModelRunner, arguments: dict[str, Any]) -> Wish | None:
    """What a call wants of the runner's drafter."""
    setting, drafter = partial(_setting, model, arguments), runner.drafter
    is_off = setting(_MTP) is not None and not setting(_MTP)
    if drafter is None or is_off or arguments.get("assistant_model") is not None:
        return None
    length, always = setting(_ASSISTED), _is_constant(setting(_SCHEDULE))
    if _ASSISTED not in arguments and length == _FILLED_IN:
        length, always = None, _is_constant(arguments.get(_SCHEDULE))
    if length is None:
        return Wish(min(_DEPTH, drafter.most) if always else drafter.usual, always)
    most = min(_count(length, _ASSISTED, least=0), drafter.most)
    return Wish(most, always) if most else None


def _is_constant(schedule: object) -> bool:
    if schedule is not None and schedule not in _SCHEDULES:
        raise InputError(f"{_SCHEDULE} must be one of {', '.join(_SCHEDULES)}, not {schedule!r}")
    return schedule == "constant"


def _check_use_mtp(model: Any, runner: ModelRunner | None) -> None:
    """Without our drafter, the call stays stock if transformers has a head of its own for the model."""
    if runner is not None and runner.drafter is not None:
        return
    why = (
        (runner.no_drafter or "it was accelerated without a drafter") if runner else "it has no planned step"
    )
    if getattr(model.config.get_text_config(), "num_mtp_layers", None) is None:
        raise InputError(f"{_MTP} is on, but the model cannot draft: {why}")
    raise UnsupportedError(f"it uses {_MTP}, and {why}")


def read_drafting(
    model: Any,
    runner: ModelRunner | None,
    arguments: dict[str, Any],
    draft_model_of: Callable[[Any], DraftModel],
) -> Drafting | None:
    """The proposer that a call asks for. Raises `UnsupportedError` if it must stay stock for their sake."""
    setting = partial(_setting, model, arguments)
    assistant, lookup = arguments.get("assistant_model"), setting(_LOOKUP)
    if setting(_MTP):
        _check_use_mtp(model, runner)
    if assistant is None and lookup is None:
        return None
    assistants_config = getattr(assistant, "generation_config", None)
    always = _is_constant(setting(_SCHEDULE, assistants_config))
    try:
        _check_drafts(runner, "the model")
        assert runner is not None
        if lookup is not None:
            if runner.model.spec.vocabulary > sys.maxunicode:  # `Lookup` writes each token as a character
                raise UnsupportedError(f"the model has more than {sys.maxunicode} tokens")
            return Drafting(
                Wish(_count(lookup, _LOOKUP), always), _count(setting(_NGRAM), _NGRAM, _NGRAM_SIZE)
            )
        if arguments.get("assistant_tokenizer") is not None:
            raise UnsupportedError("the assistant has a tokenizer of its own")
        _check_assistant((draft_model := draft_model_of(assistant)).runner, runner)
    except UnsupportedError as error:
        raise UnsupportedError(
            f"it uses {'assistant_model' if lookup is None else _LOOKUP}, and {error}"
        ) from None
    most = _count(setting(_ASSISTED, assistants_config), _ASSISTED, _DEPTH)
    return Drafting(Wish(most, always), assistant=draft_model)


def without_drafting(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    names = _LOOKUP, _MTP
    arguments = {name: value for name, value in arguments.items() if name not in ("assistant_model", *names)}
    arguments |= {name: None for name in names if getattr(model.generation_config, name, None) is not None}
    if (config := arguments.get("generation_config")) is not None:
        arguments["generation_config"] = copy.copy(config)
        vars(arguments["generation_config"]).update({name: None for name in names if hasattr(config, name)})
    return arguments


def _check_drafts(runner: ModelRunner | None, who: str) -> None:
    if runner is None:
        raise UnsupportedError(f"{who} has no planned step")
    if reason := unsupported_reason(runner.model.check_verifiable):
        raise UnsupportedError(f"{who} {reason}")


def _check_assistant(assistant: ModelRunner | None, target: ModelRunner) -> None:
    _check_drafts(assistant, "the assistant")
    assert assistant is not None
    if len({(each.model.spec.vocabulary, each.model.scored) for each in (assistant, target)}) > 1:
        raise UnsupportedError("the assistant has another vocabulary")
    if assistant.cache.device != target.cache.device:
        raise UnsupportedError("the assistant is on another device")


def _count(value: Any, name: str, default: int | None = None, *, least: int = 1) -> int:
    value = default if value is None else value
    if not isinstance(value, numbers.Real):
        raise InputError(f"{name} must be a number, not {type(value).__name__}")
    if not float(value) >= least:
        raise InputError(f"{name} must be {least} or more, not {value!r}")
    return int(min(float(value), MAX_WIDTH - 1))
