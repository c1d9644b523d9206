"""Applies a checkpoint's chat template. Nothing but the checkpoint supplies one."""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..errors import InputError, first_line
from .encoder import TurnEncoder

_THINKING = "enable_thinking"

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
        """Whether the name stands in the template's code."""
        code = " ".join(re.findall(r"\{[%{].*?[%}]\}", self.source(tools), re.DOTALL))
        return name in re.findall(r"\w+", code)

    def encode(
        self, messages: Sequence[Json], tools: Sequence[Json] | None, options: Mapping[str, Any]
    ) -> list[int]:
        """Up to the start of the assistant's turn. An option that the template would pass over is refused."""
        for name in options:
            if name in self._reserved or not self.reads(name, tools):
                raise InputError(f"the model's chat template has no option {name!r:.60}")
        apply = partial(self.tokenizer.apply_chat_template, add_generation_prompt=True, **options)
        template = self.source(tools)
        try:
            if getattr(self.tokenizer, "sanitize_control_tokens", False):  # which its text cannot show
                return apply(messages, tools, chat_template=template, return_dict=True)["input_ids"]
            return self._encode(apply(messages, tools, chat_template=template, tokenize=False))
        except Exception as error:  # a template is the checkpoint's own code
            raise InputError(f"the chat template fails ({first_line(error):.300})") from error


def thinking_options(template: ChatTemplate, thinking: bool | None) -> Json:
    """A model whose template knows nothing of thinking has it off."""
    if thinking is None or not (thinking or template.reads(_THINKING) or "think" in template.source()):
        return {}
    if not template.reads(_THINKING):
        raise InputError("the model's chat template has no switch for thinking")
    return {_THINKING: thinking}
