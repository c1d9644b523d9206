"""Plans the presets on this GPU, into planner/plans: python -m bench.ship_plans [PRESET ...]."""

import argparse
import json
import warnings
from dataclasses import replace

from specialized_decode.errors import SlowPathWarning
from specialized_decode.models.binding import bind
from specialized_decode.plan import Plan
from specialized_decode.planner import shipped
from specialized_decode.planner.making import DEFAULT_TOKENS, Planner
from specialized_decode.planner.search import compile_candidates
from specialized_decode.tools.loading import load_model
from specialized_decode.tools.presets import PRESETS

from . import harness


def ship(preset: str) -> None:
    """The losers' times are left out, and a choice takes one line."""
    planner = Planner(harness.gpu())
    model = bind(load_model(preset, planner.device, random_weights=True))
    compile_candidates((site.projection for site in model.linears()), DEFAULT_TOKENS, planner.store.gpu)
    with warnings.catch_warnings(action="error", category=SlowPathWarning):  # noisy or unconfirmed
        parts = [planner.for_own_step(model, tokens) for tokens in DEFAULT_TOKENS]
    choices = [replace(choice, trials=()) for part in parts for choice in part._choices.values()]
    plan = Plan(planner.store.environment, choices, [step for part in parts for step in part._steps.values()])
    (folder := shipped.folder_for(planner.store.gpu)).mkdir(parents=True, exist_ok=True)
    text = (
        json.dumps(plan.to_dict())
        .replace('{"shape"', '\n{"shape"')
        .replace('"steps"', '\n"steps"')
        .replace(" \n", "\n")
    )
    (folder / f"{preset}.json").write_text(text + "\n")
    harness.shown(
        {"model": preset} | {f"us_at_{step.tokens}": round(step.planned_us) for step in plan._steps.values()}
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(PRESETS))
    for name in parser.parse_args().presets:
        ship(name)
