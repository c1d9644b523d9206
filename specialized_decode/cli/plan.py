"""`specialized-decode plan`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from ..errors import PlanError
from ..plan import Plan
from ..tactics import Stock
from .options import Json, Model, RandomWeights, TrustRemoteCode, new_table, parse_counts, say, show


def _table(made: Plan) -> Table:
    table = new_table("Tokens", "Projection", "Tactic", figures=("us", "Stock us"))
    for tokens in made.tokens:
        for choice in (choice for choice in made._choices.values() if choice.tokens == tokens):
            times = {trial.tactic: trial.us for trial in choice.trials}
            table.add_row(
                str(tokens), str(choice.shape), str(choice.tactic), f"{times[choice.tactic]:.1f}", f"{times[Stock()]:.1f}"
            )
        if step := made._steps.get(tokens):
            table.add_row(str(tokens), "the whole step", "", f"{step.planned_us:.0f}", f"{step.stock_us:.0f}", style="bold")
    return table


def plan(
    model: Model,
    tokens: Annotated[str, typer.Option(help="The token counts to plan, from 1 to 64.")] = "1,2,4,8,16,32,64",
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the plan here, as well as in the cache.")] = None,
    random_weights: RandomWeights = False,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Measure the tactics for a model on this GPU."""
    from ..hosts import loading
    from ..planner.making import checked_counts, make_plan

    counts, device = checked_counts(parse_counts(tokens, "--tokens"), "--tokens"), loading.default_device()
    if output is not None and (output.is_dir() or not output.parent.is_dir()):
        raise PlanError(
            f"cannot write the plan {output}: " + ("it is a folder" if output.is_dir() else "its folder does not exist")
        )
    if device.type != "cuda":
        raise PlanError("planning measures on a GPU, and torch finds none")
    random_weights = random_weights or loading.is_shapes_only(model)
    made = make_plan(
        loading.load_model(model, device, random_weights=random_weights, trust_remote_code=trust_remote_code), counts
    )
    if output is not None:
        made.save(output)
        say(f"Saved {output}")
    if as_json:
        print(json.dumps(made.to_dict()))
    else:
        print(made._environment.gpu)
        show(_table(made))
