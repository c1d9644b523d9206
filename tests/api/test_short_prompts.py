"""Short prompts run on the tactics of a named or a shipped plan, in the emulator and on a GPU."""

import contextlib
import dataclasses

import pytest
import torch

import specialized_decode as sd
from specialized_decode import jit
from specialized_decode.engine.prefill import Prefiller
from specialized_decode.kernels import projection as kernels
from specialized_decode.models.binding import bind
from specialized_decode.plan import Choice
from specialized_decode.planner import making, shipped, step_planning
from specialized_decode.planner import prompts as prompt_plans
from specialized_decode.planner.candidates import candidates
from specialized_decode.tactics import Skinny, Stock

from .. import graphs
from ..models import GPU, assert_as_transformers, make_model, random_tokens
from ..planner.plans import ENVIRONMENT
from ..tensors import same_bits
from .calls import Pair, batch_of


@pytest.fixture
def folder(device, tmp_path, monkeypatch, empty_cache):
    """Of this GPU's shipped plans."""
    if device.type == "cpu":
        environment = dataclasses.replace(ENVIRONMENT, sms=jit.gpu_of(device).sms)
        for module in (step_planning, prompt_plans):
            monkeypatch.setattr(module, "environment_of", lambda device: environment)
        monkeypatch.setattr(jit, "compile_all", lambda kernels, arch: None)
        monkeypatch.setattr(jit, "load", lambda kernel, device: None)
        monkeypatch.setattr(graphs, "KERNELS", [*graphs.KERNELS, (kernels, "project")])
    monkeypatch.setattr(shipped, "FOLDER", tmp_path)
    (made := shipped.folder_for(jit.gpu_of(device))).mkdir()
    return made


@pytest.fixture
def model(device, monkeypatch):
    monkeypatch.setattr(making, "search", lambda *_, **__: pytest.fail("a prompt has measured tactics"))
    return make_model("qwen3", device, torch.bfloat16, num_hidden_layers=1)


@pytest.fixture
def fused(monkeypatch):
    """The tokens of each launch of a projection's kernel."""
    counts, project = [], kernels.project
    monkeypatch.setattr(kernels, "project", lambda x, *a, **k: counts.append(len(x)) or project(x, *a, **k))
    return counts


def plan_for(model, counts, tactic=None):
    gpu, shapes = jit.gpu_of(model.device), {site.projection.shape for site in bind(model).linears()}
    choices = [
        Choice(shape, count, tactic or next(t for t in candidates(shape, count, gpu) if t != Stock()), ())
        for shape in shapes
        for count in counts
    ]
    return sd.Plan(step_planning.environment_of(model.device), choices)


def decoder_of(model, **options):
    decoder = sd.Decoder(model, max_sequences=2, max_tokens=512, **options)
    runner = decoder._runner
    runner.tactics.counts = sorted(
        runner.tactics.planning.counts(runner.model)
    )  # on a CPU it has asked for none
    return decoder


def prefill(decoder, *prompts):
    slots = [decoder.open() for _ in prompts]
    logits = decoder.prefill(slots, prompts)
    for slot in slots:
        decoder.close(slot)
    return logits


@pytest.mark.parametrize("source", ["shipped", "named"])
def test_a_short_prompt_takes_the_plans_tactics_with_the_same_bits_each_time(
    source, folder, model, fused, graph_counts, monkeypatch
):
    plan = plan_for(model, [16, 32])
    if source == "shipped":
        plan.save(folder / "a.json")
    decoder = decoder_of(model, plan=None if source == "shipped" else plan)
    compiled, compile_all = set(), jit.compile_all
    monkeypatch.setattr(jit, "compile_all", lambda own, arch: compiled.update(own) or compile_all(own, arch))
    prefill(decoder, random_tokens(33))
    assert {dict(kernel.constants)["kTokens"] for kernel in compiled} == {16, 32}
    assert {*fused} == ({16, 32} if source == "shipped" else set())  # their checks
    monkeypatch.setattr(prompt_plans, "passes_check", lambda *_: pytest.fail("a later prompt has waited"))
    for lengths, count in (([5], 16), ([17], 32), ([9, 7], 16)):
        fused.clear()
        prompts, captures = [*map(random_tokens, lengths)], graph_counts["captures"]
        eager = prefill(decoder, *prompts)
        assert fused[-4:] == [count] * 4 and graph_counts["captures"] == captures
        assert same_bits(prefill(decoder, *prompts), eager) and graph_counts["captures"] == captures + 1
        others = [random_tokens(length) for length in reversed(lengths)]
        with monkeypatch.context() as patch:
            patch.setattr(Prefiller, "_launch", lambda *_: pytest.fail("it was not replayed"))
            replayed = prefill(decoder, *others)
        for tokens, logits in zip(prompts + others, [*eager, *replayed], strict=True):
            assert_as_transformers(model, tokens, logits)


@pytest.mark.filterwarnings("ignore:the plan was measured elsewhere")
@pytest.mark.parametrize("case", ["no plan", "other counts", "wrong", "elsewhere", "no compiler"])
def test_without_usable_tactics_a_prompt_keeps_the_stock_gemms(case, folder, model, fused, monkeypatch):
    def fail(*_):
        raise sd.KernelError("no such kernel")

    named = None
    if case == "elsewhere":
        plan = plan_for(model, [16])
        named = sd.Plan(dataclasses.replace(plan._environment, torch="2.0"), plan._choices.values())
    elif case != "no plan":
        tactic = Skinny(7, 2, 3) if case == "wrong" else None
        plan_for(model, [8 if case == "other counts" else 16], tactic).save(folder / "a.json")
    if case == "no compiler":
        monkeypatch.setattr(prompt_plans, "prepare", fail)
    decoder, tokens = decoder_of(model, plan=named), random_tokens(5)
    with pytest.warns(match="no such kernel") if case == "no compiler" else contextlib.nullcontext():
        prefill(decoder, tokens)  # which checks the tactics
    fused.clear()
    assert_as_transformers(model, tokens, prefill(decoder, tokens))
    assert not fused


def test_scoring_and_prompts_share_no_graph_of_different_tactics(folder, model, monkeypatch):
    monkeypatch.setattr(step_planning.StepPlanning, "tactics", lambda *_: {})
    plan_for(model, [16]).save(folder / "a.json")
    decoder, tokens = decoder_of(model), random_tokens(12)
    before = prefill(decoder, tokens)
    decoder.prefill([slot := decoder.open()], [random_tokens(33)])
    decoder.score([slot], [[tokens]], [1, 2])
    assert same_bits(prefill(decoder, tokens), before) and len(decoder._runner.prefiller._captured) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "drafter"), [("hybrid", None), ("hybrid", "mtp"), ("llama", None)])
def test_generate_repeats_a_seeds_text_after_a_planned_prompt(kind, drafter, tmp_path, fused):
    pair, draft = Pair(GPU, kind), None
    if drafter:
        from ..drafters import draft_option  # it needs dflash

        draft = draft_option(sd.restore(pair.ours), drafter, tmp_path, kind)
    sd.accelerate(pair.ours, plan_for(pair.ours, [1, 16, 32, 64]), draft=draft)
    for length, count in ((3, 16), (30, 32), (64, 64)):
        inputs, texts = batch_of(length, device=pair.device) | {"max_new_tokens": 4, "use_mtp": False}, []
        fused.clear()
        for _ in range(3):
            torch.manual_seed(1)
            texts.append(pair.ours.generate(**inputs, do_sample=True).tolist())
        assert count in fused and texts[0] == texts[1] == texts[2]
        pair.check(**inputs)
