"""Mixed requests from many threads, a tenth of them malformed or abandoned."""

import itertools
import json
import operator
import random
import re
import string
from concurrent.futures import ThreadPoolExecutor

import pytest

from .processes import serving
from .test_safety import BAD, CHAT, COMPLETE, LONG, SCORE

PRINTABLE = {str(token): 30 for token in range(33, 127)}  # so that each token is one character of the text
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": "^[a-z]{6}$"}}}


def good_request(draw, openings):
    prompt = draw.choice(openings) + "".join(draw.choices(string.ascii_letters, k=draw.randint(1, 80)))
    if draw.random() < 0.03:
        return SCORE, {
            "query": prompt,
            "items": ["a", "bc"],
            "label_token_ids": [65, 66],
            "apply_softmax": True,
        }
    body = {"max_tokens": draw.randint(1, 24), "temperature": 0, "logit_bias": PRINTABLE}
    options = [{"temperature": 1, "top_k": 2, "seed": draw.getrandbits(32)}, {"n": 2}, {"stop": "~"}, {}]
    body |= draw.choice(options) | {"stream": draw.random() < 0.5}
    if draw.random() < 0.5:
        return COMPLETE, body | {"prompt": prompt}
    body |= {"response_format": SCHEMA, "logit_bias": {}} if draw.random() < 0.1 else {}
    return CHAT, body | {"messages": [{"role": "user", "content": prompt}], "reasoning_effort": "none"}


def answer(server, path, body):
    """The scores, or each choice's text."""
    status, text = server.call(path, body)
    assert status == 200 and '{"error"' not in text, text
    if path == SCORE:
        return [each for row in json.loads(text)["scores"] for each in row]
    events = [each.removeprefix("data: ") for each in text.split("\n\n")[:-2]] if body["stream"] else [text]
    texts = [""] * body.get("n", 1)
    for choice in (choice for each in events for choice in json.loads(each)["choices"]):
        message = choice.get("delta", choice.get("message"))
        texts[choice["index"]] += choice["text"] if message is None else message.get("content", "")
    return texts


@pytest.mark.parametrize(
    ("on_gpu", "count", "kinds"), [(False, 160, 30), pytest.param(True, 10_000, 300, marks=pytest.mark.gpu)]
)
def test_every_good_request_is_answered_as_it_is_alone_and_nothing_is_lost(
    folder, gpu_folder, on_gpu, count, kinds
):
    def send(seed):
        draw = random.Random(seed)
        if (fate := draw.random()) < 0.05:
            path, body, status, _ = draw.choice(bad)
            assert server.call(path, body)[0] == status
        elif fate < 0.1:
            with server.send(COMPLETE, LONG | {"stream": True, "max_tokens": 500}, cut=seed % 3 == 0) as link:
                assert seed % 3 < 2 or link.recv(1)
        else:
            found = answer(server, *good[kind := draw.randrange(kinds)])
            return kind, found
        return None

    draw = random.Random(0)
    openings = ["", *("".join(draw.choices(string.ascii_letters, k=length)) for length in (70, 140, 200))]
    good = [good_request(draw, openings) for _ in range(kinds)]
    bad = [
        each for each in BAD if len(str(each[1])) < 500 and "takes 6" not in each[3] and "4096" not in each[3]
    ]
    sizes = "--max-sequences", 8, "--max-tokens", 1500, "--prefix-cache-gb", 0.002
    with serving(gpu_folder if on_gpu else folder, *sizes, on_gpu=on_gpu) as server:
        alone, answers, states = [answer(server, *each) for each in good], [], []
        for half in (range(count // 2), range(count // 2, count)):
            with ThreadPoolExecutor(16) as pool:
                answers += filter(None, pool.map(send, half))
            states.append(server.wait_for(sequences_running=0, sequences_waiting=0))
        parted = {(kind, tuple(found)) for kind, found in answers if found != alone[kind]}
        for kind, found in parted:
            assert_near_tie(server, *good[kind], found, alone[kind], 0.25 if on_gpu else 1e-4)
        assert "Traceback" not in "".join(server.log)
    before, after = states
    print(
        f"{len(answers)} good answers, {sum(found != alone[kind] for kind, found in answers)} parted", after
    )
    assert after["pages_free"] + after["pages_cached"] == after["pages"] == before["pages"]
    assert after["cached_tokens_total"] > 0 and after["prefix_cache_bytes"] <= 2e6
    assert after["requests_total 499"] > 0 and "requests_total 500" not in after
    for name in ("process_resident_memory_bytes", *["gpu_allocated_bytes"] * on_gpu):
        assert after[name] <= 1.03 * before[name] + 4e6


def assert_near_tie(server, path, body, found, alone, tolerance):
    """Where a greedy text parts from the lone one, the two tokens are about as likely.

    A sampled one takes one of the two likeliest there, and its noise may have made the tie.
    """
    if path == SCORE:
        assert [*found] == pytest.approx(alone, abs=tolerance / 4)
        return
    asking = {"logprobs": 20} if path == COMPLETE else {"logprobs": True, "top_logprobs": 20}
    for text, lone in zip(found, alone, strict=True):
        if text == lone or "response_format" in body:
            assert text == lone or re.fullmatch('"[a-z]{0,6}"?', text)
            continue
        at = sum(itertools.takewhile(bool, map(operator.eq, text, lone)))
        again = body | asking | {"stream": False, "stop": None, "n": 1}
        logprobs = json.loads(server.call(path, again)[1])["choices"][0]["logprobs"]
        if path == COMPLETE:
            top = logprobs["top_logprobs"][at]
        else:
            top = {each["token"]: each["logprob"] for each in logprobs["content"][at]["top_logprobs"]}
        likeliest = sorted((top[token] for token in top.keys() - {" "}), reverse=True)
        assert top[(text + "~")[at]] >= likeliest[body.get("top_k", 1) - 1] - tolerance
