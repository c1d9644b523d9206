"""Holds a reply to a JSON schema or to the schemas of tools, with llguidance."""

import json
from typing import Any

import llguidance
import llguidance.hf

from ..errors import InputError, first_line
from .replies import CALL, END_CALL, END_THINK, THINK
from .templates import Json

# With any white space allowed, a weak model would write it for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"[ ]?|\n[ \t]{0,32}"}
_TERMINALS = "TEXT: /(?s:.*)/\nGAP: /\\n{0,2}/\n"


class Matcher:
    """Follows one sequence. It is the scheduler's `Constraint`."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher, self._consumed = matcher, 0

    def copy(self) -> "Matcher":
        """Of one that has consumed nothing."""
        return Matcher(self._matcher.deep_copy())

    def __call__(self, tokens: list[int]) -> bytes:
        self._matcher.consume_tokens(tokens[self._consumed :])
        self._consumed, mask = len(tokens), self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise InputError(f"the schema cannot be followed: {_cause(self._matcher.get_error())}")
        return mask


class Grammars:
    """Those of one tokenizer. Making this takes about a second."""

    def __init__(self, tokenizer: Any, vocabulary: int, stop_tokens: list[int]) -> None:
        self._added: dict[str, int] = tokenizer.get_added_vocab()
        try:
            size = max(vocabulary, len(tokenizer))
            self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, size, stop_tokens or None)
        except ValueError as error:
            raise InputError(f"llguidance cannot read the model's tokenizer: {first_line(error)}") from None

    def bytes_of(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token])

    def matcher(self, body: str, *, is_reasoning: bool) -> Matcher:
        """For a reply whose `body` is a Lark expression. Reasoning that the prompt has opened is free."""
        thought = f"TEXT {self._token(END_THINK)} GAP " if is_reasoning else ""
        grammar = llguidance.LLMatcher.grammar_from_lark(f"start: {thought}({body})\n{_TERMINALS}")
        (matcher := Matcher(llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)))([])
        return matcher

    def free_text(self) -> str:
        """Without markers, but for those of reasoning that the model opens by itself."""
        if THINK not in self._added:
            return "TEXT"
        return f"({self._token(THINK)} TEXT {self._token(END_THINK)})? TEXT"

    def call(self, name: str, parameters: Json | None, *, strict: bool) -> str:
        """A call of a tool, as JSON. One that is not `strict` takes any object if its schema is beyond us."""
        arguments = in_json(
            {"type": "object"} | ({"additionalProperties": False} if parameters is None else parameters)
        )
        if error := llguidance.LLMatcher.validate_grammar(f"start: {arguments}"):
            if strict:
                raise InputError(f"the schema of the tool {name} cannot be followed: {_cause(error)}")
            arguments = in_json({"type": "object"})
        head = f'{{"name": {json.dumps(name)}, "arguments": '
        return f'{json.dumps(head)} {arguments} "}}"'

    def marked(self, call: str, *, parallel: bool) -> str:
        """Between Qwen's markers."""
        one = f'{self._token(CALL)} "\\n" ({call}) "\\n" {self._token(END_CALL)}'
        return f"({one} GAP)+" if parallel else one

    def _token(self, marker: str) -> str:
        if marker not in self._added:
            raise InputError(f"a schema needs {marker} to be one token, and this model's tokenizer splits it")
        return f"<[{self._added[marker]}]>"


def in_json(schema: Json) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS})}"


def _cause(error: str) -> str:
    """llguidance puts its place in our grammar before the cause, and its own options after it."""
    cause = error.partition("\n")[0].split("): ", 1)[-1].partition(" Enable ")[0]
    return cause.replace("NoExtensionBias", "no text fits it")[:300]
