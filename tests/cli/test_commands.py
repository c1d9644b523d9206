import json
import subprocess
import sys

import pytest
import torch

import specialized_decode as sd
from specialized_decode.integrations.plugin import in_graph
from specialized_decode.integrations.plugin.starting import Survey, start

from ..models import make_model


@pytest.mark.parametrize(("flags", "prompt"), [([], [7, 3, 4]), (["--raw"], [3, 4])])
def test_generate_streams_the_text_and_then_says_what_ran(command, folder, flags, prompt):
    arguments = ["generate", folder, "--prompt", "w3 w4", "--max-new-tokens", 6, *flags]
    status, out, _ = command(*arguments, "--json")
    result = json.loads(out)
    assert status == 0 and result["prompt_tokens"] == len(prompt) and result["tokens_per_second"] > 0
    assert result["report"]["calls"][0]["path"] == ("planned" if torch.cuda.is_available() else "references")
    if not torch.cuda.is_available():
        assert (
            result["tokens"]
            == make_model("llama").generate(torch.tensor([prompt]), max_new_tokens=6)[0, -6:].tolist()
        )
    status, out, err = command(*arguments)
    assert status == 0 and out == " ".join(f"w{token}" for token in result["tokens"]) + "\n"
    assert "tokens/s" in err and ("CUDA graphs" if torch.cuda.is_available() else "references") in err


def test_random_weights_need_only_a_config_however_it_was_saved(command, folder, tmp_path):
    (config := tmp_path / "config.json").write_text(
        (folder / "config.json").read_text(), "utf-8-sig", newline="\r\n"
    )
    outputs = [
        command("generate", model, "--random-weights", "--max-new-tokens", 3) for model in (config, tmp_path)
    ]
    assert outputs[0][:2] == outputs[1][:2] and outputs[0][0] == 0 and len(outputs[0][1].split()) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "./nowhere"], "no file or folder"),
        (["generate", "qwen3.5-4b"], "add --random-weights"),
        (["generate", "EMPTY"], "has no config.json"),
        (["generate", __file__], "not whole JSON"),
        (["generate", "MODEL", "--max-new-tokens", "0"], "--max-new-tokens"),
        (["generate", "MODEL", "--raw", "--prompt", ""], "prompt is empty"),
        (["generate", "MODEL", "--plan", "none.json"], "cannot read the plan"),
        (["generate", "MODEL", "--fast"], "--fast"),
        (["generate"], "MODEL"),
        (["plan", "MODEL", "--tokens", "1;2"], "integers with commas"),
        (["plan", "MODEL", "--tokens", "1,128"], "from 1 to 64"),
        (["plan", "MODEL", "--tp", "2"], "--tp needs --host"),
        (["plan", "MODEL", "--host", "tgi"], "must be vllm or sglang"),
        (
            ["plan", "MODEL", "--host", "vllm", "--tp", "4"],
            "6 attention heads cannot be divided among 4 ranks",
        ),
        (["plan", "MODEL", "-o", "EMPTY"], "it is a folder"),
    ],
)
def test_a_mistake_gets_one_line(command, folder, tmp_path, arguments, message):
    status, out, err = command(*({"MODEL": folder, "EMPTY": tmp_path}.get(each, each) for each in arguments))
    lines = [line for line in err.splitlines() if line.strip() and "Loading weights" not in line]
    assert status and not out and len(lines) == 1 and lines[0].startswith("error: ") and message in lines[0]


@pytest.mark.gpu
def test_plan_saves_what_generate_takes(command, folder, tmp_path):
    status, out, _ = command(
        "plan", folder / "config.json", "--tokens", "1,2", "-o", path := tmp_path / "plan.json"
    )
    assert status == 0 and "the whole step" in out and sd.Plan.load(path).confirmed
    assert json.loads(command("plan", folder, "--tokens", "1,2", "--json")[1]) == sd.Plan.load(path).to_dict()
    assert "planned for [1, 2]" in command("generate", folder, "--prompt", "w1", "--plan", path)[2]


@pytest.mark.gpu
def test_plan_saves_what_the_plug_in_takes(command, folder, tmp_path, monkeypatch, launches):
    layer, x = (
        torch.nn.Linear(120, 200, device="cuda", dtype=torch.bfloat16),
        torch.ones(1, 120, device="cuda", dtype=torch.bfloat16),
    )

    def launches_of_a_start(cache):
        monkeypatch.setenv("SPECIALIZED_DECODE_CACHE", str(tmp_path / cache))
        monkeypatch.setattr(in_graph, "_routes", {})
        launches.clear()
        start(
            "vllm", lambda: None, lambda: Survey(x.device, [layer], lambda *_: True, [1, 100], lambda: None)
        )
        return launches.total()

    assert launches_of_a_start("one") > 0 == launches_of_a_start("one")
    status, out, _ = command(
        "plan", folder, "--host", "vllm", "--tp", "2", "--tokens", "1", "-o", path := tmp_path / "plan.json"
    )
    assert status == 0 and "200 x 120" in out and "160 x 120" in out
    monkeypatch.setenv("SPECIALIZED_DECODE_PLAN", str(path))
    assert launches_of_a_start("another") == 0
    tactic = sd.Plan.load(path)._choices[in_graph.shape_of(layer), 1].tactic
    with in_graph.Graphs("vllm", "").running(1):
        assert (in_graph.linear(layer, x, layer.bias) is None) == (str(tactic) == "Stock")


def test_importing_and_help_load_nothing_heavy():
    code = (
        "import sys, specialized_decode.cli; sys.exit(bool({'torch', 'transformers', 'triton', 'cuda'} & "
        "sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
    assert "generate" in subprocess.check_output(
        [sys.executable, "-m", "specialized_decode", "--help"], text=True
    )
    assert all(getattr(sd, name) for name in sd.__all__)
