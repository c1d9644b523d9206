"""The openai client against a real model, on the CPU and on a GPU."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from ..models import SMOLLM2
from .processes import MODEL, serving

pytestmark = pytest.mark.hub


class Place(pydantic.BaseModel):
    city: Literal["London", "Paris", "Rome"]


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_chat_streaming_tool_calls_and_a_schema(on_gpu):
    messages, greedy = [{"role": "user", "content": "What is the capital of France?"}], {"temperature": 0}
    tools = [openai.pydantic_function_tool(Place, name="visit")]
    with serving(SMOLLM2, "--max-sequences", 2, "--max-tokens", 1024, on_gpu=on_gpu) as server:
        (choice,) = server.chat(messages, max_tokens=9, **greedy).choices
        assert choice.message.content.startswith("The capital of France is Paris")
        chunks = server.chat(messages, max_tokens=9, stream=True, **greedy)
        assert "".join(each.choices[0].delta.content or "" for each in chunks) == choice.message.content

        parse = server.client.chat.completions.parse
        (choice,) = parse(model=MODEL, messages=messages, response_format=Place, **greedy).choices
        assert choice.message.parsed == Place(city="Paris")

        (choice,) = server.chat(messages, tools=tools, tool_choice="required", **greedy).choices
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("visit", {"city": "Paris"})
        turn = [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Done."}]
        with_call = server.chat(messages + turn, max_tokens=1).usage.prompt_tokens
        turn[0] = {"role": "assistant", "content": ""}
        assert with_call > server.chat(messages + turn, max_tokens=1).usage.prompt_tokens + 8
        with pytest.raises(openai.BadRequestError, match="shows it no tools"):
            server.chat(messages, tools=tools)
