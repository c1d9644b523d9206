"""The openai client against a server process, with Qwen3.5's template and scripted replies."""

import json
import math
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch
from transformers import AutoModelForCausalLM

from ..chat_models import byte_tokenizer
from ..models import forward
from .processes import MODEL, saying

PLAIN = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nZürich\n</parameter>\n<parameter=days>\n{}\n</parameter>\n</function>\n</tool_call>"  # noqa: E501


class Weather(pydantic.BaseModel):
    city: Literal["Zürich", "Oslo"]
    days: int = pydantic.Field(ge=1, le=7)


TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": Weather.model_json_schema()}}]


@pytest.fixture(scope="module")
def model(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def both_ways(server, messages, **options):
    """The only choice, once the client's sum of a stream is known to be the same."""

    def essence(choice):
        message = choice.message
        calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or ()]
        return message.content or "", getattr(message, "reasoning_content", None), calls, choice.finish_reason

    whole = server.chat(messages, **options)
    with server.client.chat.completions.stream(
        model=MODEL, messages=messages, stream_options={"include_usage": True}, **options
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert essence(streamed.choices[0]) == essence(whole.choices[0])
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    return whole.choices[0]


def test_a_completion_is_transformers_own_text_with_its_log_probabilities(server, model):
    prompts = ["Once upon", "A"]
    answer = server.complete(prompts, max_tokens=9, temperature=0, logprobs=2, n=2)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (10, 36)
    for index, choice in enumerate(answer.choices):
        prompt = [*prompts[index // 2].encode()]
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=9)[0, -9:].tolist()
        expected = forward(model, prompt + tokens)[-10:-1].log_softmax(1).topk(2).values
        assert (choice.index, choice.text, choice.finish_reason) == (index, bytes(tokens).decode(), "length")
        assert choice.logprobs.tokens == [*choice.text] and choice.logprobs.text_offset == [*range(9)]
        found = torch.tensor([[*each.values()] for each in choice.logprobs.top_logprobs])
        assert torch.allclose(found, expected, atol=1e-3)
    chunks = server.complete([*b"A"], max_tokens=9, temperature=0, stream=True)
    assert "".join(each.choices[0].text for each in chunks) == answer.choices[2].text


def test_a_chat_is_transformers_own_text_under_the_same_penalty(server, model):
    messages = [{"role": "system", "content": "Be\n\nbrief."}, {"role": "user", "content": "a\nb"}]
    inputs = byte_tokenizer().apply_chat_template(
        messages, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=12, repetition_penalty=1.5)[0, -12:].tolist()
    parts = [{"type": "text", "text": text} for text in "ab"]
    messages = [
        {"role": "system", "content": "Be"},
        {"role": "developer", "content": "brief."},
        {"role": "user", "content": parts},
    ]
    options = {"temperature": 0, "max_completion_tokens": 12, "extra_body": {"repetition_penalty": 1.5}}
    choice = both_ways(server, messages, reasoning_effort="none", **options)
    assert choice.message.content == bytes(tokens).decode()


def test_a_seed_repeats_its_choices_and_biases_and_penalties_count(server):
    def texts(**options):
        return [each.text for each in server.complete("Hi", max_tokens=8, **options).choices]

    assert texts(seed=1, n=3) == texts(seed=1, n=3) and len({*texts(seed=1, n=3), *texts(seed=9)}) == 4
    biased = {"temperature": 0, "logit_bias": {"65": 100, "66": 60}}
    pair = {"temperature": 0, "logit_bias": {"65": 100, "66": 100}, "max_tokens": 60}
    assert 20 < server.complete("Hi", frequency_penalty=2, **pair).choices[0].text.count("A") < 40
    assert texts(**biased) == ["A" * 8] and texts(**biased, stop="A", extra_body={"min_tokens": 3}) == ["AAA"]
    assert texts(**biased, extra_body={"stop_token_ids": [65], "min_tokens": 2}) == ["BB"]


def test_reasoning_has_its_own_field_and_characters_stay_whole(server):
    choice = both_ways(server, saying("Hm, 🙂.\n</think>\n\nGrüße 🙂"), logprobs=True, top_logprobs=2)
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm, 🙂.", "Grüße 🙂")
    entries = choice.logprobs.content
    assert choice.finish_reason == "stop" and all(len(each.top_logprobs) == 2 for each in entries)
    assert b"".join(bytes(each.bytes) for each in entries).decode() == "Hm, 🙂.\n</think>\n\nGrüße 🙂"


def test_no_part_of_a_stop_string_comes_out(server):
    choice = both_ways(server, saying("ENé ENDe, more"), stop=["zz", "END"], logprobs=True, **PLAIN)
    assert (choice.message.content, choice.finish_reason) == ("ENé ", "stop")
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode() == "ENé "


def test_tool_calls_go_out_and_come_back_and_the_next_turn_hits_the_cache(server):
    messages = saying(f"Ask.\n</think>\n\nWait.\n\n{CALL.format(2)}\n{CALL.format(3)}")
    choice = both_ways(server, messages, tools=TOOLS)
    calls = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("Wait.", "tool_calls") and calls[0].id != calls[
        1
    ].id
    assert [json.loads(each.function.arguments) for each in calls] == [
        {"city": "Zürich", "days": n} for n in (2, 3)
    ]
    first = server.chat(messages, tools=TOOLS, parallel_tool_calls=False)
    assert len(first.choices[0].message.tool_calls) == 1
    messages += [
        choice.message,
        *({"role": "tool", "tool_call_id": each.id, "content": "Sun"} for each in calls),
    ]
    second = server.chat([*messages, *saying("</think>Sunny.")], tools=TOOLS)  # its template drops "Ask."
    assert second.choices[0].message.content == "Sunny."
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 72


def test_a_call_that_is_cut_short_or_not_allowed_is_no_call(server):
    cut = both_ways(server, saying(CALL.format(2)), tools=TOOLS, max_tokens=52, **PLAIN)
    assert not cut.message.tool_calls and cut.finish_reason == "length" and "Zürich" in cut.message.content
    choice = both_ways(server, saying(CALL.format(2)), tools=TOOLS, tool_choice="none", **PLAIN)
    assert choice.message.content == CALL.format(2)


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ("a</think>", {"tool_choice": "required", "parallel_tool_calls": False}),
        ("a</think>", {"tool_choice": {"type": "function", "function": {"name": "weather"}}}),
        ("a</think>So:\n<tool_call>", {"parallel_tool_calls": False}),
        ("a</think><tool_call>", {"parallel_tool_calls": False, "response_format": {"type": "json_object"}}),
    ],
    ids=["required", "named", "strict", "beside a format"],
)
def test_the_arguments_of_a_forced_or_strict_call_follow_its_schema(server, script, options):
    tools = [openai.pydantic_function_tool(Weather, name="weather")]
    if "tool_choice" not in options:  # one that llguidance cannot follow does no harm
        loose = {"name": "other", "parameters": {"properties": {"a": {"uniqueItems": True, "type": "array"}}}}
        tools, script = [*tools, {"type": "function", "function": loose}], script + '\n{"name": "w'
    (choice,) = server.chat(saying(script), tools=tools, seed=0, max_tokens=300, **options).choices
    (call,) = choice.message.tool_calls
    assert Weather.model_validate_json(call.function.arguments) and choice.message.reasoning_content == "a"


def test_a_random_model_follows_a_schema_after_its_reasoning_and_beside_free_text(server):
    with server.complete("Free", max_tokens=150, temperature=0, stream=True) as beside:
        answer = server.client.chat.completions.parse(
            model=MODEL, messages=saying("Hm.\n</think>\n\n"), response_format=Weather, n=2, seed=0
        )
        text = "".join(each.choices[0].text for each in beside)
    assert all(
        each.message.parsed.days and each.message.reasoning_content == "Hm." for each in answer.choices
    )
    assert text == server.complete("Free", max_tokens=150, temperature=0).choices[0].text
    schema = {"type": "array", "items": {"type": "string", "pattern": "^[a-c]{2}$"}, "maxItems": 3}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    choice = both_ways(server, [{"role": "user", "content": "?"}], response_format=wanted, seed=1, **PLAIN)
    jsonschema.validate(json.loads(choice.message.content), schema)


def test_scores_take_a_temperature_and_labels_for_each_item(server, model):
    def scores(**fields):
        status, text = server.call("/v1/score", {"query": "Q: ", "items": ["yes", "no way"], **fields})
        assert status == 200, text
        return json.loads(text)["scores"]

    logits = [forward(model, [*f"Q: {item}".encode()])[-1] for item in ("yes", "no way")]
    found = scores(label_token_ids=[65, 66])
    assert found == [pytest.approx(each.softmax(0)[[65, 66]].tolist(), rel=1e-3) for each in logits]
    lists = [[70, 65], [66, 67, 65]]
    found = scores(label_token_ids=lists, apply_softmax=True, temperature=2.5)
    expected = [(each[own] / 2.5).softmax(0).tolist() for each, own in zip(logits, lists, strict=True)]
    assert found == [pytest.approx(each, rel=1e-3) for each in expected]
    assert math.prod(scores(label_token_ids=[65, 66], apply_softmax=True, temperature=1e-300)[0]) == 0


def test_models_health_and_metrics(server):
    assert [each.id for each in server.client.models.list()] == [server.client.models.retrieve(MODEL).id]
    assert server.call("/health") == (200, '{"status": "ok"}')
    before = server.metrics()
    server.complete("abc", max_tokens=5, temperature=0)
    after = server.wait_for(generation_tokens_total=before["generation_tokens_total"] + 5)
    for name, more in (("prompt_tokens_total", 3), ("time_to_first_token_seconds_count", 1)):
        assert after[name] == before[name] + more
