"""The step with LoRA on all linears, against the plain step: python -m bench.lora --output FILE."""

import gc
import statistics
from collections.abc import Iterator
from typing import Any

import peft
import torch

import specialized_decode as sd
from specialized_decode.tools.loading import load_model

from . import harness
from .step import REPLAYS, ROUNDS, parse_case, randomize, replay_us

DEFAULT_CASES = ["qwen3.5-0.8b:1,8", "qwen3.5-4b:1,8,64"]


def step_us(host: Any, batch: int, context: int) -> float:
    gc.collect()
    decoder = sd.Decoder(host, max_sequences=batch, max_tokens=batch * (context + REPLAYS + 2))
    runner, slots = decoder._runner, [decoder.open() for _ in range(batch)]
    assert not runner.model.calls, runner.model.calls.reasons
    runner.cache.reserve(dict.fromkeys(slots, context + REPLAYS + 1))
    runner.cache.lengths.update(dict.fromkeys(slots, context - 1))
    randomize(runner.cache)
    step, times = runner.prepare(batch), []
    for _ in range(ROUNDS):
        step.load(slots, range(batch))
        times.append(replay_us(step.run))
    return round(statistics.median(times), 1)


def with_lora(host: Any, rank: int) -> Any:
    """A and B are FP32, as peft makes them."""
    return peft.get_peft_model(host, peft.LoraConfig(r=rank, target_modules="all-linear")).eval()


@torch.no_grad()
def measure(name: str, sizes: list[tuple[int, int]], ranks: list[int]) -> Iterator[dict[str, Any]]:
    host = load_model(name, harness.gpu(), random_weights=True)
    plain = [step_us(host, *size) for size in sizes]
    for rank in ranks:
        adapted = with_lora(host, rank)
        for size, plain_us in zip(sizes, plain, strict=True):
            row = {"model": name, "batch": size[0], "rank": rank, "plain_us": plain_us}
            yield harness.shown(row | {"us": step_us(adapted, *size)})
        host = adapted.unload()


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, metavar="PRESET:BATCH,BATCH@CONTEXT")
    parser.add_argument("--ranks", type=int, nargs="+", default=[16])
    options = parser.parse_args()
    harness.write(
        {"steps": [row for case in options.cases for row in measure(*parse_case(case), options.ranks)]},
        options.output,
    )


if __name__ == "__main__":
    main()
