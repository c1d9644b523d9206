"""`--draft`, in generate, bench, dump and roofline."""

import contextlib
import itertools
import json
import shutil
from types import SimpleNamespace

import pytest
import torch

import specialized_decode as sd
from specialized_decode.cli import streaming
from specialized_decode.dump.records import Dump, Node
from specialized_decode.engine import dumping
from specialized_decode.engine.decode import DecodeStep
from specialized_decode.engine.rounds import Round
from specialized_decode.ops import stages
from specialized_decode.planner.timing import MAX_REPLAYS, Timing
from specialized_decode.scheduler import pipeline
from specialized_decode.tools import inspecting, loading, round_benchmark
from specialized_decode.tools.tracing import RUNS

from ..drafters import Block, Head, few_words
from ..models import make_model
from ..speculative.test_rounds import queued  # noqa: F401 (a fixture)

HAS_GPU = torch.cuda.is_available()


@pytest.fixture(scope="module")
def files(tmp_path_factory, folder):
    """A checkpoint with an MTP head, and DFlash drafters for it."""
    root, model = tmp_path_factory.mktemp("drafts"), few_words(make_model())
    shutil.copytree(folder, own := root / "model", ignore=shutil.ignore_patterns("model.*", "*config.json"))
    shutil.copy(folder / "tokenizer_config.json", own)
    model.to(torch.bfloat16 if HAS_GPU else torch.float32).save_pretrained(own)
    Head().attach(model, own)
    return {
        "MODEL": own,
        "CONFIG": own / "config.json",
        "LLAMA": folder,
        "DFLASH": Block(model, block_size=8).save(root / "dflash"),
        "DFLASH2": Block(model, second=True).save(root / "dflash2") / "config.json",
    }


@pytest.fixture
def run(command, files):
    return lambda line, *more: command(*(files.get(word, word) for word in line.split()), *more)


def generated(run, line):
    status, out, err = run(f"generate {line} --prompt w3 --max-new-tokens 40 --json")
    assert status == 0, err
    return (result := json.loads(out)), result["report"]["calls"][-1]


@pytest.mark.parametrize("draft", ["", "--draft DFLASH"])
def test_generate_queues_its_rounds_and_gives_the_plain_text(run, draft, queued, monkeypatch):  # noqa: F811
    monkeypatch.setitem(pipeline.DEPTH, "cpu", pipeline.DEPTH["cuda"])
    plain, _ = generated(run, "MODEL --draft none")
    assert plain["tokens_per_round"] is None and not queued
    result, call = generated(run, f"MODEL {draft} --draft-tokens 2")
    assert HAS_GPU or result["tokens"] == plain["tokens"]
    assert 2 * call["rounds"] - 3 <= call["drafted"] <= 2 * call["rounds"]
    assert result["tokens_per_round"] == pytest.approx(39 / call["rounds"]) and call["accepted"]
    assert sum(queued) > 0.7 * len(queued) > 5
    queued.clear()
    _, out, err = run(f"generate MODEL {draft} --draft-tokens 2 --prompt w3 --max-new-tokens 40")
    (timing,) = (line for line in err.splitlines() if line.startswith("40 new tokens"))
    assert out == result["text"] + "\n" and sum(queued) > 0.7 * len(queued) > 5
    assert timing.endswith(f"tokens/s, {result['tokens_per_round']:.2f} tokens a round")


@pytest.mark.parametrize(
    ("line", "drafter"),
    [
        ("MODEL", "MTP head"),
        ("MODEL --random-weights", None),
        ("CONFIG --random-weights --draft mtp", "MTP head"),
        ("CONFIG --random-weights --draft DFLASH2", "DFlash2 drafter"),
        ("LLAMA", None),
    ],
)
def test_generate_takes_the_drafter_that_is_asked_for(run, line, drafter):
    summary = generated(run, line)[0]["report"]["summary"]
    assert summary.endswith(f"the {drafter} drafts") if drafter else "draft" not in summary


@pytest.mark.parametrize(("flag", "name"), [("", "dflash"), ("--random-weights", "a random DFlash drafter")])
def test_a_drafter_that_does_not_fit_is_named(run, flag, name):
    status, _, err = run(f"generate LLAMA {flag} --draft DFLASH")
    assert status == 1 and f"{name}: it is for another model" in err.splitlines()[-1]


def test_the_rate_does_not_count_the_first_rounds_tokens_as_free(monkeypatch):
    """Rounds of four tokens take a second each, and the first 50 more for its capture."""
    clock = iter([0, 2, *[53] * 4, *[54] * 4, *[55] * 4])
    monkeypatch.setattr(streaming, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    arrivals = streaming.Arrivals(None)
    for tokens in ([[1, 2]], *[[3]] * 13):
        arrivals.streamer.put(torch.tensor(tokens))
    assert arrivals.first_token_seconds == 2 and arrivals.tokens_per_second(13, 9) == 4
    assert arrivals.tokens_per_second(5, 3) is None


def test_roofline_gives_what_the_function_does(run, files):
    expected = sd.roofline(files["CONFIG"], draft=files["DFLASH"], draft_tokens=5)
    assert run("roofline CONFIG --draft DFLASH --draft-tokens 5") == (0, f"{expected}\n", "")
    assert "round of 5 drafts by the DFlash drafter" in str(expected) and "Round: " in str(expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate LLAMA --draft mtp", "llama has no MTP head"),
        ("generate LLAMA --draft-tokens 2", "llama has no MTP head"),
        ("generate MODEL --draft none --draft-tokens 2", "--draft-tokens needs a drafter"),
        ("generate MODEL --draft-tokens 16", "--draft-tokens"),
        ("generate MODEL --draft=", "--draft takes auto, mtp, none"),
        ("generate MODEL --draft ./nowhere", "cannot draft with ./nowhere: there is no file or folder"),
        ("generate MODEL --draft DFLASH --draft-tokens 8", "at most 7 tokens a round, not 8"),
        ("generate MODEL --draft DFLASH2", "name a drafter's folder"),
        ("dump CONFIG --draft mtp --compare", "--compare cannot check a round"),
        ("dump CONFIG --draft mtp --verify 4", "which --verify does not apply to"),
        ("dump CONFIG --draft LLAMA", "it is no DFlash drafter"),
        ("dump CONFIG --draft-tokens 3", "--draft-tokens needs a drafter"),
        ("bench CONFIG --draft mtp --layer 0", "which --layer does not apply to"),
        ("bench --shape 8x8 --draft mtp", "which --shape does not apply to"),
        ("bench CONFIG --draft mtp --plot plot.png", "which --plot does not apply to"),
        ("bench CONFIG --draft mtp --draft-tokens 9 --tokens 5", "the 16 rows of a round must be from 1 to"),
        ("bench qwen3-8b --draft auto", "qwen3 has no MTP head"),
        ("roofline CONFIG --draft mtp --prefill 9", "which --prefill does not apply to"),
        ("roofline CONFIG --draft ./\x1b[2J", r"cannot draft with ./\x1b[2J"),
    ],
)
def test_a_mistake_gets_one_line(run, line, message):
    status, out, err = run(line)
    (said,) = (each for each in err.splitlines() if each.strip() and "Loading weights" not in each)
    assert status and not out and said.startswith("error: ") and message in said


@pytest.fixture
def replayed(monkeypatch):
    """Takes bench and dump through their steps on the CPU, and gives the steps that they have timed."""
    steps, build, cpu = [], loading.random_model, torch.device("cpu")

    def replay(run, times):
        steps.append(step := run.__self__)
        for _ in range(times):
            run()
        return Timing(100 + 10 * len(step.drafts) ** 2 if isinstance(step, Round) else 100, 0.5)

    @contextlib.contextmanager
    def working(*_):
        yield SimpleNamespace(graph_runner=None, time_replays=lambda run: replay(run, MAX_REPLAYS))

    @contextlib.contextmanager
    def reading(title, sink, **_):
        """Each stage has nodes. The CPU has no CUDA graph to read, so the step is launched once more."""
        notes, made, start = stages.Notes(), [], DecodeStep.__init__
        notes.mark = itertools.count().__next__
        with monkeypatch.context() as patch:
            patch.setattr(
                DecodeStep, "__init__", lambda own, *a, **k: start(own, *a, **k) or made.append(own)
            )
            yield
            patch.setattr(stages.current, "notes", notes)
            made[-1]._load_padding()
            made[-1]._launch()
        nodes = (Node("kernel", "k", stage=index) for index in range(len(notes.stages)))
        sink(Dump(title, {"gpu": "None"}, tuple(nodes), (), tuple(notes.stages), {}))

    environment = SimpleNamespace(gpu="None")
    planner = SimpleNamespace(
        working=working, advance=lambda: None, store=SimpleNamespace(environment=environment)
    )
    monkeypatch.setattr(loading, "default_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(loading, "random_model", lambda config, _, **options: build(config, cpu, **options))
    monkeypatch.setattr(round_benchmark, "Planner", lambda _: planner)
    monkeypatch.setattr(dumping, "reading", reading)
    monkeypatch.setattr(inspecting, "environment_of", lambda _: environment)
    monkeypatch.setattr(inspecting, "roof_gb_per_s", lambda _: 1000)
    monkeypatch.setattr(inspecting, "with_times", lambda dump, run: replay(run, RUNS) and dump)
    for module in (round_benchmark, inspecting):
        monkeypatch.setattr(module, "asdict", vars)
    return steps


def test_bench_times_live_rounds_against_a_step_without_a_drafter(run, replayed):
    status, out, _ = run("bench CONFIG --draft DFLASH --context 9 --json")
    rows, (plain, *rounds) = json.loads(out)["rows"], replayed
    assert status == 0 and [row["draft_tokens"] for row in rows] == [1, 2, 3, 5, 7]
    assert [rows[2][key] for key in ("plain_steps", "break_even_tokens", "best_speedup")] == [1.9, 1.9, 2.105]
    assert plain._drafter is None and all(each._sequences[1, 0] >= 0 for each in rounds)
    _, out, _ = run("bench CONFIG --draft mtp --draft-tokens 2 --tokens 1,3 --context 9")
    assert [line.split()[:2] for line in out.splitlines() if "1.40 tokens a round" in line] == [
        ["1", "2"],
        ["3", "2"],
    ]


def test_a_round_that_costs_more_than_its_tokens_never_breaks_even():
    assert round_benchmark.row_of(1, 1, Timing(210, 1), Timing(100, 1))["break_even_tokens"] is None


@pytest.mark.parametrize(("draft", "depth", "passes"), [("mtp", 3, 3), ("DFLASH2", 15, 2)])
def test_a_dump_tells_the_drafters_stages_from_the_models(run, replayed, tmp_path, draft, depth, passes):
    status, _, err = run(f"dump CONFIG --draft {draft} --tokens 2 --context 9 -o", tmp_path)
    assert status == 0, err
    dump = json.loads((tmp_path / f"round-2x{depth}.json").read_text())
    names = [stage["operation"] for stage in dump["stages"]]
    assert (names.count("draft attention"), names.count("attention"), names[-1]) == (passes, 1, "accept")
    assert dump["version"] == 1 and (replayed[0]._sequences[1] >= 0).all()


def test_a_verify_step_of_16_is_compared_and_then_timed_within_its_pages(run, replayed, tmp_path):
    status, out, _ = run("dump CONFIG --verify 16 --compare --context 33 --json -o", tmp_path)
    assert status == 0 and json.loads(out)["compare"]["passed"] == 24
    (step,) = replayed
    assert 64 < step._inputs[2].max() <= 64 * len(step._cache._pages[0])


@pytest.mark.gpu
@pytest.mark.parametrize(("line", "depth"), [("MODEL --draft mtp", 3), ("CONFIG --draft DFLASH2", 15)])
def test_dump_times_every_node_of_a_round(run, tmp_path, line, depth):
    status, out, err = run(f"dump {line} --context 70 -o", tmp_path)
    assert status == 0 and "draft attention" in out and "accept" in out, err
    dump = json.loads((tmp_path / f"round-1x{depth}.json").read_text())
    assert all(0 <= node["start_us"] < node["end_us"] for node in dump["nodes"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("line", "cases"),
    [("mtp", [(1, depth) for depth in (1, 2, 3, 5, 7)]), ("DFLASH --draft-tokens 3 --tokens 2", [(2, 3)])],
)
def test_bench_times_rounds(run, line, cases):
    status, out, err = run(f"bench CONFIG --context 70 --json --draft {line}")
    assert status == 0, err
    rows = json.loads(out)["rows"]
    assert [(row["tokens"], row["draft_tokens"]) for row in rows] == cases
    assert all(row["us"] > row["plain_us"] > 0 for row in rows)


@pytest.mark.gpu
def test_bench_and_dump_verify_16_tokens(run, tmp_path):
    for layer in (0, 1):
        rows = json.loads(run(f"bench CONFIG --layer {layer} --verify 16 --tokens 1 --json")[1])["rows"]
        assert rows and all(row["tokens"] == 16 and 0 < row["error"] < 0.02 for row in rows)
    status, out, _ = run("dump CONFIG --verify 16 --compare --context 33 --json -o", tmp_path)
    assert status == 0 and json.loads(out)["compare"]["passed"] == 24
