"""Writes the tables of the README and the docs from bench/results: python -m bench.tables.

To add a table, write a function with `@table`, and put `<!-- table: ITS_NAME -->` and `<!-- end -->` on two
lines of a page. A time stands in one table; another run of the same thing gives ratios within that run.
"""

import math
import statistics
from collections.abc import Iterable
from typing import Any

from .pages import ROOT, Rows, Run, pivot, rewritten, table, title

_DOCS = "performance", "engines", "quantized", "drafts", "training", "serving"
PAGES = (ROOT / "README.md", *(ROOT / f"docs/{page}.md" for page in _DOCS))
_PUBLISHED_TOKENS = {("mtp", 3): 3.26, ("dflash", 15): 5.7}  # a round, on Qwen3.5-4B


def _sentence(case: str) -> str:
    return case[:1].upper() + case[1:]


def _ratio(numerator: float, denominator: float) -> str:
    return f"{numerator / denominator:.2f}x"


def _steps(run: Run) -> list[tuple[str, dict[str, Any]]]:
    return [(title(name), step) for name, model in run["models"].items() for step in model["steps"]]


def _by_engine(run: Run) -> Iterable[tuple[str, int, dict[str, list[float]]]]:
    """Each model and batch, with each engine's times."""
    for name, cases in run["models"].items():
        for batch in dict.fromkeys(case["batch"] for case in cases):
            yield (
                title(name),
                batch,
                {each["engine"]: each["each_us"] for each in cases if each["batch"] == batch},
            )


@table("engines")
def tokens_per_second(run: Run) -> Rows:
    names = {"transformers": "transformers, compiled", "vllm": "vLLM", "ours": "specialized-decode"}
    for model, batch, times in _by_engine(run):
        rates = {name: batch * 1e6 / min(times[engine]) for engine, name in names.items()}
        yield {"Model": model, "Batch": batch, **rates}


@table("in-vllm")
def in_vllm(run: Run) -> Rows:
    def both(stock: float, ours: float) -> str:
        return f"{stock / 1e3:.2f} / {ours / 1e3:.2f} ({_ratio(stock, ours)})"

    for name, model in run["models"].items():
        for stock, ours in zip(model["steps"][::2], model["steps"][1::2], strict=True):
            yield {
                "Model": title(name),
                "Batch": stock["batch"],
                "GPU busy in a step, ms": both(stock["busy_us"], ours["busy_us"]),
                "Wall time a token, ms": both(stock["us"], ours["us"]),
            }


@table("in-vllm", joined=True)
def vllm_starts(run: Run) -> Rows:
    """Of runs with --cold. In any other, the state of the caches is not known."""
    for name, model in run["models"].items():
        for start in model["starts"] if any("cold" in each for each in model["starts"]) else ():
            ours = "with the plug-in" + ", on an empty cache" * start.get("cold", False)
            yield {
                "Start": f"{title(name)}: {ours if start['plug_in'] else 'vLLM alone'}",
                "Seconds": f"{start['start_s']:.1f}",
                "GPU memory, MB": start["mb"],
            }


@table("quantized", joined=True)
def quantized_steps(run: Run) -> Rows:
    steps = [(own["model"], own["format"], step) for own in run["runs"] for step in own["steps"]]
    plain = {(model, step["batch"]): step["us"] for model, kind, step in steps if kind == "bf16"}
    cells = (
        (
            f"{title(model)}, batch {step['batch']}",
            kind.upper(),
            f"{_ratio(plain[model, step['batch']], step['us'])} ({step['share']:.0%})",
        )
        for model, kind, step in steps
        if kind != "bf16"
    )
    return pivot("Step", cells)


@table("quantized", joined=True)
def quantized_prefill(run: Run) -> Rows:
    plain = {own["model"]: own["prefill_ms"] for own in run["runs"] if own["format"] == "bf16"}
    cells = (
        (title(own["model"]), own["format"].upper(), _ratio(own["prefill_ms"], plain[own["model"]]))
        for own in run["runs"]
        if own["format"] != "bf16"
    )
    return pivot("Model", cells)


@table("humming")
def humming(run: Run) -> Rows:
    ratios: dict[tuple[str, str], list[float]] = {}
    for row in run["rows"]:
        for case in (f"{title(row['model'])}, {row['tokens']} token{'s' * (row['tokens'] > 1)}", "All"):
            ratios.setdefault((case, row["format"].upper()), []).append(row["humming_us"] / row["ours_us"])
    cells = (
        (*key, f"{statistics.geometric_mean(each):.2f}x ({min(each):.2f}x)")
        for key, each in sorted(ratios.items(), key=lambda item: item[0][0] == "All")
    )
    return pivot("Shapes", cells)


@table("loading")
def loading(run: Run) -> Rows:
    for own in run["runs"]:
        yield {
            "Checkpoint": f"{title(own['model'])}, {own['format'].upper()}",
            "File, MB": own["file_mb"],
            "Loading": own["loading_mb"],
            "First call": own["first_call_mb"],
            "Later calls": own["later_call_mb"],
        }


@table("step")
def steps(run: Run) -> Rows:
    for model, step in _steps(run):
        yield {
            "Model": model,
            "Batch": step["batch"],
            "Context": step["context"],
            "Stock graph, us": step["stock_us"],
            "Planned, us": step["us"],
            "Gain": _ratio(step["stock_us"], step["us"]),
            "Share of the roof": f"{step['share']:.0%}",
        }


@table("large-batches")
def large_batches(run: Run) -> Rows:
    for model, step in _steps(run):
        gain, share = _ratio(step["stock_us"], step["us"]), f"{step['share']:.0%}"
        yield {"Model": model, "Batch": step["batch"], "Gain": gain, "Share of the roof": share}


@table("step")
def generate(run: Run) -> Rows:
    for name, model in run["models"].items():
        call = model["generate"]
        yield {
            "Model": title(name),
            "A token, against the step": f"{call['us_per_token'] / model['steps'][0]['us'] - 1:+.1%}",
            "Weights, MB": call["weights_mb"],
            "State and KV cache, MB": call["state_and_pages_mb"],
            "All else, MB": call["other_mb"],
        }


@table("step")
def stock_experts(run: Run) -> Rows:
    cells = (
        (path, f"{model}, batch {step['batch']}", _ratio(us, step["stock_alone_us"]))
        for model, step in _steps(run)
        for path, us in step.get("stock_us_by_experts", {}).items()
    )
    return pivot("Path", cells)


@table("sampling")
def sampling(run: Run) -> Rows:
    greedy = {way["batch"]: way["us"] for way in run["ways"] if way["way"] == "greedy"}
    cells = (
        (_sentence(way["way"]), f"Batch {way['batch']}", _ratio(way["us"], greedy[way["batch"]]))
        for way in run["ways"]
    )
    return pivot("Case", cells)


@table("concurrency")
def concurrency(run: Run) -> Rows:
    for case in run["cases"]:
        yield {
            "Case": _sentence(case["case"]),
            "Time, against one call": _ratio(case["ms"], run["cases"][0]["ms"]),
        }


@table("checks")
def checks(run: Run) -> Rows:
    for case in run["cases"]:
        yield {
            "Case": _sentence(case["case"]),
            "A call of two tokens, us": case["call_us"],
            "Unchecked, us": case["unchecked_call_us"],
            "A further token, against unchecked": _ratio(case["token_us"], case["unchecked_token_us"]),
            "Against the first row": _ratio(case["token_us"], run["cases"][0]["token_us"]),
        }


@table("verify")
def verify(run: Run) -> Rows:
    for step in run["steps"]:
        costs = {
            f"{count} tokens": _ratio(step[f"us_at_{count}"], step["us_at_1"]) for count in (2, 4, 8, 16)
        }
        yield {"Model": title(step["model"]), "Context": step["context"], **costs}


def _round_name(case: dict[str, Any]) -> str:
    weights = {"bf16": "", "packed": " packed"}.get(case["weights"], f" {case['weights'].upper()}")
    drafter = {"mtp": "MTP", "dflash": "DFlash"}[case["drafter"]]
    return f"{title(case['model'])}{weights}, {drafter}, batch {case['batch']}"


@table("drafts", joined=True)
def round_costs(run: Run) -> Rows:
    for case in run["rounds"]:
        yield {
            "Case": _round_name(case),
            "Drafts": case["depth"],
            "A round": _ratio(case["round_us"], case["plain_us"]),
            "A plain step beside the drafter": _ratio(case["observed_us"], case["plain_us"]),
        }


@table("drafts", joined=True)
def projected_speed(run: Run) -> Rows:
    for case in run["rounds"]:
        if case["model"] == "qwen3.5-4b" and case["batch"] == 1:
            tokens = _PUBLISHED_TOKENS[case["drafter"], case["depth"]]
            yield {
                "Case": _round_name(case),
                "Tokens a round, assumed": f"{tokens:.1f}",
                "Tokens/s, projected": round(tokens * 1e6 / case["round_us"], -1),
            }


@table("draft-gains")
def draft_gains(run: Run) -> Rows:
    names = {
        "none": "None",
        "mtp": "The MTP head",
        "random": "A head that always misses",
        "lookup": "Lookup of 7",
    }
    plain = {case["case"]: case["tokens_per_s"] for case in run["ours"] if case["drafter"] == "none"}

    def speed(case: dict[str, Any]) -> str:
        return f"{case['tokens_per_s']:,.0f} ({_ratio(case['tokens_per_s'], plain[case['case']])})"

    cells = ((names[case["drafter"]], _sentence(case["case"]), speed(case)) for case in run["ours"])
    return pivot("Drafter", cells)


@table("draft-gains")
def mtp_beside_vllm(run: Run) -> Rows:
    ours = {case["case"]: case["tokens_per_s"] for case in run["ours"] if case["drafter"] == "mtp"}
    cells = (
        (case["drafts"], _sentence(case["case"]), _ratio(ours[case["case"]], case["tokens_per_s"]))
        for case in run["vllm"]
    )
    return pivot("vLLM's drafts a round", cells)


@table("packed")
def packed_gains(run: Run) -> Rows:
    cells = (
        (step["batch"], model, _ratio(step["unpacked_us"], step["us"]))
        for model, step in _steps(run)
        if step["batch"] == 1
    )
    return pivot("Batch", cells)


@table("packed")
def packed_steps(run: Run) -> Rows:
    for model, step in _steps(run):
        yield {
            "Model": model,
            "Batch": step["batch"],
            "Context": step["context"],
            "Gain": _ratio(step["unpacked_us"], step["us"]),
            "Share of the roof": f"{step['share']:.0%}",
        }


@table("packed")
def packed_costs(run: Run) -> Rows:
    for name, model in run["models"].items():
        saved_us = model["steps"][0]["unpacked_us"] - model["steps"][0]["us"]
        yield {
            "Model": title(name),
            "Outliers in 10,000": f"{model['outliers_in_10000']:.1f}",
            "The copy, MB": model["packed_mb"],
            "Packing, ms": model["pack_s"] * 1e3,
            "Checksum, us": model["checksum_us"],
            "Tokens that make up for it": math.ceil(model["checksum_us"] / saved_us)
            if saved_us > 0
            else "None",
        }


@table("host-step")
def other_families(run: Run) -> Rows:
    for name, cases in run["models"].items():
        for case in cases:
            yield {
                "Model": title(name),
                "Batch": case["batch"],
                "Unrouted, us": case["unrouted_us"],
                "Routed, us": case["routed_us"],
                "Gain": _ratio(case["unrouted_us"], case["routed_us"]),
            }


@table("plugin")
def plugin(run: Run) -> Rows:
    cells = (
        (case["batch"], title(name), f"{case['speedup']:.3f}x{', with GDN' if case['gdn'] else ''}")
        for name, cases in run["models"].items()
        for case in cases
    )
    return pivot("Batch", cells)


def _scoring_call(case: dict[str, Any]) -> dict[str, object]:
    return {
        "Items/s": case["items_per_s"],
        "P50, ms": f"{case['p50_ms']:,.1f}",
        "P99, ms": f"{case['p99_ms']:,.1f}",
        "Calls": case["calls"],
    }


def _scoring_size(case: dict[str, Any]) -> str:
    return f"{case['query']}, {case['items']} x {case['item']}"


@table("scoring")
def scoring(run: Run) -> Rows:
    ours = {_scoring_size(case): case["p50_ms"] for case in run["compare"] if case["way"] == "shared query"}
    for case in run["compare"]:
        size = _scoring_size(case)
        against = {"Against ours": _ratio(case["p50_ms"], ours[size])}
        yield {"Query, items": size, "Way": case["way"], **_scoring_call(case), **against}


@table("scoring")
def scoring_scale(run: Run) -> Rows:
    fewest: dict[int, float] = {}
    for case in run["scaling"]:
        yield {
            "Query, items": _scoring_size(case),
            "Time": _ratio(case["p50_ms"], fewest.setdefault(case["query"], case["p50_ms"])),
            "Peak memory, MB": case["peak_mb"],
        }


@table("scoring")
def scoring_choices(run: Run) -> Rows:
    for case in run["choices"]:
        yield {"Query, items": _scoring_size(case), **_scoring_call(case)}


def _against_peer(cases: list[dict[str, Any]], size: str, peer: str) -> Rows:
    for case in cases:
        yield {
            size.title(): case[size],
            f"{peer}, us": f"{case['peer_us']:.2f}",
            "Ours, us": f"{case['us']:.2f}",
            "Gain": _ratio(case["peer_us"], case["us"]),
        }


@table("kernels")
def gdn_decode(run: Run) -> Rows:
    return _against_peer(run["gdn_decode"], "batch", f"vLLM {run['environment']['vllm']}")


@table("kernels")
def gdn_prefill(run: Run) -> Rows:
    return _against_peer(run["gdn_prefill"], "tokens", f"fla {run['environment']['fla']}")


@table("kernels")
def projections(run: Run) -> Rows:
    for case in run["projections"]:
        winners = [text.partition(": ")[2] for text in case["shapes"].values()]
        yield {
            "Tokens": case["tokens"],
            "Gain, geometric mean": f"{case['geometric_mean']:.2f}x",
            "Least gain": f"{case['least']:.3f}x",
            "Shapes won by the wide tactic": sum(winner.startswith("Wide") for winner in winners),
            "Shapes that keep stock": winners.count("Stock"),
        }


@table("lora")
def lora_steps(run: Run) -> Rows:
    for step in run["steps"]:
        yield {
            "Model": title(step["model"]),
            "Batch": step["batch"],
            "Rank": step["rank"],
            "Time of a step, against that without LoRA": _ratio(step["us"], step["plain_us"]),
        }


@table("training")
def fp32_rollouts(run: Run) -> Rows:
    for case in run["rollouts"]:
        yield {
            "Model": title(case["model"]),
            "Time of a call, against that on BF16 weights": _ratio(case["float32_ms"], case["bfloat16_ms"]),
        }


@table("training")
def training_steps(run: Run) -> Rows:
    for step in run["steps"]:
        yield {
            title(run["trained"]): "Accelerated" if step["accelerated"] else "As it is",
            "A step, s": f"{step['seconds']:.2f}",
            "Peak memory, MB": step["peak_mb"],
        }


@table("rollout")
def rollouts(run: Run) -> Rows:
    rollout = run["rollout"]
    theirs, ours = (each["seconds"] for each in rollout["engines"])
    yield {
        "Model": title(rollout["model"]),
        "Prompts x samples": f"{rollout['prompts']} x {rollout['samples']}",
        "New tokens": rollout["new_tokens"],
        "vLLM, s": f"{theirs:.2f}",
        "Ours, s": f"{ours:.2f}",
        "Gain": _ratio(theirs, ours),
    }


@table("first-token")
def first_token(run: Run) -> Rows:
    cells = (
        (
            f"`{row['way']}`",
            f"After {row['prompt']:,} tokens",
            f"{row['ms']:.1f} ms ({row['steps']:.1f} steps)",
        )
        for row in run["first_token"]
    )
    return pivot("Through", cells)


@table("first-token")
def long_prompts(run: Run) -> Rows:
    for row in run["prefill"]:
        theirs, ours = row["vllm_ms"], row["ours_ms"]
        yield {"Prompt": row["prompt"], "vLLM, ms": theirs, "Ours, ms": ours, "Gain": _ratio(theirs, ours)}


@table("serving")
def served_streams(run: Run) -> Rows:
    for row in run["streams"]:
        theirs, ours = row["generate_us"], row["served_us"]
        cells = {"`generate`, us a token": theirs, "Served": ours, "Ratio": _ratio(ours, theirs)}
        yield {"Model": title(row["model"]), **cells}


@table("serving")
def served_throughput(run: Run) -> Rows:
    for row in run["tokens_per_second"]:
        cells = {
            "vLLM, tokens/s": row["vllm"],
            "Served": row["served"],
            "Gain": _ratio(row["served"], row["vllm"]),
        }
        yield {f"Clients of {title(run['served'])}": row["clients"], **cells}


@table("serving")
def served_waits(run: Run) -> Rows:
    hit, miss = run["second_turn"]["cached_ms"], run["second_turn"]["uncached_ms"]
    for case, time in (
        ("First token of a second turn after 16,000 tokens, without the cache", f"{miss:.0f} ms"),
        ("The same with it", f"{hit:.0f} ms ({miss / hit:.1f}x)"),
        ("The longest gap in a stream while a prompt of 32,768 tokens arrives", f"{run['gap']['ms']:.0f} ms"),
    ):
        yield {title(run["served"]): case, "Time": time}


@table("waits")
def waits(run: Run) -> Rows:
    for case, seconds in run["seconds"].items():
        time = f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"
        yield {"Case": _sentence(case), "Time": time}


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(rewritten(path.read_text()))
