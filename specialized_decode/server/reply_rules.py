"""From a chat's tools and response format: how its reply is read, and the grammar that it is held to."""

from typing import NamedTuple

from ..errors import InputError
from ..text.grammars import Grammars, in_json
from ..text.replies import ReplyFormat
from ..text.templates import Json
from .protocol import ChatBody, Function, NamedTool
from .refusals import ApiError
from .served import Served


class Rules(NamedTuple):
    form: ReplyFormat
    grammar: str | None = None  # of all but the reasoning


def rules_of(served: Served, body: ChatBody, tools: list[Json] | None) -> Rules:
    form, answer = ReplyFormat.of(served.template, tools), _answer(body)
    if tools is None:
        return Rules(form.without_calls(), answer)
    functions, choice = _choosable(body), body.tool_choice
    is_forced, is_shown = choice != "auto", served.template.reads("tools", tools)
    if is_forced and not (is_shown and form.is_qwen):
        return Rules(form.as_one_call(), _one_call(served.need_grammars(), functions))
    if not (is_shown and form.has_calls):
        why = "we do not know how it marks a call" if is_shown else "its template shows it no tools"
        raise ApiError(400, f'the model cannot choose a tool: {why}; use "required"', param="tool_choice")
    if not (is_forced or answer or any(each.strict for each in functions)):
        return Rules(form)
    if not form.is_qwen:
        raise InputError('with this model, strict tools and a response_format need tool_choice "required"')
    grammars, parallel = served.need_grammars(), body.parallel_tool_calls and isinstance(choice, str)
    calls = grammars.marked(_one_call(grammars, functions), parallel=parallel)
    if is_forced:
        return Rules(form, calls)
    return Rules(form, f"{answer} | {calls}" if answer else f"{grammars.free_text()} ({calls})?")


def _answer(body: ChatBody) -> str | None:
    kind, given = body.response_format.type, body.response_format.json_schema
    if (kind == "json_schema") != (given is not None):
        raise ApiError(400, 'json_schema goes with the type "json_schema"', param="response_format")
    return None if kind == "text" else in_json(given.schema_ if given else {"type": "object"})


def _choosable(body: ChatBody) -> list[Function]:
    functions = [each.function for each in body.tools]
    if isinstance(body.tool_choice, NamedTool):
        functions = [each for each in functions if each.name == body.tool_choice.function.name][:1]
    if not functions:
        raise ApiError(400, "tool_choice names none of the tools", param="tool_choice")
    return functions


def _one_call(grammars: Grammars, functions: list[Function]) -> str:
    return " | ".join(grammars.call(each.name, each.parameters, strict=each.strict) for each in functions)
