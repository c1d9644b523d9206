"""Takes `prompt_lookup_num_tokens` and `assistant_model` out of a `generate` call, before transformers checks
them.
"""

import contextlib
import copy
import numbers
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from ...engine.generating import Rule
from ...engine.model_runner import ModelRunner, width_for
from ...errors import InputError, unsupported_reason
from ...operands import MAX_WIDTH
from ...speculative.proposers import Assistant, Drafter, Lookup

_LOOKUP, _NGRAM, _ASSISTED = "prompt_lookup_num_tokens", "max_matching_ngram_size", "num_assistant_tokens"
_DEFAULTS = {_NGRAM: 2, _ASSISTED: 3}


class DraftModel(Protocol):
    """Holds an assistant's engine."""

    engine: ModelRunner | None

    def idle_engine(self, *, wait: bool) -> contextlib.AbstractContextManager[ModelRunner | None]: ...


@dataclass(frozen=True)
class Drafting:
    """An assistant's engine is never waited for: its own `generate` may be waiting for ours."""

    most: int
    ngram: int = 0
    assistant: DraftModel | None = None

    def plan(self, engine: ModelRunner) -> None:
        """Every count that the call may come to, so that it never stops halfway to plan."""
        for width in sorted({width_for(count + 1) for count in range(1, self.most + 1)}):
            engine.tactics_for(engine.verify_rows(1, width))
        with self.assistant.idle_engine(wait=False) if self.assistant else contextlib.nullcontext() as lent:
            if lent is not None:
                with lent.session(check=False):
                    lent.refresh_packs()
                    lent.tactics_for(1)
                    lent.tactics_for(lent.verify_rows(1, MAX_WIDTH))

    @contextlib.contextmanager
    def drafter(self, rule: Rule | None, seed: int) -> Iterator[Drafter | None]:
        """None if the assistant is in use."""
        if self.assistant is None:
            yield Lookup(self.most, self.ngram)
            return
        with self.assistant.idle_engine(wait=False) as engine, contextlib.ExitStack() as stack:
            if engine is None:
                yield None
                return
            with engine.session(check=False):
                (slot,) = stack.enter_context(engine.sequences.scratch(1))
            yield Assistant(engine, slot, self.most, rule, seed)


def _setting(model: Any, arguments: dict[str, Any], name: str, *more_configs: Any) -> Any:
    configs = (arguments.get("generation_config"), model.generation_config, *more_configs)
    given = [arguments[name]] if name in arguments else [getattr(each, name, None) for each in configs]
    return next((each for each in given if each is not None), _DEFAULTS.get(name))


def asks_for_drafts(model: Any, arguments: dict[str, Any]) -> bool:
    return arguments.get("assistant_model") is not None or _setting(model, arguments, _LOOKUP) is not None


def read_drafting(
    model: Any,
    engine: ModelRunner | None,
    arguments: dict[str, Any],
    draft_model_of: Callable[[Any], DraftModel | None],
) -> Drafting | str | None:
    """What drafts the call asks for, if any. Or else the reason why it stays stock."""
    if not asks_for_drafts(model, arguments):
        return None
    setting = partial(_setting, model, arguments)
    assistant, lookup = arguments.get("assistant_model"), setting(_LOOKUP)
    asked = f"it uses {'assistant_model' if lookup is None else _LOOKUP}"
    if engine is None:
        return f"{asked}, and the model has no planned step"
    if reason := unsupported_reason(engine.model.check_verifiable):
        return f"{asked}, and the model {reason}"
    if lookup is not None:
        if engine.model.spec.vocabulary > sys.maxunicode:  # `Lookup` writes each token as a character
            return f"{asked}, and the model has more than {sys.maxunicode} tokens"
        return Drafting(_count(lookup, _LOOKUP), _count(setting(_NGRAM), _NGRAM))
    if arguments.get("assistant_tokenizer") is not None:
        return f"{asked}, and the assistant has a tokenizer of its own"
    draft_model = draft_model_of(assistant)
    if reason := _assistant_refusal(draft_model.engine if draft_model else None, engine):
        return f"{asked}, and the assistant {reason}"
    return Drafting(
        _count(setting(_ASSISTED, getattr(assistant, "generation_config", None)), _ASSISTED),
        assistant=draft_model,
    )


def without_drafting(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    arguments = {name: value for name, value in arguments.items() if name not in ("assistant_model", _LOOKUP)}
    if getattr(model.generation_config, _LOOKUP, None) is not None:
        arguments[_LOOKUP] = None
    if (config := arguments.get("generation_config")) is not None:
        arguments["generation_config"] = copy.copy(config)
        setattr(arguments["generation_config"], _LOOKUP, None)
    return arguments


def _assistant_refusal(assistant: ModelRunner | None, target: ModelRunner) -> str | None:
    if assistant is None:
        return "has no planned step"
    if assistant is target:
        return "is the model itself"
    if (assistant.model.spec.vocabulary, assistant.model.scored) != (
        target.model.spec.vocabulary,
        target.model.scored,
    ):
        return "has another vocabulary"
    if assistant.sequences.device != target.sequences.device:
        return "is on another device"
    return unsupported_reason(assistant.model.check_verifiable)


def _count(value: Any, name: str) -> int:
    if not isinstance(value, numbers.Real) or not float(value) >= 1:
        raise InputError(f"{name} must be 1 or more, not {value!r}")
    return int(min(float(value), MAX_WIDTH - 1))
