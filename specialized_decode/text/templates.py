"""Applies a checkpoint's chat template. Nothing but the checkpoint supplies one."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import jinja2.meta

from ..errors import InputError, first_line
from .encoder import TurnEncoder

THINKING = "enable_thinking"

Json = dict[str, Any]


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self._encode = tokenizer, TurnEncoder(tokenizer)
        own = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*own, *tokenizer.special_tokens_map, "messages"}

    def source(self, tools: Sequence[Json] | None = None) -> str:
        """A checkpoint may have a second template, for tools."""
        if not self.tokenizer.chat_template:
            raise InputError("the model has no chat template")
        return self.tokenizer.get_chat_template(tools=tools)

    def reads(self, name: str, tools: Sequence[Json] | None = None) -> bool:
        return name in _variables(self.source(tools))

    def encode(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None,
        options: Mapping[str, Any],
        check: Callable[[str], None] = lambda text: None,
    ) -> list[int]:
        """Up to the start of the assistant's turn. `check` sees the text before it is tokenized.

        An option that the template would pass over is refused.
        """
        for name in options:
            if name in self._reserved or not self.reads(name, tools):
                raise InputError(f"the model's chat template has no option {name!r:.60}")
        arguments = {"chat_template": self.source(tools), "add_generation_prompt": True, **options}
        apply = partial(self.tokenizer.apply_chat_template, messages, tools, **arguments)
        with _template_errors():
            text = apply(tokenize=False)
        check(text)
        with _template_errors():
            if getattr(self.tokenizer, "sanitize_control_tokens", False):  # which its text cannot show
                return apply(return_dict=True)["input_ids"]
            return self._encode(text)


@contextlib.contextmanager
def _template_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template is the checkpoint's own code
        raise InputError(f"the chat template fails ({first_line(error):.300})") from error


@cache
def _variables(source: str) -> set[str]:
    """Those that a template takes from outside, but for the tag and the functions that transformers adds."""
    plain = re.sub(r"\{%[-+ ]*(end)?generation[-+ ]*%\}", "", source)
    with _template_errors():
        tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
        return jinja2.meta.find_undeclared_variables(tree) - {"raise_exception", "strftime_now"}


def thinking_options(template: ChatTemplate, thinking: bool | None) -> Json:
    """A model whose template knows nothing of thinking has it off."""
    if thinking is None or not (thinking or template.reads(THINKING) or "think" in template.source()):
        return {}
    if not template.reads(THINKING):
        raise InputError("the model's chat template has no switch for thinking")
    return {THINKING: thinking}
