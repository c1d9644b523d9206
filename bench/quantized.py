"""The step and the prefill on quantized weights, against our own on BF16: python -m bench.quantized --output
FILE.
"""

import gc
import statistics
from functools import partial
from typing import Any

import torch

import specialized_decode as sd
from specialized_decode.models.parts import Experts
from specialized_decode.ops.experts import expert_bytes
from specialized_decode.planner.roof import roof_gb_per_s
from specialized_decode.tools.loading import load_model
from specialized_decode.tools.random_weights import FORMATS

from . import harness
from .step import CONTEXT, REPLAYS, ROUNDS, parse_case, randomize, replay_us, step_bytes

DEFAULT_CASES = [
    "qwen3.5-0.8b:1,64",
    "qwen3.5-4b:1,8,16,32,64",
    "qwen3.5-27b:1,8,64",
    "qwen3.5-35b-a3b:1,8,64",
]


def step_time(host: Any, batch: int, context: int, roof: float) -> dict[str, Any]:
    """On random state. The bytes of experts are those of tokens that choose evenly."""
    decoder = sd.Decoder(host, max_sequences=batch, max_tokens=batch * (context + REPLAYS + 2))
    runner, slots = decoder._runner, [decoder.open() for _ in range(batch)]
    runner.cache.reserve(dict.fromkeys(slots, context + REPLAYS + 1))
    runner.cache.lengths.update(dict.fromkeys(slots, context - 1))
    randomize(runner.cache)
    step, times = runner.prepare(batch), []
    for _ in range(ROUNDS):
        step.load(slots, range(batch))
        times.append(replay_us(step.run))
    assert not runner.model.calls and step.run()[:batch].isfinite().all()
    parts = (layer.feed_forward for layer in runner.model.layers)
    size = step_bytes(runner, batch, context)
    size += sum(expert_bytes(part.weights, batch) for part in parts if isinstance(part, Experts))
    return {
        "batch": batch,
        "context": context,
        "step_mb": round(size / 1e6),
        "us": round(us := statistics.median(times), 1),
        "share": round(size / us / 1e3 / roof, 3),
        "tactics": {str(shape): str(tactic) for shape, tactic in step.tactics.items()},
    }


def prefill_ms(host: Any) -> float:
    """Of one prompt of random tokens, once its size has a graph."""
    decoder, times = sd.Decoder(host), []
    ids = torch.randint(host.config.vocab_size, (1, CONTEXT), generator=torch.Generator().manual_seed(0))
    for _ in range(2 + ROUNDS):
        slot = decoder.open()
        times.append(harness.seconds(partial(decoder.prefill, [slot], ids.tolist())))
        decoder.close(slot)
    return round(statistics.median(times[2:]) * 1e3, 2)


def measure(name: str, weight_format: str, sizes: list[tuple[int, int]], roof: float) -> dict[str, Any]:
    gc.collect()
    torch.cuda.empty_cache()
    own = None if weight_format == "bf16" else weight_format
    host = load_model(name, harness.gpu(), random_weights=True, weight_format=own)
    steps = [harness.shown(step_time(host, *size, roof)) for size in sizes]
    return harness.shown(
        {"model": name, "format": weight_format, "prefill_ms": prefill_ms(host), "steps": steps}
    )


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, metavar="PRESET:BATCH,BATCH@CONTEXT")
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    options, roof = parser.parse_args(), roof_gb_per_s(harness.gpu())
    runs = [
        measure(name, weight_format, sizes, roof)
        for name, sizes in map(parse_case, options.cases)
        for weight_format in ("bf16", *options.formats)
    ]
    harness.write({"roof_gb_per_s": round(roof), "runs": runs}, options.output)


if __name__ == "__main__":
    main()
