"""TRL's GRPOTrainer on a trained model: our rollouts have the log-probabilities of its own forward."""

import argparse
import copy
import inspect
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
from accelerate.state import AcceleratorState

import specialized_decode as sd

pytestmark = pytest.mark.gpu
STEPS = 4


def pytest_generate_tests(metafunc):
    default = pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.hub)
    names = metafunc.config.getoption("checkpoint") or [default]
    metafunc.parametrize("checkpoint", names, ids=lambda name: Path(name).name)


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def in_fp32(model):
    """Without the trainer's autocast."""
    exact = copy.deepcopy(model).float()
    for name in ("forward", "generate"):
        vars(exact).pop(name, None)
    return exact


@pytest.mark.parametrize("way", ["default", "lora", "bf16"])
def test_rollouts_are_as_close_to_fp32_as_the_trainers_forward(checkpoint, way, tmp_path):
    import datasets
    import trl

    def checked(**options):
        output = generate(**options, output_logits=True, return_dict_in_generate=True)
        ids, width = output.sequences, options["input_ids"].shape[1]
        mask = F.pad(options["attention_mask"], (0, ids.shape[1] - width), value=1)
        inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0)}
        ended = (ids[:, width:] == trainer.processing_class.eos_token_id).cumsum(1) > 0

        def chosen(logits):
            return logits.float().log_softmax(2).gather(2, ids[:, width:, None])[..., 0][~ended]

        theirs, exact, initial = (
            chosen(each(ids, **inputs).logits[:, width - 1 : -1])
            for each in (trainer.model, in_fp32(model), first)
        )
        found = chosen(torch.stack(output.logits, 1)), theirs, initial
        distances.append([float((each - exact).square().mean().sqrt()) for each in found])
        return ids

    lines = [line for line in inspect.getsource(argparse).splitlines() if line.startswith("    def ")]
    arguments = trl.GRPOConfig(
        tmp_path,
        max_steps=STEPS,
        learning_rate=1e-2 if way == "lora" else 5e-4,
        per_device_train_batch_size=16,
        max_completion_length=32,
        model_init_kwargs={"dtype": "bfloat16"} if way == "bf16" else None,
        save_strategy="no",
    )
    trainer = trl.GRPOTrainer(
        checkpoint,
        lambda completions, **_: [float(len(each)) for each in completions],
        arguments,
        datasets.Dataset.from_dict({"prompt": lines}),
        peft_config=peft.LoraConfig(r=16, target_modules="all-linear") if way == "lora" else None,
    )
    model = trainer.model.get_base_model() if way == "lora" else trainer.model
    first, distances = in_fp32(model), []
    generate, vars(model)["generate"] = sd.accelerate(model).generate, checked
    trainer.train()
    vars(model)["generate"] = generate
    print(way, distances)
    report = sd.report(model).to_dict()
    assert [call["path"] for call in report["calls"]] == ["planned"] * STEPS
    assert not [each for each in report["modules"] if each["reason"]]
    assert model.dtype == (torch.bfloat16 if way == "bf16" else torch.float32)
    assert all(ours <= 1.5 * theirs for ours, theirs, _ in distances)
    assert distances[-1][2] > 1.5 * distances[-1][1]  # so the first weights would not have passed
