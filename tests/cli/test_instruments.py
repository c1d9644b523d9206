"""bench, dump and doctor."""

import csv
import dataclasses
import io
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from specialized_decode.cli import plots
from specialized_decode.cli.bench import show_tables
from specialized_decode.plan import Trial
from specialized_decode.tactics import Shape, Skinny, SplitK, Stock
from specialized_decode.tools import benchmarking, preset_layers
from specialized_decode.tools.layer_benchmark import Result
from specialized_decode.tools.presets import PRESETS

from ..models import CONFIGS, WHOLE_PANELS

OPERATIONS = ["in projection", "GDN", "out projection", "gate and up", "down", "whole layer"]
STOCK_KEYS = ("stock_us", "stock_spread_us", "stock_error", "speedup")


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "my config.json").write_text(json.dumps(CONFIGS["hybrid"]))
    return path


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench"], "either MODEL"),
        (["bench", "qwen3.5-4b", "--shape", "8x8"], "either MODEL"),
        (["bench", "--shape", "4096"], "such as 4096x2560"),
        (["bench", "qwen3.5-4b", "--format", "int3"], "--format must be one of fp8, int4, nvfp4"),
        (["bench", "--shape", "8x8", "--format", "fp8"], "are for a MODEL"),
        (["plan", "qwen3.5-4b", "--host", "vllm", "--format", "fp8"], "either --host or --format"),
        (["bench", "--shape", "0x8"], "such as 4096x2560"),
        (
            ["bench", "qwen3.5-4b", "--layer", "32"],
            "from 0 to 31, or one of full_attention, linear_attention, lm_head",
        ),
        (["bench", "qwen3-8b", "--layer", "gdn"], "not 'gdn'"),
        (["bench", "qwen3.5-4b", "--tokens", "65"], "from 1 to 64"),
        (["bench", "qwen3.5-4b", "--context", "0"], "--context"),
        (["bench", "qwen3.5-4b", "--csv", "--json"], "either --csv or --json"),
        (["bench", "qwen3.5-4b", "--plot", "plot.txt"], ".png, .svg or .pdf"),
        (["bench", "qwen3.5-4b", "--plan", __file__], "not whole JSON"),
        (["dump", "qwen3.5-4b", "-o", __file__], "is not a folder"),
        (["bench", "qwen3.5-4b", "--layer", "9" * 5000], "--layer must be"),
        (["dump", "qwen3.5-4b", "-o", "x" * 300], "cannot write"),
        (["dump", "./nowhere"], "no file or folder"),
    ],
)
def test_a_mistake_gets_one_line(command, arguments, message):
    status, out, err = command(*arguments)
    assert status and not out and err.count("\n") == 1 and message in err


@pytest.mark.parametrize(
    ("layer", "kind"), [(None, "linear_attention"), ("3", "full_attention"), ("attention", "full_attention")]
)
def test_a_layer_is_built_alone(layer, kind):
    found, build = benchmarking.find_layer("qwen3.5-0.8b", layer)
    model = build(torch.device("cpu"))
    assert [each.mixer_operation for each in model.layers] == [
        "GDN" if kind == "linear_attention" else "attention"
    ]
    assert found == kind and model.spec.vocabulary < 100


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("layer", ["2", "3", "head"])
def test_a_presets_layer_is_what_transformers_would_build(tmp_path, monkeypatch, preset, layer):
    def outline(part):
        if dataclasses.is_dataclass(part):
            return {
                name: outline(value)
                for name, value in vars(part).items()
                if "module" not in name and name not in ("shape", "spec", "rope")
            } | {"spec": getattr(part, "spec", None)}
        if isinstance(part, tuple):
            return [*map(outline, part)]
        return (part.shape, part.dtype) if isinstance(part, torch.Tensor) else part

    monkeypatch.setattr("specialized_decode.ops.eligibility.check_device", lambda device: None)
    monkeypatch.setattr(
        preset_layers, "torch", SimpleNamespace(**vars(torch) | {"Generator": lambda meta: torch.Generator()})
    )
    (tmp_path / "config.json").write_text(json.dumps(PRESETS[preset]))
    (kind, build), (expected, with_transformers) = (
        benchmarking.find_layer(name, layer) for name in (preset, str(tmp_path))
    )
    assert kind == expected and outline(build(torch.device("meta"))) == outline(
        with_transformers(torch.device("meta"))
    )


def test_timing_a_preset_imports_no_model_of_transformers():
    script = (
        "import sys, torch; from specialized_decode.tools.benchmarking import find_layer;"
        "find_layer('qwen3.5-0.8b', None)[1](torch.device('cpu')); print(*sys.modules)"
    )
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "specialized_decode.tools.layer_benchmark" in modules and not {
        "transformers.modeling_utils",
        "sympy",
    } & set(modules)


@pytest.mark.parametrize("name", ["bench", "dump"])
def test_another_family_is_refused_before_it_is_built(command, tmp_path, name):
    (tmp_path / "config.json").write_text('{"model_type": "jamba"}')
    status, _, err = command(name, tmp_path)
    assert status == 1 and err.count("\n") == 1 and "jamba is not of a known family" in err


def test_figures_follow_from_the_times_and_are_shown_and_drawn(capsys, tmp_path):
    losers = (Trial(SplitK(16, 1, 4, 2, 2), rejected="its error is [red]1"), Trial(Stock(), 16, 0.2, 0.002))
    result = Result(
        "down",
        2,
        Shape((4000,), 3000),
        24_000_000,
        Trial(Skinny(8, 8, 2), 10, 0.1, 0.001),
        Trial(Stock(), 15, 0.2, 0.002),
        losers,
    )
    rows = list(benchmarking.rows_of(result, 3000, all_tactics=True))
    assert [(row["gb_per_s"], row["share_of_roof"], row["speedup"]) for row in rows] == [
        (2400, 0.8, 1.5),
        (1500, 0.5, 0.938),
        (None,) * 3,
    ]
    whole = {"title": "$a$", "environment": {"gpu": "H100"}, "roof_gb_per_s": 3000, "rows": rows}
    show_tables(whole)
    out = capsys.readouterr().out
    assert all(text in out for text in ("15.00 +-0.20", "10.00 +-0.10", "2400", "80%", "its error is [red]1"))
    plots.draw(whole, tmp_path / "plot.svg")
    assert all(text in (tmp_path / "plot.svg").read_text() for text in ("$a$ on H100", "down", "at the roof"))


def test_a_mixer_keeps_its_keys_and_shows_no_gain(capsys, tmp_path):
    result = Result("GDN", 1, None, 4_500_000, Trial(Stock(), 3, 0.1, 0.002), label="fused")
    (row,) = benchmarking.rows_of(result, 3000, all_tactics=True)
    assert [row[key] for key in STOCK_KEYS] == [None] * 4
    whole = {"title": "A layer", "environment": {"gpu": "H100"}, "roof_gb_per_s": 3000, "rows": [row]}
    show_tables(whole)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "GDN" in line)
    assert line.split() == ["GDN", "fused", "3.00", "+-0.10", "1500", "50%", "0.0020"]
    plots.draw(whole, tmp_path / "plot.svg")
    assert "<!-- stock -->" not in (tmp_path / "plot.svg").read_text()


@pytest.mark.gpu
def test_bench_times_each_operation_and_the_layer(command, config, tmp_path):
    status, out, _ = command(
        "bench", config, "--tokens", "1,3", "--context", 100, "--json", "--plot", tmp_path / "plot.png"
    )
    rows = json.loads(out)["rows"]
    assert status == 0 and [(row["tokens"], row["operation"]) for row in rows] == [
        (n, name) for n in (1, 3) for name in OPERATIONS
    ]
    assert all(row["us"] > 0 and 0 < row["error"] < 0.02 for row in rows)
    for row in rows:
        if row["operation"] == "GDN":
            assert [row[key] for key in STOCK_KEYS] == [None] * 4
        else:
            assert 0 < row["stock_error"] < 0.02 and row["speedup"] > 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    attention = json.loads(command("bench", config, "--layer", 1, "--tokens", 2, "--json")[1])["rows"][1]
    assert attention["operation"] == "attention" and 0 < attention["error"] < 0.02
    assert [attention[key] for key in STOCK_KEYS] == [None] * 4
    assert "LM head" in command("bench", config, "--layer", "lm_head", "--tokens", 1)[1]


@pytest.mark.gpu
def test_bench_times_experts_which_have_no_stock(command, config):
    config.write_text(json.dumps(CONFIGS["experts"]))
    status, out, _ = command("bench", config, "--tokens", 3, "--context", 100, "--json")
    rows = {row["operation"]: row for row in json.loads(out)["rows"]}
    assert status == 0 and list(rows) == [*OPERATIONS[:3], "experts", "whole layer"]
    assert (
        rows["experts"]["us"] > 0
        and 0 < rows["experts"]["error"] < 0.02
        and rows["experts"]["stock_us"] is None
    )
    assert "experts" in command("bench", config, "--tokens", 1)[1]


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [0, 1])
def test_bench_times_a_verify_step_on_packed_weights(command, config, launches, layer):
    options = ("--tokens", 2, "--verify", 4, "--pack-weights", "--all-tactics", "--context", 100, "--json")
    rows = json.loads(command("bench", config, "--layer", layer, *options)[1])["rows"]
    assert all(row["tokens"] == 8 and 0 < row["error"] < 0.02 for row in rows if not row["rejected"])
    sizes = {row["tactic"].split("(")[0]: row["bytes"] for row in rows if row["operation"] == "down"}
    assert (
        sizes["Packed"] == 0.75 * sizes["Stock"]
        and launches["packed"]
        and launches["attention_verify" if layer else "gdn_verify"]
    )


@pytest.mark.gpu
def test_dump_shows_a_verify_step_on_packed_weights(command, config, tmp_path, only_packed):
    options = ("--tokens", 2, "--verify", 4, "--pack-weights", "--context", 70, "--compare", "--json")
    status, out, _ = command("dump", config, "-o", tmp_path, *options)
    dump = json.loads((tmp_path / "verify-2x4.json").read_text())
    assert (
        status == 0 and json.loads(out)["compare"]["passed"] == 24 and "verifying 4 tokens" in dump["title"]
    )
    assert {"sd_skinny", "sd_gdn_verify"} <= {node["kernel"] for node in dump["nodes"]}
    assert {stage["bytes"] for stage in dump["stages"] if stage["operation"] == "down"} == {
        120 * 200 * 3 // 2
    }


@pytest.mark.gpu
def test_bench_plan_and_dump_take_a_format(command, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(CONFIGS["hybrid"] | WHOLE_PANELS))
    options = (config, "--format", "int4", "--tokens", 2)
    rows = json.loads(command("bench", *options, "--json")[1])["rows"]
    assert [row["operation"] for row in rows] == OPERATIONS and all(row["error"] < 0.02 for row in rows)
    assert "int4" in rows[0]["shape"] and rows[0]["tactic"] != "Stock" and rows[-1]["stock_error"] < 0.02
    assert command("plan", *options, "-o", plan := tmp_path / "plan.json")[0] == 0
    assert json.loads(plan.read_text())["version"] == 3
    assert command("dump", *options, "--plan", plan, "--context", 70, "--compare", "-o", tmp_path)[0] == 0


@pytest.mark.gpu
def test_bench_of_a_bare_shape_shows_the_losers(command):
    rows = list(
        csv.DictReader(
            io.StringIO(command("bench", "--shape", "520x1024", "--tokens", 4, "--all-tactics", "--csv")[1])
        )
    )
    assert [row["planned"] for row in rows].count("True") == 1
    assert {row["tactic"].split("(")[0] for row in rows} >= {"Stock", "Skinny", "SplitK"}
    assert "not a multiple of 8" in command("bench", "--shape", "8x4097")[2]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 65])
def test_dump_times_every_node(command, config, tmp_path, tokens):
    status, out, _ = command(
        "dump", config, "--tokens", tokens, "--context", 70, "-o", tmp_path / "out", "--compare", "--json"
    )
    result, dump = json.loads(out), json.loads((tmp_path / "out" / f"step-{tokens}.json").read_text())
    assert status == 0 and len(result["files"]) == 5 and result["compare"]["passed"] == 24
    assert all(0 <= node["start_us"] < node["end_us"] <= result["step_us"] for node in dump["nodes"])
    assert [stage["bytes"] for stage in dump["stages"] if stage["operation"] == "attention"] == [
        tokens * 70 * 2 * 2 * 32 * 2
    ]
    assert tokens < 64 or set(dump["stock"].values()) == {"80 tokens are beyond the plan"}


def test_doctor_finds_what_this_machine_has(command):
    status, out, _ = command("doctor", "--json")
    found, has_gpu = {check["check"]: check for check in json.loads(out)["checks"]}, torch.cuda.is_available()
    assert (
        status == (not has_gpu)
        and found["compile"]["status"] == found["cache"]["status"] == found["torch"]["status"] == "ok"
    )
    assert [found[name]["status"] for name in ("GPU", "CUDA kernels")] == (
        ["ok", "ok"] if has_gpu else ["problem", "skipped"]
    )


def test_doctor_says_what_to_do_about_each_problem(command, empty_cache, monkeypatch):
    empty_cache.touch()
    monkeypatch.setenv("SPECIALIZED_DECODE_PLAN", "none.json")
    monkeypatch.setattr(
        "specialized_decode.tools.doctor._FLOORS", {"torch": (99, 0), "no-such-package": (1, 0)}
    )
    status, out, _ = command("doctor")
    advice = (
        "Set SPECIALIZED_DECODE_CACHE",
        "Unset SPECIALIZED_DECODE_PLAN",
        "'torch>=99.0'",
        "'no-such-package>=1.0'",
    )
    assert status == 1 and all(text in out for text in advice)


def test_doctor_passes_a_machine_where_all_works(command, monkeypatch):
    for probe in ("_gpu", "_compile", "_run_cuda", "_run_triton"):
        monkeypatch.setattr(f"specialized_decode.tools.doctor.{probe}", lambda *_: "fine")
    status, out, _ = command("doctor", "--json")
    result = json.loads(out)
    assert {check["status"] for check in result["checks"]} == {"ok"}
    assert status == 0 and result["ok"]
