"""Whole models on real text, against transformers."""

import argparse
import copy
import inspect
import itertools
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import specialized_decode as sd
from specialized_decode.tools.loading import load_config, random_model

from ..cut_smollm2 import save_cut
from ..models import SMOLLM2, forward, separately
from ..tensors import error

STEPS = 256
FOUR_LAYERS = "four layers of qwen3.5-4b"
THE_CUT = "the cut of SmolLM2"


def pytest_generate_tests(metafunc):
    if "subject" in metafunc.fixturenames:
        names = metafunc.config.getoption("--checkpoint") or [pytest.param(THE_CUT, marks=pytest.mark.hub)]
        metafunc.parametrize(
            "subject", [*names, FOUR_LAYERS], indirect=True, scope="module", ids=lambda name: Path(name).name
        )
    if "checkpoint" in metafunc.fixturenames:
        names = metafunc.config.getoption("--checkpoint") or [pytest.param(SMOLLM2, marks=pytest.mark.hub)]
        metafunc.parametrize("checkpoint", names, ids=lambda name: Path(name).name)


def text_for(folder):
    """Python and English in turn."""
    code, prose = inspect.getsource(argparse), "".join(topics.values())
    text = "".join(code[i : i + 4000] + prose[i : i + 4000] for i in range(0, 80000, 4000))
    vocabulary = load_config(str(folder)).get_text_config().vocab_size
    return [token for token in AutoTokenizer.from_pretrained(folder)(text)["input_ids"] if token < vocabulary]


@pytest.fixture(scope="module")
def subject(request, tmp_path_factory):
    """A BF16 model on the GPU, and text for it."""
    if request.param == FOUR_LAYERS:
        config = load_config("qwen3.5-4b")
        config.num_hidden_layers, config.layer_types = 4, config.layer_types[:4]
        return random_model(config, torch.device("cuda", 0)), torch.randint(
            config.vocab_size, (20000,)
        ).tolist()
    folder = request.param
    if folder == THE_CUT:
        save_cut(folder := tmp_path_factory.mktemp("cut"))
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda(), text_for(folder)


def assert_planned(report, rows, steps):
    """The steps ran in a graph of that many rows, and some of its projections are ours."""
    modules = report.to_dict()["modules"]
    assert all(module["launches"].get(rows, 0) >= steps for module in modules)
    assert any(module["tactics"][rows] != "Stock" for module in modules)


def check_teacher_forced(model, text, batch, **options):
    sequences = [text[400 * i : 400 * i + 70 + 2 * i + STEPS] for i in range(batch)]
    decoder = sd.Decoder(model, **options)
    slots = [decoder.open() for _ in sequences]
    logits = [decoder.prefill(slots, [tokens[:-STEPS] for tokens in sequences])]
    logits += [decoder.step(slots, [tokens[step - STEPS] for tokens in sequences]) for step in range(STEPS)]

    wide, ours, theirs = copy.deepcopy(model).float(), [], []
    for row, tokens in enumerate(sequences):
        exact = forward(wide, tokens)[-STEPS - 1 :]
        ours.append(error(torch.stack([step[row] for step in logits]), exact))
        theirs.append(error(forward(model, tokens)[-STEPS - 1 :], exact))
    print(f"error {sum(ours) / batch:.5f}, transformers in BF16 {sum(theirs) / batch:.5f}")
    assert all(mine <= 1.5 * stock for mine, stock in zip(ours, theirs, strict=True))
    return sd.report(decoder)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "rows"), [(1, 1), (3, 4), (8, 8), (33, 64)])
def test_teacher_forced_logits_are_as_exact_as_transformers_in_bf16(subject, batch, rows):
    assert_planned(check_teacher_forced(*subject, batch), rows, STEPS)


def check_verify_steps(model, text, width, steps, **options):
    """Each draft leaves the text after some tokens, and only those are accepted.

    Gives the report and the steps taken.
    """
    tokens, decoder, logits, kept = (
        text[: 70 + steps + width],
        sd.Decoder(model, **options),
        [],
        itertools.cycle(range(1, width + 1)),
    )
    decoder.prefill([slot := decoder.open()], [tokens[:70]])
    while (at := 70 + sum(map(len, logits))) < 70 + steps:
        count = next(kept)
        logits.append(
            decoder.verify([slot], [tokens[at : at + count] + text[1000 : 1000 + width - count]])[0, :count]
        )
        decoder.accept([slot], [count])
    exact, stock = (forward(each, tokens[:at])[70:] for each in (copy.deepcopy(model).float(), model))
    print(f"error {error(torch.cat(logits), exact):.5f}, transformers {error(stock, exact):.5f}")
    assert error(torch.cat(logits), exact) <= max(1e-4, 1.5 * error(stock, exact))
    return sd.report(decoder), len(logits)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [4, 8])
def test_verified_logits_are_as_exact_as_transformers_in_bf16(subject, width):
    report, steps = check_verify_steps(*subject, width, STEPS)
    assert_planned(report, width, steps)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 8])
def test_logits_from_packed_weights_are_as_exact_as_transformers_in_bf16(
    subject, batch, only_packed, launches
):
    report = check_teacher_forced(*subject, batch, pack_weights=True)
    assert_planned(report, batch, STEPS)
    assert launches["packed"] and all(
        module["tactics"][batch].startswith("Packed") for module in report.to_dict()["modules"]
    )


@pytest.mark.gpu
def test_verified_logits_from_packed_weights_are_as_exact_as_transformers_in_bf16(
    subject, only_packed, launches
):
    check_verify_steps(*subject, 8, STEPS, pack_weights=True)
    assert launches["packed"]


def test_verified_logits_on_the_cpu(checkpoint):
    check_verify_steps(
        AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32), text_for(checkpoint), 4, 10
    )


@pytest.mark.gpu
def test_generate_picks_what_transformers_would_but_for_near_ties(subject):
    model, text = subject
    ids = torch.tensor([text[:90]], device="cuda")
    output = (
        sd.accelerate(model, strict=True, draft=None)
        .generate(ids, max_new_tokens=300, do_sample=False, eos_token_id=None)[0]
        .tolist()
    )
    assert_planned(sd.report(model), 1, 299)
    exact = forward(copy.deepcopy(sd.restore(model)).float(), output)[89:-1]
    noise = (forward(model, output)[89:-1] - exact).abs().max()
    behind = exact.max(1).values - exact[range(300), output[90:]]
    assert behind.max() <= 2 * noise and (behind == 0).float().mean() > 0.8


def check_scores(model, text, queries):
    """Against a forward pass of each query + item: within 1.5 times the error of transformers in the same
    dtype.
    """
    labels, wide, found, rest = sorted(set(text[:200])), copy.deepcopy(model).float(), [], iter(text)
    for length in queries:
        query, *items = (list(itertools.islice(rest, count)) for count in (length, 1, 2, 7, 70, 33, 12, 3, 5))
        ours = (sd.score(model, query, items, labels).log(), sd.loglikelihood(model, query, items))
        found.append((ours, *(separately(each, query, items, labels) for each in (model, wide))))
    for kind in range(2):
        mine, stock, exact = (torch.cat([side[kind] for side in sides]) for sides in zip(*found, strict=True))
        print(f"error {error(mine, exact):.5f}, transformers {error(stock, exact):.5f}")
        assert error(mine, exact) <= max(
            1e-5, (1.5, 3)[kind] * error(stock, exact)
        )  # a few sums are a small sample
        assert (mine - exact).abs().max() <= max(1e-3, 3 * (stock - exact).abs().max())


@pytest.mark.gpu
@pytest.mark.alone
def test_fp16_steps_verify_steps_and_scores_are_as_exact_as_transformers_in_fp16(subject):
    model, text = copy.deepcopy(subject[0]).half(), subject[1]
    assert_planned(check_teacher_forced(model, text, 3), 4, STEPS)
    check_verify_steps(model, text, 4, 64)
    check_scores(model, text, [1, 65, 200])


@pytest.mark.gpu
def test_scores_are_as_exact_as_transformers_in_bf16(subject):
    model, text = subject
    check_scores(model, text, [1, 63, 64, 65, 200])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_scores_on_the_cpu(checkpoint, dtype):
    """With fewer queries, the CPU's instruction set decides whose worst BF16 sum is the larger."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
    check_scores(model, text_for(checkpoint), [1, 63, 64, 65])


@pytest.mark.hub
def test_the_whole_of_smollm2_agrees_on_the_cpu():
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32),
        AutoTokenizer.from_pretrained(SMOLLM2),
    )
    text = tokenizer(topics["assert"])["input_ids"]
    sequences, decoder = [text[:75], text[100:120]], sd.Decoder(model)
    slots = [decoder.open(), decoder.open()]
    logits = [decoder.prefill(slots, [tokens[:-12] for tokens in sequences])]
    logits += [decoder.step(slots, [tokens[step] for tokens in sequences]) for step in range(-12, 0)]
    for row, tokens in enumerate(sequences):
        assert error(torch.stack(logits)[:, row], forward(model, tokens)[-13:]) < 1e-4
