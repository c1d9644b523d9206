"""`sd.harness_model`, against lm-evaluation-harness's own transformers model."""

import json

import pytest
import torch
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, AutoTokenizer

import specialized_decode as sd
from specialized_decode.engine.model_runner import ModelRunner

from ..models import SMOLLM2

lm_eval = pytest.importorskip("lm_eval")

DOCUMENTS = [
    {"question": "What is the capital of France?", "choices": ["Paris", "New York City", "a"], "label": 0},
    {"question": "What is two plus two?", "choices": ["seven", "four", "4"], "label": 1},
    {"question": "Which animal barks, wags its tail, and " + "runs and " * 20, "choices": ["A dog", "A cat"]},
]
TASKS = {
    "choosing": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"},
    "answering": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": [" is", "\n"], "max_gen_toks": 8, "do_sample": False, "num_beams": 1},
    },
}


def assert_same(found, expected):
    for mine, stock in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert mine == (pytest.approx(stock, rel=1e-4, abs=1e-3) if isinstance(stock, float) else stock)


@pytest.mark.hub
def test_a_local_task_has_the_results_of_the_harnesss_own_model(tmp_path, monkeypatch):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    (data := tmp_path / "data.json").write_text(json.dumps([{"label": 0} | each for each in DOCUMENTS]))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)}
    common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    common |= {"doc_to_text": "Q: {{question}}\nA:"}
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)

    def evaluate(adapter):
        tasks = [common | own | {"task": name} for name, own in TASKS.items()]
        manager = TaskManager(include_defaults=False)
        return lm_eval.simple_evaluate(adapter, tasks=tasks, task_manager=manager, bootstrap_iters=0)

    theirs = evaluate(HFLM(model, tokenizer=tokenizer, max_length=40))
    prefills, prefill = [], ModelRunner.prefill
    monkeypatch.setattr(ModelRunner, "prefill", lambda *arguments: prefills.append(1) or prefill(*arguments))
    monkeypatch.setattr(HFLM, "_model_call", lambda *_, **__: pytest.fail("it ran transformers' forward"))
    ours = evaluate(sd.harness_model(model, tokenizer, max_length=40))
    assert prefills
    for name in TASKS:
        assert_same([*ours["results"][name].values()], [*theirs["results"][name].values()])
        for mine, stock in zip(ours["samples"][name], theirs["samples"][name], strict=True):
            assert_same(mine["filtered_resps"], stock["filtered_resps"])
