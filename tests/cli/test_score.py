import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from specialized_decode.engine import scoring
from specialized_decode.tools import request_files

from ..models import separately

GOOD = [
    {"query": "w3 w4", "items": [" w5", " w6 w7", "1"], "label_token_ids": [8, 9]},  # the last joins into w41
    {
        "query": [3, 4],
        "items": [[5], "w6 w7", []],
        "label_token_ids": [9, 1, 2],
        "apply_softmax": True,
        "model": "any",
    },
    {"query": "", "items": "w2", "label_token_ids": [8]},
    {"query": "w1", "items": [], "label_token_ids": [8]},
]
TOKENS = [[[3, 4, 5], [3, 4, 6, 7], [3, 41]], [[3, 4, 5], [3, 4, 6, 7], [3, 4]], [[2]], []]
LINES = [*map(json.dumps, GOOD)]


@pytest.fixture
def score(command, folder, tmp_path):
    def run(content, *flags):
        (path := tmp_path / "my request_files.jsonl").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return command("score", folder, path, *flags)

    return run


@pytest.mark.parametrize("where", [pytest.param("here"), pytest.param("on the GPU", marks=pytest.mark.gpu)])
def test_each_request_gets_a_line_with_transformers_scores(score, folder, where):
    status, out, err = score("\n".join(LINES))
    results, model = (
        [*map(json.loads, out.splitlines())],
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
    )
    assert status == 0 and "Scored 4 of 4" in err and [each["index"] for each in results] == [0, 1, 2, 3]
    assert results[3]["scores"] == [] and json.loads(score("\n".join(LINES), "--json")[1]) == results
    for request, tokens, result in zip(GOOD[:3], TOKENS, results, strict=False):
        expected, _ = separately(model, [], tokens, request["label_token_ids"])
        expected = expected.log_softmax(1) if "apply_softmax" in request else expected
        assert (torch.tensor(result["scores"]).log() - expected).abs().max() < (
            0.1 if torch.cuda.is_available() else 1e-4
        )


def test_how_the_file_was_saved_changes_nothing(score):
    expected = score("\n".join(LINES) + "\n")[:2]
    for content in (
        ("\r\n \r\n".join(["", *LINES, ""])).encode("utf-8-sig"),
        "\r\n".join(LINES).encode("utf-16"),
        "".join(f"\ufeff{line}\n" for line in LINES),  # files put end to end
        json.dumps(GOOD),
        json.dumps(GOOD, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    ):
        assert score(content)[:2] == expected
    assert score(json.dumps(GOOD[0], indent=2))[:2] == score(LINES[0].replace("w3 w4", "w3\u2028w4"))[:2]
    assert score("\n\n")[:2] == (0, "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LINES[0][:30], "not JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("3", "must be an object"),
        (b'{"query": "\xff", "items": ["w1"], "label_token_ids": [1]}', "not valid UTF-8"),
        ({"items": [[499]]}, "items[0] holds the token 499, outside the vocabulary"),
        ({"label_token_ids": [-1]}, "label_token_ids holds the token -1"),
        ({"label_token_ids": [True]}, "label_token_ids must be a list of token ids"),
        ({"label_token_ids": None}, "has no label_token_ids"),
        ({"query": 3}, "query must be text or a list"),
        ({"items": 3}, "items must be a list"),
        ({"items": [1, 2]}, "items[0] must be text or a list"),
        ({"query": "", "items": ["w1", ""]}, "items[1] are both empty"),
        ({"apply_softmax": "no"}, "true or false"),
        ({"apply_sofmax": True}, "unknown field, 'apply_sofmax'"),
        ({"item_first": True}, "item_first is not supported"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_line_is_reported_with_its_number_and_the_rest_are_scored(score, line, message):
    line = json.dumps(GOOD[0] | line) if isinstance(line, dict) else line
    status, out, err = score(
        b"\n".join(
            [LINES[0].encode(), b"", line if isinstance(line, bytes) else line.encode(), LINES[1].encode()]
        )
    )
    (reported,) = (each for each in err.splitlines() if each.startswith("error"))
    assert status == 1 and reported.startswith("error: line 3: ") and message in reported
    assert [json.loads(each)["index"] for each in out.splitlines()] == [0, 2]


@pytest.mark.parametrize("first", ["{", "[", '{"query": "w1",'])
def test_a_first_line_that_is_cut_spares_the_others(score, first):
    status, out, err = score("\n".join([first, *LINES]))
    assert status == 1 and len(out.splitlines()) == 4 and "error: line 1: " in err


def test_a_request_that_does_not_fit_in_memory_spares_the_others(score, monkeypatch):
    expected, real = score("\n".join(LINES), "--json")[1], scoring.label_probabilities

    def short_of_memory(engine, slots, requests, advance):
        if any(request.apply_softmax for request in requests):
            raise torch.OutOfMemoryError
        return real(engine, slots, requests, advance)

    monkeypatch.setattr(scoring, "label_probabilities", short_of_memory)
    status, out, err = score("\n".join(LINES), "--json")
    assert (
        status == 1
        and "error: line 2: there is no memory" in err
        and [each["index"] for each in json.loads(out)] == [0, 2, 3]
    )
    assert json.loads(out)[0]["scores"][2] == pytest.approx(json.loads(expected)[0]["scores"][2], rel=0.1)


def test_many_texts_are_split_where_their_tokens_part(folder):
    tokenizer, items = (
        AutoTokenizer.from_pretrained(folder),
        [f" w5 w{n % 7} w{n}" for n in range(70)] + ["1", ""],
    )
    request = request_files.request_of(
        {"query": "w3 w4", "items": items, "label_token_ids": []}, tokenizer, 499, 499
    )
    assert request.query == [3] and [[3, *item] for item in request.items] == [
        tokenizer("w3 w4" + item).input_ids for item in items
    ]


def test_a_missing_or_cut_file_gets_one_line(score, command, folder, tmp_path):
    for (status, out, err), message in (
        (command("score", folder, tmp_path / "none"), "No such file"),
        (command("score", folder, tmp_path), "Is a directory"),
        (score(json.dumps(GOOD, indent=2)[:200]), "not JSON"),
        (score(f"[{LINES[0]},\n{LINES[1][1:]},\n{LINES[2]}\n]"), "line 2, column"),
    ):
        assert status == 1 and not out and message in err and len(err.splitlines()) == 1
