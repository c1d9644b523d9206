"""A chat's messages, tools and options, as its template takes them."""

import itertools
import json

from ..text.templates import THINKING, ChatTemplate, Json, thinking_options
from .protocol import Call, ChatBody, Message
from .refusals import ApiError


def shown_tools(body: ChatBody) -> list[Json] | None:
    if not body.tools and body.tool_choice not in ("auto", "none"):
        raise ApiError(400, "tool_choice needs tools", param="tool_choice")
    if not body.tools or body.tool_choice == "none":
        return None
    return [each.model_dump(exclude={"function": {"strict"}}, exclude_none=True) for each in body.tools]


def messages_of(body: ChatBody, chat: ChatTemplate, tools: list[Json] | None) -> list[Json]:
    """The opening system messages become one, since most templates take no more."""
    messages = [*itertools.starmap(_message, enumerate(body.messages))]
    opening = [
        each["content"] for each in itertools.takewhile(lambda each: each["role"] == "system", messages)
    ]
    if len(opening) > 1:
        messages[: len(opening)] = [{"role": "system", "content": "\n\n".join(opening)}]
    if any("tool_calls" in each for each in messages) and "tool_calls" not in chat.source(tools):
        return [*map(_with_calls_as_text, messages)]
    return messages


def options_of(body: ChatBody, chat: ChatTemplate) -> Json:
    given, own = body.chat_template_kwargs, Json()
    if not isinstance(given.get(THINKING, False), bool):
        raise ApiError(400, f"{THINKING} must be true or false", param="chat_template_kwargs")
    if (effort := body.reasoning_effort) is not None:
        own = thinking_options(chat, False) if effort == "none" else {"reasoning_effort": effort}
    if any(given.get(name, value) != value for name, value in own.items()):
        raise ApiError(400, "reasoning_effort and chat_template_kwargs disagree", param="reasoning_effort")
    return own | given


def _message(index: int, message: Message) -> Json:
    if message.content is None and message.role != "assistant":
        raise ApiError(400, f"messages[{index}] has no content", param=f"messages[{index}].content")
    content = message.content or ""
    found = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    found["role"] = "system" if message.role == "developer" else message.role
    found["content"] = content if isinstance(content, str) else "\n".join(each.text for each in content)
    calls = [_call(f"messages[{index}].tool_calls[{at}]", each) for at, each in enumerate(message.tool_calls)]
    return found | ({"tool_calls": calls} if calls else {})


def _call(place: str, call: Call) -> Json:
    try:
        arguments = json.loads(call.function.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ApiError(400, f"the arguments of {place} are no JSON object", param=place)
    function = {"name": call.function.name, "arguments": arguments}
    return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})


def _with_calls_as_text(message: Json) -> Json:
    """For a template that would drop them: as the model has written them."""
    calls = (json.dumps(each["function"], ensure_ascii=False) for each in message.get("tool_calls", ()))
    return message | {"content": "\n".join(filter(None, (message["content"], *calls)))}
