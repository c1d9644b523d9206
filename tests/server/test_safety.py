"""Bad requests, limits, clients that leave, and the server's end."""

import contextlib
import json
import signal
import socket

import openai
import pytest

from specialized_decode import limits

from ..cli.conftest import command  # noqa: F401
from .conftest import SCRIPTED
from .processes import JSON, saying, serving

CHAT, COMPLETE, SCORE = "/v1/chat/completions", "/v1/completions", "/v1/score"
ASKED = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
SCORED = {"query": "a", "items": ["b", "c"], "label_token_ids": [1]}
LONG = {"prompt": "a", "max_tokens": 4000, "temperature": 0}
IMAGE = {"type": "image_url", "image_url": {"url": "picture.png"}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def with_schema(schema):
    return ASKED | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def with_tool(**fields):
    return ASKED | {"tools": [{"type": "function", "function": {"name": "f", **fields}}]}


def nested(depth):
    return b'{"prompt": "a", "user": ' + b"[" * depth + b"]" * depth + b"}"


BAD = [
    (CHAT, ASKED | {"prediction": {"type": "content"}}, 400, "prediction: this server does not support it"),
    (CHAT, ASKED | {"chat_template": "{{ 1 }}"}, 400, "chat_template: this server does not support it"),
    (CHAT, ASKED | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "no option 'chat_template'"),
    (CHAT, ASKED | {"chat_template_kwargs": {"colour": 1}}, 400, "no option 'colour'"),
    (CHAT, ASKED | {"reasoning_effort": "high"}, 400, "no option 'reasoning_effort'"),
    (CHAT, ASKED | {"chat_template_kwargs": {"raise_exception": 1}}, 400, "no option 'raise_exception'"),
    (CHAT, ASKED | {"chat_template_kwargs": {"enable_thinking": "false"}}, 400, "true or false"),
    (
        CHAT,
        ASKED | {"chat_template_kwargs": {"enable_thinking": True}, "reasoning_effort": "none"},
        400,
        "disagree",
    ),
    (CHAT, ASKED | {"repetition_penalty": 1e-38}, 400, "repetition_penalty: "),
    (CHAT, ASKED | {"min_tokens": 2}, 400, "min_tokens is more"),
    (CHAT, with_tool(parameters={"type": "integer"}), 400, "tools[0].function.parameters: its type"),
    (CHAT, with_tool(parameters={"not": {}, "$ref": "x"}, strict=True), 400, "the tool f cannot be followed"),
    (CHAT, with_tool(description="a" * 10**6), 400, "the prompt has more"),
    (COMPLETE, {"prompt": [[]] * 10**6}, 400, "the limit is 131,072 lists and keys"),
    (SCORE, SCORED | {"query": "a" * 10**6}, 400, "the prompt has more"),
    (CHAT, ASKED | {"store": True}, 400, "store: "),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "messages[0].content[0]: this server"),
    (CHAT, {"messages": [{"content": "Hi"}]}, 400, "messages[0].role: Field required"),
    (CHAT, {"messages": [{"role": "user"}]}, 400, "has no content"),
    (CHAT, {"messages": [{"role": "system", "content": "Hi"}]}, 400, "No user query"),
    (CHAT, {"messages": []}, 400, "messages: "),
    (CHAT, ASKED | {"model": "other"}, 404, "no model 'other'"),
    (CHAT, ASKED | {"n": 65}, 400, "n: "),
    (CHAT, ASKED | {"n": 7}, 400, "takes 6 at once"),
    (CHAT, ASKED | {"temperature": "hot"}, 400, "temperature: "),
    (CHAT, ASKED | {"top_p": 2}, 400, "top_p must be from 0 to 1"),
    (CHAT, ASKED | {"top_logprobs": 2}, 400, "needs logprobs"),
    (CHAT, ASKED | {"stop": [""]}, 400, "stop[0]: "),
    (CHAT, ASKED | {"stop": ["a"] * 17}, 400, "at most 16"),
    (CHAT, ASKED | {"logit_bias": {"x": 1}}, 400, "logit_bias.x: "),
    (CHAT, ASKED | {"logit_bias": {"499": 1}}, 400, "outside the vocabulary"),
    (CHAT, ASKED | {"tool_choice": "required"}, 400, "needs tools"),
    (
        CHAT,
        ASKED | {"tools": TOOLS, "tool_choice": TOOLS[0] | {"function": {"name": "g"}}},
        400,
        "names none",
    ),
    (CHAT, with_schema({"type": "colour"}), 400, "colour"),
    (CHAT, with_schema({"type": "array", "uniqueItems": True}), 400, "uniqueItems"),
    (CHAT, with_schema({"$ref": "other.json"}), 400, "the schema cannot be followed"),
    (CHAT, with_schema({}) | {"ignore_eos": True}, 400, "cannot go with a schema"),
    (CHAT, ASKED | {"max_tokens": 4096}, 400, "maximum context length is 4096"),
    (COMPLETE, {"prompt": "a" * 10**6}, 400, "the prompt has more"),
    (COMPLETE, {"prompt": ""}, 400, "prompt is empty"),
    (COMPLETE, {"prompt": [[1], [-1]]}, 400, "outside the vocabulary"),
    (COMPLETE, {"prompt": ["a"] * 33, "n": 2}, 400, "the limit is 64 choices"),
    (COMPLETE, {"prompt": "a", "echo": True}, 400, "echo: "),
    (COMPLETE, b'{"prompt": "\\ud800"}', 400, "not JSON in UTF-8"),
    (COMPLETE, b'{"prompt": "\xff"}', 400, "not JSON in UTF-8"),
    (COMPLETE, b'{"prompt": "a", "top_p": NaN}', 400, "not JSON"),
    (COMPLETE, b"[]", 400, "must be a JSON object"),
    (COMPLETE, nested(64), 400, "the limit is 64 levels"),
    (COMPLETE, nested(10**5), 400, "the limit is 64 levels"),
    (COMPLETE, bytes(limits.BODY.most + 1), 413, "the limit is 8 MiB"),
    (COMPLETE, None, 405, "Method Not Allowed"),
    (SCORE, SCORED | {"temperature": 2}, 400, "needs apply_softmax"),
    (SCORE, SCORED | {"label_token_ids": [[1]]}, 400, "1 lists for 2 items"),
    (SCORE, SCORED | {"query": "a" * 5000}, 400, "context length is 4096"),
    ("/docs", None, 404, "Not Found"),
]


def test_a_bad_request_gets_an_error_in_openais_form_that_names_the_cause(server):
    for path, body, status, cause in BAD:
        found, text = server.call(path, body)
        error = json.loads(text)["error"]
        assert found == status and cause in error["message"], (cause, text)
        assert error.keys() == {"message", "type", "param", "code"}
    assert server.call(COMPLETE, iter([bytes(2**20)] * 9))[0] == 413  # in chunks, with no length
    assert server.call(CHAT, b"\xef\xbb\xbf" + json.dumps(ASKED | {"prediction": None}).encode())[0] == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (JSON | {"Origin": "null"}, 403),
        (JSON | {"Sec-Fetch-Site": "cross-site"}, 403),
        (JSON | {"Host": "page.example:8000"}, 403),
        (JSON | {"Host": "localhost.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        (JSON | {"Host": "[::1]:8000"}, 200),
    ],
    ids=str,
)
def test_what_a_web_page_could_send_is_refused(server, headers, status):
    assert server.call(CHAT, ASKED, headers)[0] == status


def test_a_full_queue_answers_429_and_clients_that_leave_free_their_places(server):
    server.wait_for(sequences_running=0)
    with contextlib.ExitStack() as links:
        for index in range(6):
            waiting = links.enter_context(server.send(COMPLETE, LONG | {"stream": index % 2 == 0}))
        generated = server.wait_for(sequences_running=3, sequences_waiting=3)["generation_tokens_total"]
        waiting.sendall(b"\r\n")  # stray bytes must not hide its leaving
        with pytest.raises(openai.RateLimitError, match="the limit is 6"):
            server.complete("a")
    server.send(COMPLETE, LONG, cut=3).close()
    found = server.wait_for(sequences_running=0, sequences_waiting=0)
    assert found["generation_tokens_total"] < generated + LONG["max_tokens"]
    assert len(server.complete("a", n=3, max_tokens=1).choices) == 3


def test_a_client_that_stops_reading_frees_its_sequence(server):
    before = server.wait_for(sequences_running=0).get("requests_total 499", 0)
    with server.send(COMPLETE, LONG | {"stream": True, "logprobs": 20}):
        server.wait_for(**{"requests_total 499": before + 1, "sequences_running": 0})


def test_headers_and_a_body_that_never_end_are_given_up_on(folder, monkeypatch):
    monkeypatch.setenv("SCRIPTED_BODY_SECONDS", "1")
    with serving(folder, module=SCRIPTED) as server:
        with server.send(COMPLETE, LONG, cut=3) as late, socket.create_connection(late.getpeername()) as mute:
            mute.sendall(b"POST /v1")
            assert late.recv(12) == b"HTTP/1.1 408" and mute.recv(1) == b""
        assert len(server.complete("a", max_tokens=600, temperature=0).choices[0].text) == 600


def test_a_key_is_asked_for_and_sigterm_lets_a_request_end(folder):
    with serving(folder, key="s3cret") as server:
        for path, status in (("/v1/models", 401), ("/metrics", 401), ("/health", 200)):
            assert server.call(path, None, {"Authorization": "Bearer s3cre"})[0] == status
        assert server.call("/v1/models", None, {"Host": "box.example"})[0] == 200
        with server.complete("a", max_tokens=300, temperature=0, stream=True) as stream:
            text = next(stream).choices[0].text
            server.process.send_signal(signal.SIGTERM)
            text += "".join(each.choices[0].text for each in stream)
        assert len(text) == 300 and server.process.wait(60) == 0 and "s3cret" not in "".join(server.log)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_once_the_gpu_has_failed_health_says_so_and_requests_fail(folder, gpu_folder, on_gpu):
    sizes = "--max-sequences", 1, "--max-tokens", 200
    with serving(gpu_folder if on_gpu else folder, *sizes, module=SCRIPTED, on_gpu=on_gpu) as server:
        with pytest.raises(openai.APIError, match="CUDA error"):
            [*server.chat(saying("fail"), stream=True)]
        for status, text in (server.call("/health"), server.call(CHAT, ASKED)):
            assert status == 503 and "the GPU has failed (CUDA error" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--host", "0.0.0.0", "--port", 0], "set SPECIALIZED_DECODE_API_KEY, or pass --no-api-key"),
        (["--api-key", ""], "one word"),
        (["--api-key", "a", "--no-api-key"], "cannot go with"),
    ],
)
def test_an_unsafe_start_is_refused_before_the_model_is_read(command, options, message):  # noqa: F811
    status, _, err = command("serve", "./nowhere", *options)
    assert status == 1 and message in err


def test_a_port_that_is_taken_is_named(command, server):  # noqa: F811
    status, _, err = command("serve", "./nowhere", "--port", server.port)
    assert status == 1 and f"port {server.port}: Address already in use" in err
