"""What a verify step costs: python -m bench.verify --output FILE."""

import statistics
from functools import partial
from typing import Any

import torch

import specialized_decode as sd
from specialized_decode.engine import verifying
from specialized_decode.tools.loading import load_model

from . import harness
from .step import CONTEXT, ROUNDS, randomize, replay_us

WIDTHS, CONTEXTS = (2, 4, 8, 16), (CONTEXT, 32768)


def step_costs(host: Any, context: int) -> dict[str, Any]:
    """At batch 1, with the inputs' upload, and for a verify step with accepting all its tokens."""
    engine = sd.Decoder(host, max_sequences=1, max_tokens=context + 2 * max(WIDTHS))._runner
    with engine.session():
        slots = engine.cache.open()
        engine.cache.reserve({slots[0]: context + max(WIDTHS)})
        engine.cache.lengths[slots[0]] = context - 1
        randomize(engine.cache)
        plain = engine.prepare(1)

        def one() -> None:
            plain.load(slots, [1])
            plain.run()

        def several(count: int) -> None:
            verifying.verify(engine, slots, [list(range(count))])
            verifying.accept(engine, slots, [count])
            engine.cache.lengths[slots[0]] -= count

        steps = {1: one} | {count: partial(several, count) for count in WIDTHS}
        rounds = [[replay_us(step) for step in steps.values()] for _ in range(ROUNDS)]
    times = zip(steps, map(statistics.median, zip(*rounds, strict=True)), strict=True)
    return {"context": context} | {f"us_at_{count}": round(us, 1) for count, us in times}


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default="qwen3.5-4b")
    options, device = parser.parse_args(), harness.gpu()
    host = load_model(options.model, device, random_weights=True)
    costs = [harness.shown({"model": options.model} | step_costs(host, context)) for context in CONTEXTS]
    harness.write({"steps": costs}, options.output)


if __name__ == "__main__":
    main()
