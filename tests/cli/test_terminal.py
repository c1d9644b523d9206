"""The standard streams: what is shown stays text, failed writes get one line, and piped prompts are used."""

import io
import json
import os
import re
import shutil
import sys

import pytest

import specialized_decode as sd
from specialized_decode.cli import options, terminal

from .. import capped
from ..models import CONFIGS

CODES = "\x1b]0;title\x07\x1b[2J\x9b1m\r\u202e"
SPELLED = r"\x1b]0;title\x07\x1b[2J\x9b1m\r\u202e"


def is_text(output):
    return output.replace("\n", "").isprintable()


@pytest.mark.parametrize("name", ["roofline", "generate", "bench", "dump", "plan --host vllm"])
@pytest.mark.parametrize(
    "fields",
    [{"model_type": CODES + "\nok"}, CONFIGS["llama"] | {"hidden_size": CODES}],
    ids=["model_type", "a size"],
)
def test_a_configs_text_is_shown_as_text(command, tmp_path, name, fields):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    status, _, err = command(*name.split(), tmp_path)
    assert status == 1 and is_text(err) and err.count("\n") == 1 and r"\x1b]0;title" in err


@pytest.mark.parametrize(
    "arguments", [["roofline", f"./{CODES}"], ["score", "any", CODES], ["doctor", f"{CODES}\n"]]
)
def test_an_arguments_text_is_shown_as_text(command, arguments):
    status, _, err = command(*arguments)
    assert status and is_text(err) and err.count("\n") == 1 and "title" in err


def test_an_error_is_text_in_python_too():
    with pytest.raises(sd.InputError) as raised:
        sd.roofline({"model_type": CODES})
    assert SPELLED in str(raised.value)


def test_a_librarys_warning_is_shown_as_text(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(CONFIGS["llama"] | {"rope_parameters": {"rope_type": CODES}})
    )
    finished = capped.command("roofline", tmp_path)
    assert SPELLED in finished.stderr and is_text(finished.stderr)


def test_an_unexpected_error_is_shown_as_text(command, monkeypatch):
    def broken():
        raise RuntimeError(CODES)

    monkeypatch.setattr(sys.modules["specialized_decode.cli.doctor"], "examine", broken)
    status, _, err = command("doctor")
    assert status == 1 and "Traceback" in err and SPELLED in err and is_text(err)


def test_generated_text_is_shown_as_text_and_json_holds_it_exactly(command, folder, monkeypatch):
    monkeypatch.setattr("transformers.PreTrainedTokenizerBase.decode", lambda *_, **__: CODES)
    arguments = ["generate", folder, "--prompt", "w1", "--max-new-tokens", 1]
    assert command(*arguments)[1] == SPELLED + "\n"
    assert json.loads(command(*arguments, "--json")[1])["text"] == CODES


def test_a_chat_template_that_fails_gets_one_line(command, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "chat_template.jinja").write_text("{{ raise_exception('\x1b[2J') }}")
    status, _, err = command("generate", copy)
    assert status == 1 and err.splitlines()[-1].startswith(r"error: the chat template fails (\x1b[2J)")


def test_a_table_keeps_its_own_styles_on_a_terminal(monkeypatch):
    screen = io.TextIOWrapper(io.BytesIO(), "utf-8")
    monkeypatch.setattr(terminal.Output, "isatty", lambda _: True)
    monkeypatch.setattr(sys, "stdout", terminal.Output(screen))
    monkeypatch.setenv("TERM", "xterm")
    table = options.new_table("Name", figures=())
    table.add_row(CODES)
    options.show(table)
    shown = screen.buffer.getvalue().decode()
    assert SPELLED in shown and "\x1b[1m" in shown


def test_what_the_terminal_cannot_encode_is_spelled_out():
    terminal.Output(screen := io.TextIOWrapper(io.BytesIO(), "ascii", newline="")).write("é,1\r\n")
    assert screen.buffer.getvalue() == b"\\xe9,1\r\n"


@pytest.mark.parametrize(
    ("arguments", "failure"),
    [
        ("--version", "No space left"),
        ("--help", "No space left"),
        ("--help", "Broken pipe"),
        ("roofline MODEL", "No space left"),
        ("generate MODEL", "Broken pipe"),
        ("score MODEL FILE --json", "No space left"),
    ],
)
def test_output_that_cannot_be_written_gets_one_line(folder, tmp_path, arguments, failure):
    (file := tmp_path / "request.json").write_text('{"query": [1], "items": [[2]], "label_token_ids": [3]}')
    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full", "w") as full, open(writer, "w") as pipe:
        line = ({"MODEL": folder, "FILE": file}.get(each, each) for each in arguments.split())
        finished = capped.command(*line, stdout=pipe if failure == "Broken pipe" else full)
    (said,) = (
        each for each in finished.stderr.splitlines() if not re.match(r"warning: |W\d{4} ", each)
    )  # or torch's
    assert finished.returncode == 1 and said.startswith(f"error: cannot write to standard output: {failure}")


@pytest.mark.parametrize(
    ("piped", "flags", "same_as"),
    [
        (b"w3 w4\n", [], "w3 w4"),
        (b"\xef\xbb\xbfw3\r\nw4\r\n", [], "w3\r\nw4"),
        (b"", [], "Explain what a GPU is."),
        (b"w3 w4", ["--prompt", "w5"], "w5"),
    ],
)
def test_a_piped_prompt_is_used_unless_one_is_given(command, folder, monkeypatch, piped, flags, same_as):
    def result(*more):
        arguments = ["generate", folder / "config.json", "--random-weights", "--max-new-tokens", 3, "--json"]
        _, out, err = command(*arguments, *more)
        assert ("no prompt was given" in err) == (not more and not piped)
        found = json.loads(out)
        return found["prompt_tokens"], found["tokens"]

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
    assert result(*flags) == result("--prompt", same_as)


def test_a_piped_prompt_that_is_no_text_gets_one_line(command, folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xff\xfe")))
    assert command("generate", folder) == (1, "", "error: the prompt is not valid UTF-8\n")
