"""`specialized-decode plan`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from .. import limits
from ..errors import InputError, PlanError
from ..plan import Plan
from ..tactics import Stock
from .options import (
    Json,
    Model,
    PackWeights,
    RandomWeights,
    TrustRemoteCode,
    WeightFormat,
    new_table,
    parse_counts,
    show,
)
from .terminal import say


def _table(made: Plan) -> Table:
    table = new_table("Tokens", "Projection", "Tactic", figures=("us", "Stock us"))
    for tokens in made.tokens:
        for choice in (choice for choice in made._choices.values() if choice.tokens == tokens):
            times = {trial.tactic: trial.us for trial in choice.trials}
            table.add_row(
                str(tokens),
                str(choice.shape),
                str(choice.tactic),
                f"{times[choice.tactic]:.1f}",
                f"{times[Stock()]:.1f}",
            )
        if step := made._steps.get(tokens):
            table.add_row(
                str(tokens),
                "the whole step",
                "",
                f"{step.planned_us:.0f}",
                f"{step.stock_us:.0f}",
                style="bold",
            )
    return table


def plan(
    model: Model,
    tokens: Annotated[
        str | None,
        typer.Option(
            help="The token counts to plan, from 1 to 64.", show_default="1,2,4,8,16,32,64; more with --host"
        ),
    ] = None,
    host: Annotated[str | None, typer.Option(help="Plan for the plug-in in vllm or sglang.")] = None,
    tp: Annotated[int, typer.Option(min=1, help="With --host: the tensor-parallel ranks.")] = 1,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the plan here, as well as in the cache.")
    ] = None,
    pack_weights: PackWeights = False,
    weight_format: WeightFormat = None,
    random_weights: RandomWeights = False,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Measure the tactics for a model on this GPU."""
    limits.RANKS.check(tp, "--tp")

    from ..api.planning import make_plan
    from ..integrations.plugin import shapes
    from ..planner.making import DEFAULT_TOKENS, Planner, checked_counts
    from ..tools import loading

    if host not in (None, *shapes.CAPTURE_SIZES) or (host is None and tp != 1):
        raise InputError(
            "--tp needs --host" if host is None else f"--host must be vllm or sglang, not {host!r:.40}"
        )
    if host and pack_weights:
        raise InputError("the plug-in packs no weights; give either --host or --pack-weights")
    if host and weight_format:
        raise InputError("the plug-in takes no quantized weights; give either --host or --format")
    default, device = shapes.CAPTURE_SIZES[host] if host else DEFAULT_TOKENS, loading.default_device()
    counts = default if tokens is None else checked_counts(parse_counts(tokens, "--tokens"), "--tokens")
    merged = (
        shapes.merged_shapes(loading.load_known_config(model, trust_remote_code=trust_remote_code), host, tp)
        if host
        else []
    )
    if output is not None and (output.is_dir() or not output.parent.is_dir()):
        raise PlanError(
            f"cannot write the plan {output}: "
            + ("it is a folder" if output.is_dir() else "its folder does not exist")
        )
    if device.type != "cuda":
        raise PlanError("planning measures on a GPU, and torch finds none")
    if host:
        made = Planner(device).for_engine(merged, counts)
    else:
        random_weights = random_weights or loading.is_shapes_only(model)
        loaded = loading.load_model(
            model,
            device,
            random_weights=random_weights,
            weight_format=weight_format,
            trust_remote_code=trust_remote_code,
        )
        made = make_plan(loaded, counts, pack_weights=pack_weights)
    if output is not None:
        made.save(output)
        say(f"Saved {output}")
    if as_json:
        print(json.dumps(made.to_dict()))
    else:
        print(made._environment.gpu)
        show(_table(made))
