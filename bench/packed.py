"""The step on packed weights against our own on BF16, and what packing costs: python -m bench.packed --output
FILE.
"""

import gc
import statistics
import sys
from collections.abc import Iterator
from typing import Any

import torch

import specialized_decode as sd
from specialized_decode.engine.model_runner import ModelRunner
from specialized_decode.engine.packs import Packs
from specialized_decode.models.binding import bind
from specialized_decode.planner.roof import roof_gb_per_s
from specialized_decode.tools.loading import load_model

from . import harness
from .step import REPLAYS, ROUNDS, parse_case, replay_us, step_bytes, time_generate

DEFAULT_CASES = ["qwen3.5-0.8b:1,8", "qwen3.5-4b:1,8", "qwen3.5-9b:1,8", "qwen3-8b:1@576"]
# Weights made tiny. With those of a normal distribution, that is 1.8 outliers in 10,000; SmolLM2 has 1.4.
ONE_IN = 10_000


def add_outliers(host: Any) -> float:
    """Gives the share of the projections' weights that then lie outside their row's best window, in a sample
    of rows.
    """
    generator, outside, seen = torch.Generator(host.device).manual_seed(0), 0.0, 0
    for weight in (weight for site in bind(host).linears() for weight in site.projection.tensors):
        weight.view(-1)[
            torch.randint(
                weight.numel(), (weight.numel() // ONE_IN,), generator=generator, device=host.device
            )
        ] = 1e-12
        levels = (weight[:256].view(torch.int16) >> 8 & 0x7F).long()
        counts = levels.new_zeros(len(levels), 128).scatter_add_(1, levels, torch.ones_like(levels))
        outside, seen = (
            outside + levels.numel() - float(counts.unfold(1, 8, 1).sum(2).amax(1).sum()),
            seen + levels.numel(),
        )
    return outside / seen


def costs(host: Any) -> dict[str, Any]:
    """The first packing compiles its kernels unless they are cached."""
    packs = Packs(model := bind(host))
    first = harness.seconds(packs.refresh)
    if shortfall := packs.shortfall():
        sys.exit(shortfall)
    checksum, size = statistics.median(harness.seconds(packs.refresh) for _ in range(ROUNDS)), packs.nbytes
    del packs
    return {
        "first_pack_s": round(first, 3),
        "pack_s": round(harness.seconds(Packs(model).refresh), 3),
        "checksum_us": round(checksum * 1e6),
        "packed_mb": round(size / 1e6),
        "of_weights": round(size / sum(site.projection.shape.weight_bytes for site in model.linears()), 4),
    }


def compare(host: Any, sizes: list[tuple[int, int]], roof: float) -> Iterator[dict[str, Any]]:
    for batch, context in sizes:
        ids = torch.randint(
            host.config.vocab_size, (batch, context), generator=torch.Generator().manual_seed(0)
        )
        engines, last = list[ModelRunner](), ids[:, -1].tolist()
        for pack_weights in (False, True):
            decoder = sd.Decoder(
                host, None, batch, batch * (context + REPLAYS + 2), pack_weights=pack_weights
            )
            decoder.prefill(slots := [decoder.open() for _ in range(batch)], ids[:, :-1])
            decoder._runner.cache.reserve(dict.fromkeys(slots, REPLAYS + 2))
            engines.append(decoder._runner)
        steps, logits, times = (
            [engine.prepare(batch) for engine in engines],
            [],
            [list[float](), list[float]()],
        )
        for step in steps:
            step.load(slots, last)
            logits.append(step.run()[:batch].float())
        distance = harness.checked_distance(logits[1], logits[0])
        for _ in range(ROUNDS):
            for step, own in zip(steps, times, strict=True):
                step.load(slots, last)
                own.append(replay_us(step.run))
        (plain_us, us), tactics = map(statistics.median, times), steps[1].tactics
        size = step_bytes(engines[1], batch, context)
        yield {
            "batch": batch,
            "context": context,
            "step_mb": round(size / 1e6),
            "unpacked_us": round(plain_us, 1),
            "us": round(us, 1),
            "spread_us": round(max(times[1]) - min(times[1]), 1),
            "speedup": round(plain_us / us, 3),
            "share": round(size / us / 1e3 / roof, 3),
            "logits_distance": round(distance, 4),
            "tactics": {str(shape): str(tactic) for shape, tactic in tactics.items()},
        }


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, metavar="PRESET:BATCH,BATCH@CONTEXT")
    options, device = parser.parse_args(), harness.gpu()
    roof, models = roof_gb_per_s(device), {}
    for name, sizes in map(parse_case, options.cases):
        host = load_model(name, device, random_weights=True)
        found = harness.shown(
            {"model": name, "outliers_in_10000": round(add_outliers(host) * 1e4, 2)} | costs(host)
        )
        steps = [*map(harness.shown, compare(host, sizes, roof))]
        models[name] = found | {
            "steps": steps,
            "generate": harness.shown(time_generate(host, sizes[0][1], pack_weights=True)),
        }
        del host
        gc.collect()
    harness.write({"roof_gb_per_s": round(roof), "models": models}, options.output)


if __name__ == "__main__":
    main()
