"""Times the captured step of families that we do not know, routed and not: python -m bench.host_step --output
FILE.
"""

import statistics
from typing import Any

import torch
import transformers

import specialized_decode as sd
from specialized_decode.engine.graphs import GraphRunner
from specialized_decode.integrations.transformers.fallback.runner import FallbackRunner
from specialized_decode.integrations.transformers.fallback.step import FallbackStep
from specialized_decode.tactics import Stock
from specialized_decode.tools.loading import random_model

from . import harness
from .step import ROUNDS, replay_us

_GEMMA_2B = {
    "hidden_size": 2048,
    "intermediate_size": 16384,
    "num_hidden_layers": 18,
    "num_attention_heads": 8,
}
MODELS: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2"},
    "gemma-2b": {"model_type": "gemma", **_GEMMA_2B, "num_key_value_heads": 1},
    "phi-1.5": {"model_type": "phi"},
}
PROMPT, GENERATED = 128, 128


def us_per_token(model: Any, ids: torch.Tensor, count: int) -> float:
    options = {"attention_mask": ids, "max_new_tokens": count + 1, "eos_token_id": None, "pad_token_id": 0}
    for _ in range(2):
        model.generate(ids, **options, streamer=(clock := harness.Clock()))
    return round((clock.times[-1] - clock.times[2]) * 1e6 / (count - 1), 1)


def compare(model: Any, batch: int) -> dict[str, Any]:
    generate_us = us_per_token(
        sd.accelerate(model), torch.ones(batch, PROMPT, dtype=torch.long, device=model.device), GENERATED
    )
    engine: FallbackRunner = vars(model)["generate"].runners.fallback
    (routed,) = engine._steps.values()
    plain = FallbackStep(model, len(routed.layers), routed.form, model.device)
    plain.record(GraphRunner(model.device), (), {})
    times: dict[FallbackStep, list[float]] = {plain: [], routed: []}
    for step in [plain, routed] * ROUNDS:
        step.fill(
            [(keys.clone(), values.clone()) for keys, values in step.columns(0, PROMPT)],
            PROMPT,
            torch.ones(batch, 1, dtype=torch.bool),
        )
        step.load([1] * batch, [PROMPT] * batch)
        times[step].append(replay_us(step.run))
    sd.restore(model)
    plain_us, us = map(statistics.median, times.values())
    return {
        "batch": batch,
        "unrouted_us": round(plain_us, 1),
        "routed_us": round(us, 1),
        "speedup": round(plain_us / us, 3),
        "generate_us": generate_us,
        "tactics": {
            str(shape): str(tactic) for shape, tactic in engine.tactics[batch].items() if tactic != Stock()
        },
    }


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    options, device, found = parser.parse_args(), harness.gpu(), {}
    for name in options.models:
        model = random_model(transformers.AutoConfig.for_model(**MODELS[name]), device)
        found[name] = [harness.shown({"model": name} | compare(model, batch)) for batch in (1, 8)]
    harness.write({"models": found}, options.output)


if __name__ == "__main__":
    main()
