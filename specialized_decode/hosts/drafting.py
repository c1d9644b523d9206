"""Takes `prompt_lookup_num_tokens` and `assistant_model` out of a `generate` call, before transformers refuses them."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import InputError
from ..operands import MAX_WIDTH
from ..runtime.drafters import Assistant, Drafter, Lookup
from ..runtime.engine import Engine
from ..runtime.generating import Rule

_LOOKUP, _NGRAM = "prompt_lookup_num_tokens", "max_matching_ngram_size"
_ASSISTANT_TOKENS = 3  # unless the call says how many


@dataclass(frozen=True)
class Drafting:
    most: int
    ngram: int = 0
    assistant: Callable[[], contextlib.AbstractContextManager[Engine | None]] | None = None  # lends its engine

    @contextlib.contextmanager
    def drafter(self, rule: Rule | None, seed: int) -> Iterator[Drafter | None]:
        if self.assistant is None:
            yield Lookup(self.most, self.ngram)
            return
        with self.assistant() as engine, contextlib.ExitStack() as stack:
            if engine is None:
                yield None
                return
            with engine.session(check=False):
                (slot,) = stack.enter_context(engine.sequences.scratch(1))
            yield Assistant(engine, slot, self.most, rule, seed)


def can_verify(engine: Engine | None) -> bool:
    """A hook would see tokens that are then dropped, and frequencies that follow the length differ from token to token."""
    return engine is not None and not engine.model.calls.hooked and not engine.model.follows_length


def without_drafting(
    model: Any, engine: Engine | None, arguments: dict[str, Any], lender_of: Callable[[Any], Any]
) -> tuple[dict[str, Any], Drafting | None]:
    """The arguments as they are, and None, unless they ask for drafts that we can verify."""
    config, assistant = arguments.get("generation_config"), arguments.get("assistant_model")

    def setting(name: str) -> Any:
        given = (arguments.get(name), getattr(config, name, None), getattr(model.generation_config, name, None))
        return given[0] if name in arguments else next((each for each in given if each is not None), None)

    lookup = setting(_LOOKUP)
    if (lookup is None and assistant is None) or engine is None or not can_verify(engine):
        return arguments, None
    if lookup is not None:
        if engine.model.spec.vocabulary > sys.maxunicode:  # `Lookup` writes each token as a character
            return arguments, None
        drafting = Drafting(_count(lookup, _LOOKUP), _count(2 if setting(_NGRAM) is None else setting(_NGRAM), _NGRAM))
    else:
        lender = None if arguments.get("assistant_tokenizer") is not None or assistant is model else lender_of(assistant)
        if lender is None or lender.engine is None or not _can_assist(lender.engine, engine):
            return arguments, None
        most = _count(arguments.get("num_assistant_tokens") or _ASSISTANT_TOKENS, "num_assistant_tokens")
        drafting = Drafting(most, assistant=lender.idle_engine)
    arguments = {name: value for name, value in arguments.items() if name not in ("assistant_model", _LOOKUP)}
    if getattr(model.generation_config, _LOOKUP, None) is not None:
        arguments[_LOOKUP] = None
    if config is not None:
        arguments["generation_config"] = copy.copy(config)
        setattr(arguments["generation_config"], _LOOKUP, None)
    return arguments, drafting


def _can_assist(assistant: Engine, target: Engine) -> bool:
    sizes = [(each.model.spec.vocabulary, each.model.scored, each.sequences.device) for each in (assistant, target)]
    return can_verify(assistant) and sizes[0] == sizes[1]


def _count(value: Any, name: str) -> int:
    if not isinstance(value, int | float) or not value >= 1:
        raise InputError(f"{name} must be 1 or more, not {value!r}")
    return int(min(value, MAX_WIDTH - 1))
