"""`specialized-decode dump`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import limits
from .._files import write_atomically
from ..dump import formats
from ..dump.folding import folds
from ..dump.records import Dump
from ..errors import InputError, UnsupportedError
from .options import (
    Context,
    Draft,
    DraftTokens,
    Json,
    Model,
    PackWeights,
    PlanFile,
    RandomWeights,
    TrustRemoteCode,
    Verify,
    WeightFormat,
    new_table,
    parse_draft,
    parse_width,
    show,
    writing,
)


def _show(dump: Dump) -> None:
    spans = dump.spans()
    table = new_table(
        "Where", "Stage", "Tactic", figures=("Own us", "Gap us", "MB", "us at the roof", "In all, us")
    )
    for fold in folds(dump):
        for position, run in enumerate(fold.members[0]):
            if span := fold.typical(position, spans):
                size, where = (
                    run.stage.bytes,
                    f"{len(fold.layers)} x layer {fold.layers[0]}" if fold.layers and not position else "",
                )
                sizes = (
                    [f"{size / 1e6:.1f}", f"{size / dump.roof_gb_per_s / 1e3:.1f}"]
                    if size and dump.roof_gb_per_s
                    else ["", ""]
                )
                total = len(fold.members) * (span.own_us + span.gap_us)
                table.add_row(
                    where,
                    run.stage.operation,
                    run.stage.tactic or "",
                    f"{span.own_us:.1f}",
                    f"{span.gap_us:.1f}",
                    *sizes,
                    f"{total:.0f}",
                )
    programmatic = sum(edge.programmatic for edge in dump.edges)
    print(
        f"{dump.title}: {len(dump.nodes)} nodes, {programmatic} of {len(dump.edges)} edges programmatic"
        + (f", {dump.step_us:.0f} us" if dump.step_us else "")
    )
    if spans:
        show(table)


def compare_and_save(inspection: Any, folder: Path) -> dict[str, Any]:
    from safetensors.torch import save

    passed, error, check = inspection.compare()
    result = {"passed": passed, "largest_error": error, "stage": None, "fault": None, "tensors": None}
    if check is not None:
        tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in check.tensors.items()}
        with writing(path := folder / "fault.safetensors"):
            write_atomically(
                path, save(tensors, {"format_version": "1", "stage": check.stage, "fault": check.fault})
            )
        result |= {"stage": check.stage, "fault": check.fault, "tensors": str(path)}
    return result


def dump(
    model: Model,
    tokens: Annotated[
        int, typer.Option(min=1, help="The sequences of the batch: one token each, unless they verify.")
    ] = 1,
    context: Context = 1024,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the files.")] = Path("dump"),
    compare: Annotated[
        bool, typer.Option("--compare", help="Check each stage against its reference.")
    ] = False,
    verify: Verify = 0,
    draft: Draft = "none",
    draft_tokens: DraftTokens = None,
    plan: PlanFile = None,
    pack_weights: PackWeights = False,
    weight_format: WeightFormat = None,
    random_weights: RandomWeights = False,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Read a planned step or a round back from its CUDA graph, time its nodes and write it as a page, JSON,
    DOT, CSV and a trace.
    """
    limits.SEQUENCES.check(tokens, "--tokens")
    limits.SEQUENCE_TOKENS.check(context, "--context")
    limits.TOTAL_TOKENS.check(tokens * context, "--tokens times --context")
    drafter = parse_draft(draft, draft_tokens, {"--verify": verify})
    if drafter and compare:
        raise InputError("--compare cannot check a round of --draft; --verify checks its verify step")

    from ..planner.step_planning import named_plan
    from ..tools import loading
    from ..tools.draft_choice import choose_draft
    from ..tools.inspecting import Inspection, RoundInspection

    width, given, device = parse_width(verify), named_plan(plan), loading.default_device()
    config = loading.load_known_config(model, trust_remote_code=trust_remote_code)
    random_weights, choice = random_weights or loading.is_shapes_only(model), None
    if drafter:
        choice = choose_draft(
            drafter, draft_tokens, config, random_weights=random_weights, weight_format=weight_format
        )
    with writing(output):
        if output.exists() and not output.is_dir():
            raise InputError(f"{output} is not a folder")
    if device.type != "cuda":
        raise UnsupportedError("a dump is read from a CUDA graph, and torch finds no GPU")
    with writing(output):
        output.mkdir(parents=True, exist_ok=True)
    host = loading.load_model(
        model,
        device,
        random_weights=random_weights,
        weight_format=weight_format,
        trust_remote_code=trust_remote_code,
    )
    inspection: Inspection | RoundInspection
    if choice:
        inspection = RoundInspection(host, given, tokens, context, choice, pack_weights=pack_weights)
        doing, stem = (
            f", a round of {choice.depth} drafted by {choice.name}",
            f"round-{tokens}x{choice.depth}",
        )
    else:
        inspection = Inspection(host, given, tokens, context, width=width, pack_weights=pack_weights)
        doing = f", verifying {width} tokens" if verify else ""
        stem = f"verify-{tokens}x{width}" if verify else f"step-{tokens}"
    compared = compare_and_save(inspection, output) if compare else None
    made = inspection.dump(f"{model}, batch {tokens}, context {context}{doing}")
    with writing(output):
        files = [*map(str, formats.write(made, output, stem))]

    if as_json:
        print(
            json.dumps(
                {"nodes": len(made.nodes), "step_us": made.step_us, "files": files, "compare": compared}
            )
        )
    else:
        _show(made)
        print(f"Wrote {', '.join(files)}")
        if compared and compared["fault"]:
            print(
                f"The first fault is in {compared['stage']}: {compared['fault']}. Its tensors are in "
                f"{compared['tensors']}"
            )
        elif compared:
            print(
                f"All {compared['passed']} checks agree with the references; the largest error is "
                f"{compared['largest_error']:.2g}"
            )
    raise typer.Exit(1 if compared and compared["fault"] else 0)
