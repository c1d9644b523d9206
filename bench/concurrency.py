"""Calls from several threads against one call: python -m bench.concurrency --output FILE."""

import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

import specialized_decode as sd
from specialized_decode.tools.loading import load_model

from . import harness

THREADS, PROMPT, GENERATED, ROUNDS = 8, 128, 128, 5


def cases(model: Any, pool: ThreadPoolExecutor, scheduler: sd.Scheduler) -> dict[str, Callable[[], object]]:
    prompts = torch.randint(model.config.vocab_size, (THREADS, PROMPT), device=model.device)
    params, lists = sd.SamplingParams(GENERATED, 0, stop_token_ids=()), prompts.tolist()

    def generate(ids: torch.Tensor, streams: bool = False) -> None:
        options = {"max_new_tokens": GENERATED, "eos_token_id": None, "attention_mask": torch.ones_like(ids)}
        model.generate(ids, **options, streamer=harness.Clock() if streams else None)

    return {
        "one call": lambda: generate(prompts[:1]),
        f"one call with a batch of {THREADS}": lambda: generate(prompts),
        f"{THREADS} threads": lambda: [*pool.map(generate, prompts.split(1))],
        f"{THREADS} threads with streamers": lambda: [
            *pool.map(partial(generate, streams=True), prompts.split(1))
        ],
        f"{THREADS} requests to a Scheduler": lambda: [
            each.result() for each in [scheduler.submit(prompt, params) for prompt in lists]
        ],
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model", nargs="?", default="qwen3.5-4b")
    options = parser.parse_args()
    model = sd.accelerate(load_model(options.model, harness.gpu(), random_weights=True), strict=True)
    with ThreadPoolExecutor(THREADS) as pool, sd.Scheduler(model) as scheduler:
        ms = {
            case: 1e3 * statistics.median([harness.seconds(run) for _ in range(2 + ROUNDS)][2:])
            for case, run in cases(model, pool, scheduler).items()
        }
    rows = [
        {"case": case, "ms": round(own, 1), "calls": round(own / ms["one call"], 3)}
        for case, own in ms.items()
    ]
    harness.write({"model": options.model, "cases": [*map(harness.shown, rows)]}, options.output)


if __name__ == "__main__":
    main()
