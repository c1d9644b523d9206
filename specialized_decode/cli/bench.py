"""`specialized-decode bench`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import limits
from .._files import to_csv
from ..errors import InputError, UnsupportedError
from . import plots
from .bench_rounds import measure_rounds, show_rounds
from .options import (
    Context,
    Draft,
    DraftTokens,
    Json,
    PackWeights,
    PlanFile,
    TrustRemoteCode,
    Verify,
    WeightFormat,
    new_table,
    parse_counts,
    parse_draft,
    parse_width,
    show,
)


def _parse_shape(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"\s*([1-9][0-9]{0,99})\s*[xX]\s*([1-9][0-9]{0,99})\s*", text)):
        raise InputError(f"--shape takes output by input features, such as 4096x2560, not {text!r}")
    outputs, inputs = int(found[1]), int(found[2])
    limits.FEATURES.check(max(outputs, inputs), "--shape")
    return outputs, inputs


def show_tables(result: dict[str, Any]) -> None:
    def figure(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    def timed(us: float | None, spread: float | None) -> str:
        return "" if us is None else f"{us:.2f} +-{spread:.2f}"

    print(
        f"{result['title']} on {result['environment']['gpu']}, whose roof is {result['roof_gb_per_s']} GB/s"
    )
    for tokens in dict.fromkeys(row["tokens"] for row in result["rows"]):
        heads = (f"{tokens} token{'s' * (tokens > 1)}", "Shape", "Tactic")
        table = new_table(*heads, figures=("Stock us", "us", "Gain", "GB/s", "Roof", "Error", "Stock error"))
        for row in (row for row in result["rows"] if row["tokens"] == tokens):
            own = row if row["planned"] else dict.fromkeys(row)  # what a loser would only repeat
            table.add_row(
                own["operation"],
                (own["shape"] or "").split(" norm")[0].split(" residual")[0],
                row["tactic"] + (f": {row['rejected']}" if row["rejected"] else ""),
                timed(own["stock_us"], own["stock_spread_us"]),
                timed(row["us"], row["spread_us"]),
                figure(row["speedup"], ".2f"),
                figure(row["gb_per_s"], "d"),
                figure(row["share_of_roof"], ".0%"),
                figure(row["error"], ".4f"),
                figure(own["stock_error"], ".4f"),
                style=None if row["planned"] else "dim",
            )
        print()
        show(table)


def _measure_layer(
    model: str | None,
    layer: str | None,
    size: tuple[int, int] | None,
    width: int,
    sequences: list[int],
    context: int,
    plan: Any,
    *,
    all_tactics: bool,
    pack_weights: bool,
    weight_format: str | None,
    trust_remote_code: bool,
) -> dict[str, Any]:
    from ..engine.packs import packed_model
    from ..planner.making import checked_counts
    from ..tools import benchmarking, loading

    batches = checked_counts(sequences, "--tokens")
    counts = checked_counts((count * width for count in batches), "--tokens times --verify")
    device = loading.default_device()
    if model is not None:
        kind, build = benchmarking.find_layer(
            model, layer, weight_format=weight_format, trust_remote_code=trust_remote_code
        )
    if device.type != "cuda":
        raise UnsupportedError("bench measures on a GPU, and torch finds none; `roofline` needs none")
    subject: Any
    if size is not None:
        title, subject = f"A {size[0]} x {size[1]} projection", benchmarking.bare_site(*size, device)
    else:
        title, subject = (
            f"{model}, {kind}" + (f", verifying {width} tokens" if width > 1 else ""),
            build(device),
        )
        subject = packed_model(subject) if pack_weights else subject
        subject = subject.head if kind == benchmarking.HEAD else subject
    return {
        "title": title,
        **benchmarking.run(subject, counts, context, plan, all_tactics=all_tactics, width=width),
    }


def bench(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A hub name, a folder, a config.json or a preset.")
    ] = None,
    layer: Annotated[
        str | None, typer.Option(help="An index, or gdn, attention or lm_head. By default the first layer.")
    ] = None,
    shape: Annotated[
        str | None, typer.Option(metavar="NxK", help="Time one plain projection instead of a model's layer.")
    ] = None,
    tokens: Annotated[
        str | None,
        typer.Option(help="The token counts, from 1 to 64. By default 1,2,4,8, or 1 with --draft."),
    ] = None,
    context: Context = 1024,
    all_tactics: Annotated[
        bool, typer.Option("--all-tactics", help="Show the candidates that lost too.")
    ] = False,
    verify: Verify = 0,
    draft: Draft = "none",
    draft_tokens: DraftTokens = None,
    plan: PlanFile = None,
    pack_weights: PackWeights = False,
    weight_format: WeightFormat = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the result into this PNG, SVG or PDF file as well.")
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Write the result as CSV.")] = False,
    as_json: Json = False,
) -> None:
    """Time one layer's operations, planned against stock, or whole rounds of drafts. It needs no weights."""
    if (model is None) == (shape is None) or (shape and layer):
        raise InputError("give either MODEL, with --layer if you like, or --shape")
    if as_csv and as_json:
        raise InputError("give either --csv or --json")
    if shape and (verify or pack_weights or weight_format):
        raise InputError(
            "--verify, --format and --pack-weights are for a MODEL's step; --shape times a routed layer"
        )
    of_a_layer = {"--shape": shape, "--layer": layer, "--verify": verify, "--all-tactics": all_tactics}
    drafter = parse_draft(draft, draft_tokens, of_a_layer | {"--plot": plot})
    width, size = parse_width(verify), None if shape is None else _parse_shape(shape)
    limits.SEQUENCE_TOKENS.check(context, "--context")
    if plot is not None:
        plots.check(plot)

    from ..planner.step_planning import named_plan

    usual = "1" if drafter else "1,2,4,8"
    common = parse_counts(usual if tokens is None else tokens, "--tokens"), context, named_plan(plan)
    weights: dict[str, Any] = {
        "pack_weights": pack_weights,
        "weight_format": weight_format,
        "trust_remote_code": trust_remote_code,
    }
    if model is not None and drafter:
        result = measure_rounds(model, drafter, draft_tokens, *common, **weights)
    else:
        result = _measure_layer(model, layer, size, width, *common, all_tactics=all_tactics, **weights)

    if as_json:
        print(json.dumps(result))
    elif as_csv:
        print(to_csv(result["rows"]), end="")
    else:
        (show_rounds if drafter else show_tables)(result)
    if plot is not None:
        plots.draw(result, plot)
