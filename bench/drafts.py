"""What a round of drafts costs, on presets with random weights: python -m bench.drafts --output FILE."""

import gc
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers

from specialized_decode.cache.manager import ROUND_ROOM
from specialized_decode.engine.model_runner import ModelRunner
from specialized_decode.engine.round_runner import Pace, RoundRunner
from specialized_decode.engine.rounds import Limits, Round
from specialized_decode.planner.step_planning import StepPlanning
from specialized_decode.tools.loading import load_model
from specialized_decode.tools.random_drafters import RandomDFlash, RandomMtp

from . import harness
from .step import CONTEXT, REPLAYS, ROUNDS, randomize, replay_us

DEFAULT_CASES = [
    "qwen3.5-4b:mtp@1,mtp@8,dflash@1",
    *(f"qwen3.5-4b/{weights}:mtp@1" for weights in ("packed", "fp8", "int4")),
    *(f"qwen3.5-{size}:mtp@1" for size in ("9b", "27b", "35b-a3b")),
]
DEPTHS = {"mtp": 3, "dflash": 15}


def source_for(way: str, config: Any, weight_format: str | None = None) -> Any:
    """The DFlash drafter has the sizes of SpecForge's recipe for the 4B."""
    if way == "mtp":
        return RandomMtp(config, weight_format)
    sizes = {"intermediate_size": 9728, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    own = {name: getattr(config, name) for name in ("hidden_size", "vocab_size")}
    return RandomDFlash(transformers.Qwen3Config(num_hidden_layers=5, mask_token_id=0, **sizes, **own))


def round_cost(host: Any, weights: str, way: str, batch: int) -> dict[str, Any]:
    """On random state. The plain step has no drafter, and the observed one keeps a drafter's cache right."""
    depth, source, steps = DEPTHS[way], source_for(way, host.config, weights), {}
    end = CONTEXT + (REPLAYS + 1) * (depth + 1)
    for name, drafts in (("plain", None), ("observed", source)):
        options: dict[str, Any] = {"pack_weights": weights == "packed", "drafts": drafts}
        runner = ModelRunner(host, StepPlanning(None), batch, batch * end, **options)
        slots = runner.cache.open(batch)
        runner.cache.reserve(dict.fromkeys(slots, end), ROUND_ROOM)
        runner.cache.lengths.update(dict.fromkeys(slots, CONTEXT - 1))
        randomize(runner.cache)
        step = runner.prepare(batch)
        steps[name] = step, partial(step.load, slots, range(batch))
    (rounds := RoundRunner(runner)).prepare(batch, Pace.QUEUED, depth, always=True)
    step = rounds.step(Round, batch, depth, sampling=False)
    steps["round"] = step, partial(step.load_sequences, slots, range(batch), [Limits(end, depth)] * batch)
    times = [[load() or replay_us(each.run) for each, load in steps.values()] for _ in range(ROUNDS)]
    medians = (round(statistics.median(each), 1) for each in zip(*times, strict=True))
    found = {f"{name}_us": us for name, us in zip(steps, medians, strict=True)}
    return {"weights": weights, "drafter": way, "batch": batch, "depth": depth, **found}


def round_costs(case: str) -> Iterator[dict[str, Any]]:
    model, _, rest = case.partition(":")
    name, _, weights = model.partition("/")
    own = weights if weights not in ("", "packed") else None
    host = load_model(name, harness.gpu(), random_weights=True, weight_format=own)
    for way, _, batch in (each.partition("@") for each in rest.split(",")):
        gc.collect()
        yield harness.shown({"model": name} | round_cost(host, weights or "bf16", way, int(batch)))


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, metavar="PRESET/WEIGHTS:DRAFTER@BATCH,...")
    options = parser.parse_args()
    rounds = [row for case in options.cases for row in round_costs(case)]
    harness.write({"rounds": rounds}, options.output)


if __name__ == "__main__":
    main()
