import json
import shutil

import pytest
import torch

import specialized_decode as sd
from specialized_decode import limits
from specialized_decode.engine import scoring
from specialized_decode.tools import request_files

from .. import capped
from ..models import make_model

GOOD = {"query": "w3 w4", "items": [" w5"], "label_token_ids": [8]}


def assert_refused(status, out, err):
    assert status == 1 and not out and err.count("\n") == 1 and "the limit" in err


@pytest.mark.parametrize(
    "arguments",
    [
        "dump qwen3.5-4b --tokens 1000000000",
        "dump qwen3.5-4b --context 1000000000",
        "dump qwen3.5-4b --tokens 60000 --context 2000000",
        "bench qwen3.5-4b --context 1000000000",
        "bench --shape 999999999999x8",
        "plan qwen3.5-4b --host vllm --tp 1000000000",
        "generate qwen3.5-4b --random-weights --max-new-tokens 1000000000",
        "generate qwen3.5-4b --random-weights",
        "roofline qwen3.5-4b --batch 1000000000000",
        "score qwen3.5-4b -",
    ],
)
def test_an_oversized_number_or_an_endless_input_gets_one_line(arguments):
    with open("/dev/zero") as endless:
        finished = capped.command(*arguments.split(), stdin=endless)
    assert_refused(finished.returncode, finished.stdout, finished.stderr)


def test_oversized_requests_are_refused_and_the_others_scored(folder, tmp_path):
    oversized = [
        {"query": "w3 " * 6_000_000},
        {"query": [1] * 3_000_000},
        {"items": ["w3 " * 400_000]},
        {"items": [[1] * 400_000]},
        {"items": ["w3" * 2_000_000]},
        {"items": [""] * 2_000_000},
        {"query": "w3 " * 100_000, "items": ["w1"] * 100_000},
        {"label_token_ids": [1] * 2_000_000},
        {"items": [[1]] * 10_000, "label_token_ids": [1] * 100_000},
        {"query": " " * (limits.REQUEST_JSON.most + 1)},
    ]
    lines = [json.dumps(GOOD | change) for change in ({}, *oversized, {})]
    (path := tmp_path / "request_files.jsonl").write_text("\n".join(lines))
    finished = capped.command("score", folder, path)
    path.unlink()
    errors = [line for line in finished.stderr.splitlines() if line.startswith("error")]
    assert [line.split(": ")[1] for line in errors if "the limit is" in line] == [
        f"line {n}" for n in range(2, len(lines))
    ]
    assert [json.loads(line)["index"] for line in finished.stdout.splitlines()] == [0, len(lines) - 1]
    assert finished.returncode == 1


def test_a_text_is_measured_before_it_is_tokenized():
    with pytest.raises(sd.InputError, match=r"query is too large .* 8 MiB"):
        request_files.request_of(GOOD | {"query": "é" * 5_000_000}, pytest.fail, 499, 499)


def test_a_file_of_too_many_lines_is_refused(command, folder, tmp_path):
    (path := tmp_path / "request_files.jsonl").write_text("1\n" * (limits.REQUESTS.most + 1))
    assert_refused(*command("score", folder, path))


@pytest.mark.parametrize("name", ["tokenizer.json", "generation_config.json"])
def test_an_oversized_file_of_a_checkpoint_is_not_parsed(command, folder, tmp_path, name):
    copy = shutil.copytree(folder, tmp_path / "model")
    with (copy / name).open("wb") as sparse:
        sparse.truncate(limits.CHECKPOINT_FILE.most + 1)
    assert_refused(*command("generate", copy))


def test_a_request_that_the_cpu_cannot_hold_spares_the_others(command, folder, tmp_path, monkeypatch):
    def short_of_memory(engine, slots, requests, advance):
        if any(request.apply_softmax for request in requests):
            torch.empty(2**60, dtype=torch.uint8)
        return real(engine, slots, requests, advance)

    real = scoring.label_probabilities
    monkeypatch.setattr(scoring, "label_probabilities", short_of_memory)
    (path := tmp_path / "request_files.json").write_text(json.dumps([GOOD | {"apply_softmax": True}, GOOD]))
    status, out, err = command("score", folder, path)
    assert status == 1 and "request 0: there is no memory" in err and json.loads(out)["index"] == 1


def test_generate_stays_within_a_table_of_positions(command, tmp_path):
    make_model("gpt2", n_positions=8).config.save_pretrained(tmp_path)
    arguments = ["generate", tmp_path, "--random-weights", "--json", "--prompt"]
    status, out, err = command(*arguments, "abcde")
    assert status == 0 and len(json.loads(out)["tokens"]) == 4 and "room for 4 new tokens" in err
    status, _, err = command(*arguments, "abcdefghi")
    assert status == 1 and "the prompt has 9 tokens, and the model has 8 positions" in err
