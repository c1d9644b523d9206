"""Checks a quantized model against FP32 on the weights that another library has dequantized."""

import copy

import torch

import specialized_decode as sd
from specialized_decode import jit
from specialized_decode.planner.candidates import candidates
from specialized_decode.tactics import Stock

from ..models import forward, random_tokens
from ..tensors import error


def reasons_of(model):
    return {each["name"]: each["reason"] for each in sd.report(model).to_dict()["modules"] if each["reason"]}


def take_our_tactics(monkeypatch):
    """Quantized projections take one of our tactics. On a small model the planner might time stock first."""

    def tactics(planning, model, tokens):
        shapes, gpu = {site.projection.shape for site in model.linears()}, jit.gpu_of(model.embedding.device)
        ours = {
            shape: [each for each in candidates(shape, tokens, gpu) if each != Stock()] for shape in shapes
        }
        return {shape: found[0] if shape.quantized and found else Stock() for shape, found in ours.items()}

    if torch.cuda.is_available():
        monkeypatch.setattr("specialized_decode.planner.step_planning.StepPlanning.tactics", tactics)


def assert_close(exact, like, tokens, logits):
    """`logits` follow the last of `tokens`. In 16 bits they may be as far from FP32 as transformers' are."""
    exact = copy.deepcopy(exact).to(like.device)
    expected, stock = forward(exact, tokens), forward(exact.to(like.dtype), tokens)
    assert error(logits, expected[-len(logits) :]) <= max(1e-4, 1.5 * max(map(error, stock, expected)))


def assert_generates(model, exact, prompt=None, count=8, **options):
    ids = torch.tensor([prompt or random_tokens(21)], device=model.device)
    output = model.generate(
        ids,
        max_new_tokens=count,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    assert_close(exact, model, output.sequences[0, :-1].tolist(), torch.cat(output.logits))
    return sd.report(model).to_dict()["calls"][-1]["path"]


def assert_on_our_step(model, exact, launches, prompt=None):
    """The step reads every module, and on a GPU our kernels multiply."""
    path, on_gpu = assert_generates(model, exact, prompt), model.device.type == "cuda"
    assert not reasons_of(model) and path == ("planned" if on_gpu else "references")
    assert any(launches[kernel] for kernel in ("skinny", "split_k", "mixed")) == on_gpu
    assert bool(launches["experts_up"]) == (on_gpu and hasattr(model.model.layers[0].mlp, "experts"))
