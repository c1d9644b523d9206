"""Measures the roof, the stock graph and our step in one run: python -m bench.step --output FILE."""

import argparse
import datetime
import gc
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers

import specialized_decode as sd
from specialized_decode.hosts.loading import load_model
from specialized_decode.models.model import Model
from specialized_decode.planner.roof import roof_gb_per_s
from specialized_decode.planner.store import environment_of
from specialized_decode.runtime.graphs import Recorder
from specialized_decode.spec import GdnSpec

from .peers import VLLM
from .stock_graph import StockModel

DEFAULT_CASES = ["qwen3.5-0.8b:1,8", "qwen3.5-4b:1,8,32,64", "qwen3.5-9b:1"]
ROUNDS, REPLAYS = 5, 8
GENERATED = 256


def step_bytes(model: Model, batch: int, context: int) -> int:
    """Weights, GDN state read and written, and keys and values read."""
    total = sum(site.projection.shape.weight_bytes for site in model.sites())
    for mixer in model.spec.mixers:
        if isinstance(mixer, GdnSpec):
            total += (
                2
                * batch
                * (4 * mixer.value_heads * mixer.key_dim * mixer.value_dim + 2 * mixer.channels * (mixer.conv_width - 1))
            )
        else:
            total += batch * context * 4 * mixer.kv_heads * mixer.head_dim
    return total


def replay_us(replay: Callable[[], object]) -> float:
    """From token to token, so the gap between two graphs counts."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in "ab")
    replay()
    start.record()
    for _ in range(REPLAYS):
        replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / REPLAYS


def compare_steps(host: Any, batches: list[int], context: int, roof: float) -> Iterator[dict[str, Any]]:
    stock_model = None
    for batch in batches:
        decoder = sd.Decoder(host, max_sequences=batch, max_tokens=batch * (context + REPLAYS + 2))
        engine, slots = decoder._engine, [decoder.open() for _ in range(batch)]
        ids = torch.randint(engine.model.spec.vocabulary, (batch, context), generator=torch.Generator().manual_seed(0))
        decoder.prefill(slots, ids[:, :-1])
        engine.sequences.reserve(dict.fromkeys(slots, REPLAYS + 2))

        stock_model = stock_model or StockModel(engine.model)
        stock = stock_model.step(engine.sequences.states(), slots, context, ids[:, -1].to(host.device, copy=True))
        expected = stock().float()
        stock_graph, ours = Recorder(host.device).record(stock), engine.prepare(batch)
        ours.load(slots, ids[:, -1].tolist())
        distance = float((ours.run()[:batch] - expected).norm() / expected.norm())
        if not distance < 0.25:  # BF16 rounding adds up over many random layers; unrelated logits are 1.4 apart
            sys.exit(f"the two steps disagree: their logits are {distance:.3f} apart")

        stock_times, our_times = [], []
        for _ in range(ROUNDS):
            stock_times.append(replay_us(stock_graph.cuda.replay))
            ours.load(slots, ids[:, -1].tolist())
            our_times.append(replay_us(ours.run))
        stock_us, us, size = (
            statistics.median(stock_times),
            statistics.median(our_times),
            step_bytes(engine.model, batch, context),
        )
        yield {
            "batch": batch,
            "step_mb": round(size / 1e6),
            "stock_us": round(stock_us, 1),
            "us": round(us, 1),
            "spread_us": round(max(our_times) - min(our_times), 1),
            "speedup": round(stock_us / us, 3),
            "stock_share": round(size / stock_us / 1e3 / roof, 3),
            "share": round(size / us / 1e3 / roof, 3),
            "logits_distance": round(distance, 4),
            "tactics": {str(shape): str(tactic) for shape, tactic in ours.tactics.items()},
        }


class _Clock:
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def time_generate(host: Any, context: int) -> dict[str, Any]:
    """What a user of `accelerate` sees at batch 1, over tokens whose mean context is `context`, and the memory it keeps."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    ids = torch.ones(1, max(1, context - GENERATED // 2), dtype=torch.long, device=host.device)
    sd.accelerate(host, strict=True)
    for _ in range(2):
        host.generate(ids, attention_mask=ids, max_new_tokens=GENERATED + 1, eos_token_id=None, streamer=(clock := _Clock()))
    gc.collect()
    held = torch.cuda.memory_allocated() - before
    state = vars(host)["generate"].engine.sequences.nbytes
    sd.restore(host)
    return {
        "us_per_token": round((clock.times[-1] - clock.times[1]) * 1e6 / GENERATED, 1),
        "weights_mb": round(sum(parameter.nbytes for parameter in host.parameters()) / 1e6),
        "state_and_pages_mb": round(state / 1e6),
        "other_mb": round((held - state) / 1e6),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, metavar="PRESET:BATCH,BATCH")
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--output", type=Path, help="where to write the JSON, instead of standard output")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a GPU")
    device = torch.device("cuda", torch.cuda.current_device())
    roof = roof_gb_per_s(device)
    models = {}
    for case in options.cases:
        name, _, batches = case.partition(":")
        host = load_model(name, device, random_weights=True)
        steps: list[dict[str, Any]] = []
        models[name] = {"generate": time_generate(host, options.context), "steps": steps}
        for row in compare_steps(host, [int(batch) for batch in (batches or "1").split(",")], options.context, roof):
            steps.append(row)
            print(name, *(f"{key}={value}" for key, value in row.items() if key != "tactics"), file=sys.stderr, flush=True)
        del host
    results = {
        "date": datetime.date.today().isoformat(),
        "environment": asdict(environment_of(device)) | {"transformers": transformers.__version__, "vllm": VLLM},
        "context": options.context,
        "roof_gb_per_s": round(roof),
        "models": models,
    }
    text = json.dumps(results, indent=1) + "\n"
    options.output.write_text(text) if options.output else print(text, end="")


if __name__ == "__main__":
    main()
