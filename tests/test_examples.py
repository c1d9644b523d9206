import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from accelerate.state import AcceleratorState

import specialized_decode as sd
from examples import continuous_batching, grpo
from examples.continuous_batching import Request, serve

from .models import forward, make_model, random_tokens


def test_continuous_batching_gives_each_request_its_own_greedy_tokens(place):
    model = make_model(**place)
    requests = [
        Request(random_tokens(length), count) for length, count in ((5, 20), (70, 3), (1, 1), (9, 8), (2, 6))
    ]
    ended = list(serve(sd.Decoder(model, max_sequences=3), requests, max_batch=3, stop=None))
    assert len(ended) == 5 and ended[0] is requests[2] and ended[-1] is requests[0]
    for request in requests:
        logits = forward(model, request.prompt + request.output)[len(request.prompt) - 1 : -1]
        behind = logits.max(1).values - logits[range(request.max_new_tokens), request.output]
        assert behind.max() <= (0.15 if logits.is_cuda else 1e-4)


@pytest.mark.hub
def test_continuous_batching_as_a_script(capsys):
    continuous_batching.main()
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 4 and "Paris" in lines[0]


@pytest.mark.hub
def test_grpo_trains_on_our_rollouts():
    try:
        model = grpo.main(steps="2").model
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    paths = [call["path"] for call in sd.report(model).to_dict()["calls"]]
    assert paths == ["planned" if model.device.type == "cuda" else "references"] * 2
    assert any(each.any() for name, each in model.named_parameters() if "lora_B" in name)


@pytest.mark.hub
@pytest.mark.parametrize("path", ["references", pytest.param("planned", marks=pytest.mark.gpu)])
def test_the_first_example_of_the_readme_runs_as_written(path):
    root = Path(__file__).parent.parent
    example = re.findall(r"```python\n(.*?)```", (root / "README.md").read_text(), re.DOTALL)[0]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if path == "references":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run(
        [sys.executable, "-c", example], cwd=root, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "The capital of France is Paris" in done.stdout
    assert f"generate: {path}, batch 1" in done.stdout
