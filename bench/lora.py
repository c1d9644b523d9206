"""The step with LoRA on all linears, against the plain step: python -m bench.lora --output FILE."""

import gc
import math
from collections.abc import Iterator
from typing import Any

import peft
import torch

from specialized_decode.tools.loading import load_model

from . import harness
from .quantized import step_time
from .step import parse_case

DEFAULT_CASES = ["qwen3.5-0.8b:1,8", "qwen3.5-4b:1,8,64"]


def step_us(host: Any, batch: int, context: int) -> float:
    gc.collect()
    return step_time(host, batch, context, roof=math.inf)["us"]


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
