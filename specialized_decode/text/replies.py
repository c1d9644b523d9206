"""Splits a reply into reasoning, content and tool calls as it comes, with transformers' parser."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from .arguments import with_plain_types
from .templates import ChatTemplate, Json

THINK, END_THINK, CALL, END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"

_OPENING = 32  # tokens that hold any template's opening of the assistant's turn
_REASONING = "reasoning_content", "reasoning", "thinking"  # as response templates name it
_AS_JSON = {"content": "json", "transform": {"type": "function", "function": "{content}"}}
_PLAIN: Json = {"start_anchor_pattern": r"\Z", "fields": {"content": {}}}
_GAP, _BREAKS = r"\s{0,8}", r"\n{0,4}"  # unbounded, a long run of white space would take quadratic time
_PARAMETER = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))"
_XML = "tool_calls_in_xml"
# transformers has templates for Qwen too, which strip an argument's indentation, and take a "<think>" in the
# middle of an answer for a marker.
_QWEN: Json = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning_content": {
            "open_pattern": rf"\A{_GAP}{THINK}{_BREAKS}",
            "close_pattern": rf"{_BREAKS}{END_THINK}{_BREAKS}",
        },
        "tool_calls": {"open_pattern": rf"{_GAP}{CALL}{_GAP}(?=\{{)", "close": END_CALL, **_AS_JSON},
        _XML: {
            "open_pattern": rf"{_GAP}{CALL}{_GAP}<function=(?P<name>[^>\n]{{1,256}})>",
            "close": [f"</function>\n{END_CALL}", f"</function>{END_CALL}"],
            "content": "xml-inline",
            "content_args": {"tag_pattern": _PARAMETER},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


class Piece(NamedTuple):
    field: Literal["reasoning_content", "content"]
    text: str


@dataclass(frozen=True)
class ReplyFormat:
    """How a model marks the parts of its reply: a response template of transformers."""

    template: Json

    @classmethod
    def of(cls, chat: ChatTemplate, tools: Sequence[Json] | None = None) -> "ReplyFormat":
        source = chat.source(tools)
        if "<|im_start|>" in source and (THINK in source or CALL in source):
            return cls(_QWEN)
        return cls(getattr(chat.tokenizer, "response_template", None) or _PLAIN)

    @property
    def is_qwen(self) -> bool:
        return self.template is _QWEN

    @property
    def has_calls(self) -> bool:
        return "tool_calls" in self.template["fields"]

    @property
    def has_markers(self) -> bool:
        """They may be special tokens."""
        return len(self.template["fields"]) > 1

    def without_calls(self) -> "ReplyFormat":
        return self._keeping({"content": self.template["fields"].get("content", {})})

    def as_one_call(self) -> "ReplyFormat":
        """All but the reasoning is a call in JSON, without markers."""
        return self._keeping({"tool_calls": _AS_JSON})

    def _keeping(self, fields: Json) -> "ReplyFormat":
        reasoning = {name: field for name, field in self.template["fields"].items() if name in _REASONING}
        return ReplyFormat(self.template | {"fields": reasoning | fields})


class ReplyParser:
    """A call that is malformed or cut short comes back as content, with all that follows it."""

    def __init__(
        self, form: ReplyFormat, tokenizer: Any, prompt: list[int], tools: Sequence[Json] | None
    ) -> None:
        prefix = tokenizer.decode(prompt[-_OPENING:])
        typed = [*map(with_plain_types, tools or ())]
        self._parser = tokenizer.get_response_parser(form.template, prefix=prefix, tools=typed)
        self._unsent = ""  # the text since the last piece or call
        self._markup = ""  # inside the call that is open
        self._is_after_call = False

    def add(self, text: str) -> Iterator[Piece | ToolCall]:
        self._unsent += text
        try:
            yield from self._parts(self._parser.feed(text)) if self._parser else self._as_content()
        except (ValueError, LookupError, TypeError, RecursionError):
            yield from self._as_content()

    def end(self, *, is_whole: bool) -> Iterator[Piece | ToolCall]:
        """A reply `is_whole` if the model has ended it."""
        try:
            yield from self._parts(self._parser.finalize()[1] if self._parser else [], takes_calls=is_whole)
        except (ValueError, LookupError, TypeError, RecursionError):
            yield from self._as_content()

    def _parts(self, events: list[Json], *, takes_calls: bool = True) -> Iterator[Piece | ToolCall]:
        for event in events:
            if event["field"].startswith("tool_calls"):
                self._markup += event.get("text", "")
                if event["type"] == "region_close":
                    if not takes_calls or (event["field"] == _XML and not _is_well_formed(self._markup)):
                        raise ValueError("the call is cut short or malformed")
                    value = event["value"]
                    yield from [*map(_call_of, value if isinstance(value, list) else [value])]
                    self._unsent, self._markup, self._is_after_call = "", "", True
            elif event["type"] == "region_chunk":
                self._unsent = self._unsent.partition(text := event["text"])[2]
                if not (self._is_after_call and text.isspace()):
                    self._is_after_call = False
                    yield Piece("reasoning_content" if event["field"] in _REASONING else "content", text)
            elif event["type"] == "region_close" and event["field"] in _REASONING:
                self._unsent = self._unsent.rpartition(END_THINK)[2].lstrip("\n")

    def _as_content(self) -> Iterator[Piece]:
        text, self._unsent, self._parser = self._unsent, "", None
        if text:
            yield Piece("content", text)


def opens_reasoning(tokenizer: Any, prompt: list[int]) -> bool:
    return tokenizer.decode(prompt[-_OPENING:]).rstrip().endswith(THINK)


def _is_well_formed(markup: str) -> bool:
    """transformers passes over what is no parameter, which would leave a call with part of its arguments."""
    values = (each["value"] for each in re.finditer(_PARAMETER, markup, re.DOTALL))
    rest = re.sub(_PARAMETER, "", markup, flags=re.DOTALL)
    return not rest.strip() and not any("\n<parameter=" in value for value in values)


def _call_of(value: Json) -> ToolCall:
    function = value["function"]
    name, arguments = function["name"], function.get("arguments", {})
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and an object")
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
